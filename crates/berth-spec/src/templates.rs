//! `--template FILE[:NAME]`: files that are read at submission, and filled in for each task.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use berth_core::job::{Program, Template, TemplateCopy};
use bstr::ByteSlice;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, refuse};
use crate::input::unreadable;
use crate::paths;
use crate::placeholders::Placeholders;
use crate::submitter::Submitter;

/// Of all of a job's together. They travel to each worker in one frame.
const MAX_BYTES: usize = 4 << 20;

pub struct TemplateFile {
    pub path: PathBuf,
    /// In the task's folder.
    pub name: Vec<u8>,
    pub text: Vec<u8>,
    metadata: fs::Metadata,
}

/// The texts of a job.
#[derive(Default)]
pub struct Texts {
    pub all: Vec<Template>,
    bytes: usize,
}

impl TemplateFile {
    pub fn read(written: &OsStr, submitter: &Submitter) -> Result<Self> {
        let whole = written.as_encoded_bytes();
        let (path, name) = whole
            .split_once_str(":")
            .filter(|_| !Path::new(written).exists())
            .map_or((whole, None), |(path, name)| (path, Some(name)));
        let (path, mut text) = (paths::of_file(&path.to_path_lossy(), submitter)?, Vec::new());
        let shown = path.display().to_string();
        let read = File::open(&path).and_then(|file| {
            (&file).take(MAX_BYTES as u64 + 1).read_to_end(&mut text).and_then(|_| file.metadata())
        });
        let metadata = read.map_err(|error| unreadable(&shown, error))?;
        let name = name.unwrap_or(path.file_name().unwrap_or_default().as_encoded_bytes()).to_vec();
        if text.contains(&0) {
            refuse!(
                "--template {shown} has a NUL byte, so its placeholders cannot be found; is it a text file, saved as UTF-8?"
            );
        } else if name.is_empty() || name.ends_with(b"/") {
            refuse!("--template {} gives its copy no name", written.display());
        }
        Ok(Self { path, name, text, metadata })
    }

    pub fn enter(
        &self,
        texts: &mut Texts,
        program: &Program,
        placeholders: &Placeholders,
        submitter: &Submitter,
    ) -> Result<TemplateCopy> {
        let (name, text, shown) = (
            paths::of_template(placeholders.template(&self.name), submitter)?,
            placeholders.template(&self.text),
            self.path.display(),
        );
        let target = (program.cwd.as_ref())
            .map_or(Some(&b"."[..]), Template::as_literal)
            .zip(name.as_literal())
            .filter(|_| program.staging().is_none())
            .map(|(cwd, name)| cwd.to_path_lossy().join(name.to_path_lossy()));
        if target
            .and_then(|target| fs::metadata(target).ok())
            .is_some_and(|other| (other.dev(), other.ino()) == (self.metadata.dev(), self.metadata.ino()))
        {
            refuse!(
                "the copy of --template {shown} would replace that file itself; give tasks a folder, as with --cwd 'runs/{{task}}', or the copy a name, as in {shown}:NAME"
            );
        } else if text.as_literal().is_some() {
            submitter
                .warn(format!("--template {shown} has no placeholder, so every task gets the same text"));
        }
        let position = texts.all.iter().position(|known| *known == text).unwrap_or_else(|| {
            texts.bytes += self.text.len();
            texts.all.push(text);
            texts.all.len() - 1
        });
        if texts.bytes > MAX_BYTES {
            refuse!(
                "with {shown}, the job's templates are larger than the limit of {} MiB; have a small one include the rest",
                MAX_BYTES >> 20
            );
        }
        let is_executable = self.metadata.is_file() && self.metadata.permissions().mode() & 0o100 != 0;
        Ok(TemplateCopy { name, text: position as u32, digest: xxh3_64(&self.text), is_executable })
    }
}
