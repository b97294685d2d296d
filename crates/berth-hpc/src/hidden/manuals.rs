//! `berth __manuals DIR`: a man page for every command, made from its `--help`.

use std::ffi::OsString;

use clap::CommandFactory;

use crate::cli::Cli;
use crate::error::{Result, SUCCESS, refuse};

pub fn write(arguments: &[OsString]) -> Result<u8> {
    let [folder] = arguments else { refuse!("name the folder for the man pages") };
    std::fs::create_dir_all(folder)?;
    Ok(clap_mangen::generate_to(Cli::command(), folder).map(|()| SUCCESS)?)
}
