//! Everything that outlives a process: a SQLite database, and output in a few append-only files.

mod alloc;
mod commit;
mod database;
mod events;
mod findings;
mod finishes;
mod forget;
mod jobs;
mod ledger;
mod log;
mod output;
mod past;
mod read;
mod resume;
mod salvage;
mod samples;
mod select;
mod setbacks;
mod tasks;
mod upload;
mod wal;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_core::JobId;
use berth_core::job::{Entries, Job, Standing};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Params, Row};

use self::events::Journal;
pub(crate) use self::events::Recent;
pub(crate) use self::finishes::Finish;
use self::log::Log;
pub(crate) use self::past::{Described, Precedent, Subject};
pub use self::resume::Revised;
pub use self::salvage::Salvaged;
pub use self::upload::Upload;
use crate::reserve::Reserve;
use crate::{Error, Kind, Owner};

pub struct Store {
    // Dropped in this order: the database is closed before the folder is given up.
    db: Db,
    log: Log,
    journal: Journal,
    pub(crate) reserve: Reserve,
    last_read: RefCell<LastRead>,
    /// Set when an `--on-finish` has become due, and taken by whoever passes that on.
    pub(crate) has_new_finish: Cell<bool>,
    owner: Option<Arc<Owner>>,
    folder: PathBuf,
}

/// Loans and pages come in runs of one job. Whatever writes any of this forgets it.
#[derive(Default)]
struct LastRead {
    job: Option<(JobId, Arc<Job>)>,
    standing: Option<(JobId, Arc<Standing>)>,
    entries: Vec<(JobId, Arc<Entries>)>,
}

impl Store {
    /// Creates the store if the folder has none, and brings an older one up to date.
    pub fn open(owner: Owner) -> Result<Self, Error> {
        let mut reserve = Reserve::new(&owner.folder, owner.kind == Kind::Server);
        reserve.spend();
        let db = Db(database::open_to_write(&owner)?);
        // Positions must go on growing also when the newest output has been forgotten.
        let sql = "SELECT max(coalesce((SELECT max(position) FROM output), 0), coalesce((SELECT max(log_start) FROM jobs), 0))";
        let log = Log::new(&owner.folder, db.value(sql, ())?);
        let unowned = Self::new(db, &owner.folder)?;
        let mut store = Self { log, reserve, owner: Some(Arc::new(owner)), ..unowned };
        if store.db.value("SELECT EXISTS (SELECT 1 FROM discarded)", ())? {
            while store.sweep()? {}
        }
        // Clients that were cut off in the middle of a submission.
        store
            .db
            .rows("SELECT upload FROM open_uploads", (), |row| row.get(0).map(Upload))?
            .into_iter()
            .try_for_each(|upload| store.discard(upload))?;
        Ok(store)
    }

    /// Changes nothing in the folder, and does not keep a server from starting.
    pub fn open_to_read(folder: &Path) -> Result<Self, Error> {
        Self::new(Db(database::open_to_read(folder)?), folder)
    }

    fn new(db: Db, folder: &Path) -> Result<Self, Error> {
        let (log, journal, reserve) = (Log::new(folder, 0), Journal::open(&db)?, Reserve::new(folder, true));
        Ok(Self {
            db,
            log,
            journal,
            reserve,
            last_read: RefCell::default(),
            has_new_finish: Cell::new(false),
            owner: None,
            folder: folder.to_owned(),
        })
    }

    pub fn exists(folder: &Path) -> bool {
        database::path(folder).exists()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn owner(&self) -> Option<Arc<Owner>> {
        self.owner.clone()
    }

    /// For work that makes room, and may need some first.
    pub(crate) fn with_reserve<T>(
        &mut self,
        work: impl Fn(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match work(self) {
            Err(Error::Full(_)) => {
                self.reserve.spend();
                work(self)
            }
            outcome => outcome,
        }
    }

    /// Once SQLite's log has been copied into the database, it is written from its start again. So on
    /// a full disk, results can still be recorded as long as the database has room inside it.
    fn transaction_in_any_room<T>(&self, work: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        match self.transaction(&work) {
            Err(Error::Full(_)) if self.db.rows("PRAGMA wal_checkpoint(RESTART)", (), |_| Ok(())).is_ok() => {
                self.transaction(&work)
            }
            outcome => outcome,
        }
    }

    /// On disk when it returns. A server that has been replaced gets an error also if its write
    /// went through, since that was to files which its successor has set aside.
    fn transaction<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let transaction = self.db.0.unchecked_transaction()?;
        self.journal.begin();
        let (result, events) = (work()?, self.journal.write(&self.db)?);
        transaction.commit()?;
        self.owner.as_ref().map_or(Ok(()), |owner| owner.check())?;
        self.journal.publish(events);
        Ok(result)
    }
}

/// The connection, with every statement cached.
struct Db(Connection);

impl Db {
    fn run(&self, sql: &str, parameters: impl Params) -> Result<usize, Error> {
        Ok(self.0.prepare_cached(sql)?.execute(parameters)?)
    }

    fn value<T: FromSql>(&self, sql: &str, parameters: impl Params) -> Result<T, Error> {
        Ok(self.0.prepare_cached(sql)?.query_row(parameters, |row| row.get(0))?)
    }

    fn optional<T: FromSql>(&self, sql: &str, parameters: impl Params) -> Result<Option<T>, Error> {
        Ok(self.0.prepare_cached(sql)?.query_row(parameters, |row| row.get(0)).optional()?)
    }

    fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, Error> {
        Ok(self.0.prepare_cached(sql)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
    }
}

/// A blob that is decoded as it is read.
struct Cbor<T>(T);

impl<T: for<'b> minicbor::Decode<'b, ()>> FromSql for Cbor<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        minicbor::decode(value.as_blob()?).map(Self).map_err(|error| FromSqlError::Other(error.into()))
    }
}

fn decoded<T: for<'b> minicbor::Decode<'b, ()>>(row: &Row, column: usize) -> rusqlite::Result<T> {
    row.get(column).map(|Cbor(value)| value)
}

/// SQLite's integers are signed, and a client's "to the end" is not.
fn clamped(number: u64) -> u64 {
    number.min(i64::MAX as u64)
}
