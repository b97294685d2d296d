//! What can go wrong with a state folder.

use std::io;
use std::path::{Path, PathBuf};

use berth_core::JobId;
use berth_wire::api::Response;
use rusqlite::ErrorCode;

use crate::Holder;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request was wrong; nothing is wrong with the folder.
    #[error("{0}")]
    Refused(String),
    #[error("{} is in use by {holder}", folder.display())]
    Owned { folder: PathBuf, holder: Box<Holder> },
    #[error("another server has taken over the state folder")]
    Replaced,
    #[error("{} is not a state folder", .0.display())]
    NoStore(PathBuf),
    #[error("the state folder has format {found}, from a newer Berth; this one reads up to format {known}")]
    Newer { found: u32, known: u32 },
    #[error(
        "the state folder is damaged ({0}). Nothing was changed; `berth server salvage` sets the damaged \
         files aside and keeps what can still be read"
    )]
    Damaged(String),
    #[error("the state folder {} has been deleted or moved", .0.display())]
    Deleted(PathBuf),
    #[error("cannot write to the state folder: {0}")]
    Full(Shortage),
    /// The server is waiting for the store to come back; this is why it went.
    #[error("{0}")]
    Unwritable(String),
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error("the store failed: {0}")]
    Database(String),
    #[error(transparent)]
    System(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum Shortage {
    #[error("its disk is full")]
    Disk,
    #[error("your quota there is used up")]
    Quota,
    #[error("a file has reached the size that `ulimit -f` allows")]
    FileSize,
    #[error("its disk is full, or your quota there is used up")]
    Reserve,
    /// SQLite does not say which.
    #[error("is its quota used up, `ulimit -f` reached, or its file system gone?")]
    Unknown,
}

impl Error {
    /// Why a job cannot be forgotten.
    pub(crate) fn unfinished(job: JobId) -> Self {
        Self::Refused(format!("job {job} has not finished; cancel it first"))
    }

    /// Whether its server can only stop.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self, Self::Replaced | Self::Deleted(_) | Self::Damaged(_))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::Error::{FromSqlConversionFailure, InvalidColumnType, QueryReturnedNoRows};
        match (error.sqlite_error_code(), &error) {
            (Some(ErrorCode::DiskFull), _) => Self::Full(Shortage::Disk),
            // Rows that may be absent are read with `optional`; the others must be there.
            (Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase), _)
            | (_, FromSqlConversionFailure(..) | InvalidColumnType(..) | QueryReturnedNoRows) => {
                Self::Damaged(error.to_string())
            }
            (_, rusqlite::Error::SqliteFailure(failure, _))
                if i32::from(failure.extended_code) == rusqlite::ffi::SQLITE_IOERR_WRITE =>
            {
                Self::Full(Shortage::Unknown)
            }
            (Some(ErrorCode::SystemIoFailure), _) => {
                Self::Database(format!("{error}; is its quota used up, or its file system gone?"))
            }
            (Some(ErrorCode::DatabaseBusy), _) => {
                Self::Database("another program has its database open".into())
            }
            _ => Self::Database(error.to_string()),
        }
    }
}

impl From<Error> for Response {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(why) => Self::Refused(why),
            failure => Self::Failed(failure.to_string()),
        }
    }
}

/// For `map_err`.
pub(crate) fn cannot<'a>(action: &'static str, path: &'a Path) -> impl FnOnce(io::Error) -> Error + 'a {
    move |cause| match cause.kind() {
        io::ErrorKind::StorageFull => Error::Full(Shortage::Disk),
        io::ErrorKind::QuotaExceeded => Error::Full(Shortage::Quota),
        io::ErrorKind::FileTooLarge => Error::Full(Shortage::FileSize),
        _ => Error::File { action, path: path.to_owned(), cause },
    }
}
