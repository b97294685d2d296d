//! Opening the database: its format, its settings, and the checks before anything is written.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use berth_core::job::Rlimit;
use berth_host::limits;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::wal;
use crate::Owner;
use crate::error::{Error, cannot};

/// Step N leads from format N to format N + 1, and the format is SQLite's `user_version`. A step
/// that has been released is never edited.
const MIGRATIONS: &[&str] = &[
    include_str!("format-1.sql"),
    include_str!("format-2.sql"),
    include_str!("format-3.sql"),
    include_str!("format-4.sql"),
    include_str!("format-5.sql"),
];

/// Up to this size, every page is checked before the first write. That takes about a tenth of a
/// second. In a larger store, damage is found when it is met.
const CHECKED_BYTES: u64 = 32 << 20;

/// SQLite's defaults: the size of a page, and how many its log holds before they are copied into the database.
const PAGE_BYTES: u64 = 4096;
const LOG_PAGES: u64 = 1000;
/// The rows of the tasks that run on 128,000 cores lie on about so many pages, and their ends change them at random.
const CACHED_PAGES: u64 = 4000;

/// SQLite without file locks.
const NO_LOCKS: &str = "unix-none";

pub fn path(folder: &Path) -> PathBuf {
    folder.join("berth.db")
}

pub fn wal_path(folder: &Path) -> PathBuf {
    folder.join("berth.db-wal")
}

/// Exclusive mode keeps the log's index in our memory. Shared, it would be a mapped file, which
/// fails on NFS and Lustre.
pub fn connect(path: &Path, flags: OpenFlags, locks: bool) -> Result<Connection, Error> {
    let flags = flags | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags_and_vfs(path, flags, if locks { "unix" } else { NO_LOCKS })?;
    let only_reads = flags.contains(OpenFlags::SQLITE_OPEN_READ_ONLY);
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, only_reads)?;
    db.set_prepared_statement_cache_capacity(128);
    // Or SQLite would compile some statements anew for every value that is bound to them.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(db)
}

/// The formats so far differ only by tables. Those that an older one lacks are made empty, in memory.
pub fn open_to_read(folder: &Path) -> Result<Connection, Error> {
    let path = path(folder);
    match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Error::NoStore(folder.to_owned()));
        }
        file => drop(file.map_err(cannot("read", &path))?),
    }
    wal::check(&wal_path(folder))?;
    let db = connect_to_read(folder)?;
    for step in &MIGRATIONS[format(&db, MIGRATIONS)? as usize..] {
        let tables = step.split_inclusive(";\n").filter(|statement| statement.contains("CREATE TABLE"));
        db.execute_batch(&format!(
            "PRAGMA temp_store = MEMORY; {}",
            String::from_iter(tables).replace("CREATE TABLE", "CREATE TEMP TABLE")
        ))?;
    }
    Ok(db)
}

/// Without a log there is nothing to recover, and SQLite is told so, or it would create one.
pub fn connect_to_read(folder: &Path) -> Result<Connection, Error> {
    if wal_path(folder).exists() {
        return connect(&path(folder), OpenFlags::SQLITE_OPEN_READ_ONLY, false);
    }
    let escaped: String =
        path(folder).as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}")).collect();
    connect(
        format!("file:{escaped}?immutable=1").as_ref(),
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI,
        false,
    )
}

pub fn open_to_write(owner: &Owner) -> Result<Connection, Error> {
    let (folder, path) = (&owner.folder, path(&owner.folder));
    if path.exists() {
        for file in [&path, &wal_path(folder)].into_iter().filter(|_| owner.contested) {
            replace_by_copy(file).map_err(cannot("copy", file))?;
        }
        examine(folder)?;
    } else if wal_path(folder).exists() || folder.join(super::log::FOLDER).exists() {
        return Err(Error::Damaged("berth.db is missing".into()));
    } else {
        create(folder)?.persist(&path).map_err(|error| cannot("create", &path)(error.error))?;
    }
    let mut db = connect(&path, OpenFlags::SQLITE_OPEN_READ_WRITE, has_locks(&path)?)?;
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY")?;
    // A log that has reached `ulimit -f` takes no commit, and only a commit has it copied.
    let log_pages = (limits::own(Rlimit::FileSize).0 / PAGE_BYTES / 4).clamp(1, LOG_PAGES);
    db.pragma_update(None, "wal_autocheckpoint", log_pages)?;
    db.pragma_update(None, "cache_size", CACHED_PAGES)?;
    migrate(&mut db, MIGRATIONS)?;
    Ok(db)
}

