//! `--each-file`: the files that match its patterns.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::error::{Error, Result, refuse};
use crate::paths;
use crate::submitter::Submitter;

/// Sorted, and each once.
pub fn matches(patterns: &[String], submitter: &Submitter) -> Result<Vec<Vec<u8>>> {
    let mut all = Vec::new();
    for written in patterns {
        let found = berth_host::glob::matches(&paths::of_file(Path::new(written), submitter)?)
            .map_err(|error| Error::Refused(error).at(format!("--each-file {written}")))?;
        if found.is_empty() {
            let advice =
                if written.contains('{') { "; for {a,b}, give --each-file once for each" } else { "" };
            refuse!("--each-file {written} matches no file{advice}");
        }
        all.extend(found.into_iter().map(|path| path.into_os_string().into_vec()));
    }
    all.sort_unstable();
    all.dedup();
    Ok(all)
}
