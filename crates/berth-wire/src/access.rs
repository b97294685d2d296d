//! The access file: where a server listens, and the key that opens it.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Key(#[serde(with = "hex")] pub [u8; 32]);

impl Key {
    pub fn generate() -> io::Result<Self> {
        let mut key = [0; 32];
        getrandom::fill(&mut key)?;
        Ok(Self(key))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(secret)")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Access {
    pub key: Key,
    /// `HOST:PORT`, all of the same server. Not every one can be reached from every node.
    pub addresses: Vec<String>,
    /// The name of an abstract Unix socket, for clients on the server's own host. Unlike a path,
    /// it has no length limit and asks nothing of the file system.
    pub socket: String,
}

impl Access {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join("access.json")
    }

    pub fn read(folder: &Path) -> io::Result<Self> {
        // The parser's own message could quote the key.
        let damaged = |error: serde_json::Error| {
            io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged at line {}", error.line()))
        };
        serde_json::from_slice(&fs::read(Self::path(folder))?).map_err(damaged)
    }

    /// The file appears whole, and with mode 0600 from its first moment.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        // Workers reconnect with this key after a crash. A `run` has none that could.
        if !self.addresses.is_empty() {
            file.as_file().sync_all()?;
        }
        file.persist(Self::path(folder))?;
        Ok(())
    }
}