/// Looks for damage and for a newer format with a connection that cannot write.
fn examine(folder: &Path) -> Result<(), Error> {
    wal::check(&wal_path(folder))?;
    let (db, path) = (connect_to_read(folder)?, path(folder));
    check_format(&db)?;
    if fs::metadata(&path).map_err(cannot("read", &path))?.len() <= CHECKED_BYTES {
        let verdict: String = db.query_row("PRAGMA quick_check(1)", (), |row| row.get(0))?;
        if verdict != "ok" {
            return Err(Error::Damaged(verdict.lines().last().unwrap_or_default().to_owned()));
        }
    }
    Ok(())
}

/// A database is made whole under another name. So one that is empty has been damaged, and is not
/// mistaken for new.
pub fn create(folder: &Path) -> Result<tempfile::NamedTempFile, Error> {
    let file = tempfile::NamedTempFile::new_in(folder).map_err(cannot("write to", folder))?;
    let mut db = connect(file.path(), OpenFlags::SQLITE_OPEN_READ_WRITE, false)?;
    // In this order, or setting the last would leave a journal behind.
    db.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA auto_vacuum = INCREMENTAL",
    )?;
    migrate(&mut db, MIGRATIONS)?;
    db.execute_batch("PRAGMA journal_mode = WAL")?;
    drop(db);
    file.as_file().sync_all().map_err(cannot("write to", folder))?;
    Ok(file)
}

fn format(db: &Connection, migrations: &[&str]) -> Result<u32, Error> {
    match (db.query_row("PRAGMA user_version", (), |row| row.get(0))?, migrations.len() as u32) {
        (0, _) => Err(Error::Damaged("berth.db is empty".into())),
        (found, known) if found > known => Err(Error::Newer { found, known }),
        (found, _) => Ok(found),
    }
}

pub fn check_format(db: &Connection) -> Result<(), Error> {
    format(db, MIGRATIONS).map(drop)
}

/// All steps or none, so that after a failure the older Berth can still open the folder.
fn migrate(db: &mut Connection, migrations: &[&str]) -> Result<(), Error> {
    let done: u32 = db.query_row("PRAGMA user_version", (), |row| row.get(0))?;
    if (done as usize) < migrations.len() {
        let transaction = db.transaction()?;
        migrations[done as usize..].iter().try_for_each(|step| transaction.execute_batch(step))?;
        transaction.pragma_update(None, "user_version", migrations.len() as u32)?;
        transaction.commit()?;
    }
    Ok(())
}

/// Ownership does not rest on locks. Where they work they still keep out someone's `sqlite3`,
/// which on closing would delete the log from under us.
fn has_locks(path: &Path) -> Result<bool, Error> {
    let file = File::options().write(true).open(path).map_err(cannot("write to", path))?;
    let lock =
        nix::libc::flock { l_type: nix::libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 1, l_pid: 0 };
    Ok(matches!(fcntl(&file, FcntlArg::F_SETLK(&lock)), Ok(_) | Err(Errno::EAGAIN | Errno::EACCES)))
}

/// Fences off an owner that may still be running: what it writes from now on goes to a file that no
/// longer has a name, and its locks stay with that file.
fn replace_by_copy(path: &Path) -> io::Result<()> {
    if path.exists() {
        let mut copy = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        io::copy(&mut File::open(path)?, copy.as_file_mut())?;
        copy.as_file().sync_all()?;
        copy.persist(path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_apply_once_and_all_or_not_at_all() {
        let mut db = Connection::open_in_memory().unwrap();
        let steps = ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "UPDATE t SET a = a + 1", "nonsense"];
        let state = |db: &Connection| {
            (
                format(db, &steps).unwrap(),
                db.query_row("SELECT a FROM t", (), |row| row.get::<_, u32>(0)).unwrap(),
            )
        };
        migrate(&mut db, &steps[..1]).unwrap();
        assert!(migrate(&mut db, &steps).is_err());
        assert_eq!(state(&db), (1, 1));
        migrate(&mut db, &steps[..2]).unwrap();
        migrate(&mut db, &steps[..2]).unwrap();
        assert_eq!(state(&db), (2, 2));
        assert!(matches!(format(&db, &steps[..1]), Err(Error::Newer { found: 2, known: 1 })));
    }
}
