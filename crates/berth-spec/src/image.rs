//! The image of `--container`. One that has an address is fetched as the job is submitted: compute nodes often cannot
//! reach a registry, and all tasks must run the same image even if its tag moves on.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use berth_core::job::Template;
use bstr::ByteSlice;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result, refuse};
use crate::paths;
use crate::submitter::Submitter;

/// Apptainer would convert these anew at every start.
const ON_DISK: [&str; 3] = ["docker-archive:", "oci-archive:", "oci:"];

/// Gives the file or folder.
pub fn of(written: Template, columns: &[berth_core::Bytes], submitter: &Submitter) -> Result<Template> {
    let text = written.spelled(columns);
    let on_disk = ON_DISK.iter().find_map(|scheme| text.strip_prefix(scheme.as_bytes()));
    if on_disk.is_none() && !text.contains_str("://") && !text.starts_with(b"docker-daemon:") {
        return paths::of_template(written, submitter);
    } else if written.as_literal().is_none() {
        refuse!(
            "--container {} is fetched once, so it takes no placeholder; fetch the images yourself, and name the files",
            text.as_bstr()
        );
    }
    let source =
        on_disk.and_then(|rest| rest.split_str(":").next()).map(|path| Path::new(OsStr::from_bytes(path)));
    let version = source.map(|path| {
        (std::path::absolute(path).ok(), fs::metadata(path).and_then(|file| file.modified()).ok())
    });
    let Some(folder) = submitter.folder("XDG_CACHE_HOME", ".cache") else {
        refuse!("--container: HOME is not set, so there is no place for the image")
    };
    let name = text.rsplit_str("/").next().unwrap_or_default().iter().take(60);
    let name = String::from_iter(
        name.map(|byte| if byte.is_ascii_alphanumeric() { char::from(*byte) } else { '_' }),
    );
    let digest = xxh3_64(&[&text, format!("{version:?}").as_bytes()].concat());
    let file = folder.join(format!("berth/images/{name}-{digest:016x}.sif"));
    if !file.exists() && !submitter.is_dry {
        submitter.note(format!(
            "fetching {} to {}; remove that file to have it fetched anew",
            text.as_bstr(),
            file.display()
        ));
        fetch(OsStr::from_bytes(&text), &file, submitter)
            .map_err(|why| Error::Refused(format!("cannot fetch {}: {why}", text.as_bstr())))?;
    }
    Ok(Template::literal(file.as_os_str().as_bytes()))
}

/// The file appears whole or not at all.
fn fetch(
    address: &OsStr,
    file: &Path,
    submitter: &Submitter,
) -> std::result::Result<(), Box<dyn std::error::Error>> {
    let (program, folder) =
        (berth_host::find_container_program(submitter.variable(b"PATH"))?, file.parent().unwrap_or(file));
    fs::create_dir_all(folder)?;
    let unfinished = tempfile::tempdir_in(folder)?;
    let (part, mut command) = (unfinished.path().join("image.sif"), Command::new(&program));
    command
        .args(["pull", "--"])
        .arg(&part)
        .arg(address)
        .env_clear()
        .envs(submitter.variables.iter().cloned());
    // Our own output may be a job's id, or a conversation with Python.
    match command.stdin(Stdio::null()).stdout(std::io::stderr().as_fd().try_clone_to_owned()?).status()? {
        status if status.success() => Ok(fs::rename(part, file)?),
        status => Err(format!("`{} pull` has failed ({status})", program.display()).into()),
    }
}
