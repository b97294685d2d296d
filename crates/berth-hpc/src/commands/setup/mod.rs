//! `berth setup`: the files by which other programs use Berth.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use berth_client::location;
use clap::Subcommand;
use serde_json::json;

use crate::error::{Error, Result, SUCCESS, refuse};
use crate::global::Global;
use crate::show;

/// Under this name, Berth takes HyperQueue's commands.
pub const HQ: &str = "hq";

#[derive(Subcommand)]
pub enum Command {
    /// Make a link named `hq`, by which Berth takes HyperQueue's commands from Nextflow, AiiDA and scripts
    Hq {
        /// Where to put it [default: beside berth]
        folder: Option<PathBuf>,
    },
    /// Write a Snakemake profile. With --dir, it always uses that state folder
    Snakemake {
        /// The profile's folder [default: ~/.config/snakemake/berth]
        folder: Option<PathBuf>,
        /// Replace a profile that is there and differs
        #[arg(long)]
        force: bool,
    },
}

fn cannot_write(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Usage(format!("cannot write {}: {error}; name another folder", path.display()))
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let berth = std::env::current_exe()?;
        let path = match self {
            Self::Hq { .. } if global.dir.is_some() => {
                refuse!("a link cannot hold --dir; set HQ_SERVER_DIR or BERTH_DIR")
            }
            Self::Hq { folder } => link(&berth, folder)?,
            Self::Snakemake { folder, force } => profile(&berth, folder, force, global)?,
        };
        match global.json {
            true => show::print(json!({"path": path.to_string_lossy()}))?,
            false => show::print(show::safe(path.as_os_str().as_encoded_bytes()))?,
        }
        Ok(SUCCESS)
    }
}

fn link(berth: &Path, folder: Option<PathBuf>) -> Result<PathBuf> {
    let link = folder.map_or(berth.with_file_name(HQ), |folder| folder.join(HQ));
    let (link, is_ours) =
        (std::path::absolute(link)?, |path: &Path| path.canonicalize().is_ok_and(|path| path == berth));
    if !is_ours(&link) {
        if link.symlink_metadata().is_ok() {
            refuse!(
                "{} exists and is not a link to this berth; remove it, or name another folder",
                link.display()
            );
        }
        let folder = link.parent().unwrap_or(&link);
        fs::create_dir_all(folder).and_then(|()| symlink(berth, &link)).map_err(cannot_write(&link))?;
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    match berth_host::find_program(HQ.as_bytes(), Some(search_path.as_encoded_bytes()), b".") {
        Ok(found) if is_ours(&found) => {}
        Ok(found) => show::warning(&format!("{} comes first on your PATH", found.display())),
        Err(_) => show::note("its folder is not on your PATH yet"),
    }
    Ok(link)
}

fn profile(berth: &Path, folder: Option<PathBuf>, force: bool, global: &Global) -> Result<PathBuf> {
    let configuration =
        std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let configuration = configuration.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let is_default = folder.is_none();
    let Some(folder) = folder.or(configuration.map(|folder| folder.join("snakemake/berth"))) else {
        refuse!("there is no home folder; name the profile's folder")
    };
    let folder = std::path::absolute(folder)?;
    let word = |path: &Path| match path.to_str().and_then(|path| shlex::try_quote(path).ok()) {
        // Snakemake would expand these in a profile's values.
        Some(word) if !word.contains(['{', '}', '$', '\n']) => Ok(word.into_owned()),
        _ => refuse!("a Snakemake profile cannot name the path {}", path.display()),
    };
    let dir = global
        .dir
        .as_ref()
        .map(|dir| word(&location::absolute(dir, show::tell)?).map(|dir| format!(" --dir {dir}")));
    let command = format!("{}{} snakemake", word(berth)?, dir.transpose()?.unwrap_or_default());
    // Snakemake runs this one without a shell, so it must be a file of its own.
    let cancel = folder.join("cancel");
    word(&cancel)?;
    // A string in JSON is one in YAML too.
    let settings = include_str!("snakemake.yaml")
        .replace("@SUBMIT@", &json!(format!("{command} submit")).to_string())
        .replace("@STATUS@", &json!(format!("{command} status")).to_string())
        .replace("@CANCEL@", &json!(cancel.to_string_lossy()).to_string());
    let files = [
        (folder.join("config.yaml"), settings, 0o644),
        (cancel, format!("#!/bin/sh\nexec {command} cancel \"$@\"\n"), 0o755),
    ];
    for (path, text, _) in files.iter().filter(|_| !force) {
        if fs::read(path).is_ok_and(|old| old != text.as_bytes()) {
            refuse!("{} exists and differs; use --force to replace it", path.display());
        }
    }
    for (path, text, mode) in &files {
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(path, text))
            .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(*mode)))
            .map_err(cannot_write(path))?;
    }
    let name = if is_default { "berth".into() } else { word(&folder)? };
    show::say(&format!("with a server running, use it as `snakemake --profile {}`", show::safe(name)));
    Ok(folder)
}
