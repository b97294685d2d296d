//! Job scripts: what runs them, their `#BERTH` lines, and whether tasks run the file or a stored text.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Cursor};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use berth_core::job::Script;
use berth_host::{find_program, script};
use bstr::ByteSlice;

use crate::directives::{self, Directive};
use crate::error::{Result, refuse};
use crate::habits;
use crate::input::{Input, unreadable};
use crate::options::{Options, from_words};
use crate::submitter::Submitter;

pub struct ScriptFile {
    /// For messages.
    pub name: String,
    /// Its start, without a byte-order mark.
    pub text: Vec<u8>,
    path: PathBuf,
    /// Its start, as it is saved.
    bytes: Vec<u8>,
    /// Whether tasks could not open it again, as with a pipe.
    pub(crate) is_fleeting: bool,
}

/// What runs a script.
pub struct Launch {
    /// Empty if it names none.
    pub interpreter: Vec<OsString>,
    pub path: OsString,
    pub script: Script,
}

fn is_fleeting(path: &Path) -> bool {
    ["-", "/dev/stdin", "/dev/fd", "/proc/self"].iter().any(|start| path.starts_with(start))
        || fs::metadata(path).is_ok_and(|file| !file.is_file())
}

fn has_only_crs(text: &[u8]) -> bool {
    text.starts_with(b"#") && text.contains(&b'\r') && !text.contains(&b'\n')
}

/// Whether a first word names a program, whose `--` was left out. Some, such as `gunzip`, are
/// scripts, but not the user's.
pub fn is_program(word: &OsStr, submitter: &Submitter) -> bool {
    let path = Path::new(word);
    let in_path = || find_program(path.file_name()?.as_bytes(), submitter.variable(b"PATH"), b"/").ok();
    match () {
        () if is_fleeting(path) => false,
        () if !path.exists() => !word.as_bytes().contains(&b'/') && in_path().is_some(),
        () => ScriptFile::read(path).is_ok_and(|file| {
            file.is_binary()
                || (!directives::BERTH.is_in(&file.text) && in_path().is_some_and(|found| found == path))
        }),
    }
}

impl ScriptFile {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path == "-" { Path::new("/dev/stdin") } else { path };
        let name = path.display().to_string();
        let bytes = if path == "/dev/stdin" {
            script::read(io::stdin())
        } else {
            File::open(path).and_then(script::read)
        };
        let bytes = bytes.map_err(|error| unreadable(&name, error))?;
        let text = Input::new(name.clone(), Cursor::new(bytes.clone())).head(u64::MAX)?;
        // To a shell, one with only CRs would be a single comment.
        let text = if has_only_crs(&text) { text.replace("\r", "\n") } else { text };
        let absolute = std::path::absolute(path).map_err(|error| unreadable(&name, error))?;
        Ok(Self { name, text, path: absolute, bytes, is_fleeting: is_fleeting(path) })
    }

    pub(crate) fn is_binary(&self) -> bool {
        self.bytes.starts_with(b"\x7fELF")
    }

    pub(crate) fn directives(&self, submitter: &Submitter) -> Result<(Vec<Directive>, Options)> {
        let name = &self.name;
        if self.path.extension().is_some_and(|extension| extension == "toml") {
            refuse!("{name} is not a script; for a workflow, use --workflow {name}");
        } else if self.is_fleeting && self.text.trim_ascii().is_empty() {
            refuse!("{name} is empty, so there is nothing to run");
        } else if self.text.trim_ascii().is_empty() {
            submitter.warn(format!("{name} is empty, so tasks do nothing"));
        }
        let (directives, mut options) =
            (directives::BERTH.read(&self.text, name, submitter)?, Options::default());
        for Directive { line, words, .. } in &directives {
            options = from_words::<Options>(words)
                .map_err(|error| error.at(format!("{name} line {line}")))?
                .over(&options);
        }
        habits::point_out_repeats(directives.iter().flat_map(|directive| &directive.words), submitter);
        Ok((directives, options))
    }

    /// The interpreter is named here, so the script needs no permission to execute.
    pub(crate) fn launch(
        self,
        directives: &[Directive],
        snapshot: bool,
        submitter: &Submitter,
    ) -> Result<Launch> {
        let Self { name, text, path, bytes, is_fleeting } = self;
        let first_line =
            text.lines_with_terminator().find(|line| !line.trim_ascii().is_empty()).unwrap_or_default();
        let shebang = first_line
            .trim_ascii()
            .strip_prefix(b"#!")
            .map(<[u8]>::trim_ascii)
            .filter(|words| !words.is_empty());
        let interpreter = shebang.into_iter().flat_map(|words| words.splitn(2, u8::is_ascii_whitespace));
        let interpreter: Vec<OsString> =
            interpreter.map(|word| OsString::from_vec(word.trim_ascii().to_vec())).collect();

        // Other interpreters cope with these by themselves.
        let is_shell = shebang
            .is_none_or(|words| words.split(u8::is_ascii_whitespace).any(|word| word.ends_with(b"sh")));
        let is_from_windows = is_shell && first_line.ends_with(b"\r\n");
        let bare_lines: Vec<usize> =
            directives.iter().flat_map(|directive| directive.bare_lines.clone()).collect();
        let flaw = match () {
            () if is_from_windows => Some("has Windows line ends"),
            () if has_only_crs(&bytes) => Some("has only CRs as line ends"),
            () if is_shell && bytes.first() != text.first() => Some("starts with a byte-order mark"),
            () => (!bare_lines.is_empty()).then_some("continues a #BERTH line without a #"),
        };
        if is_shell
            && !is_from_windows
            && !text.contains(&0)
            && let Some(position) = text.lines_with_terminator().position(|line| line.ends_with(b"\r\n"))
        {
            submitter.warn(format!(
                "{name} line {} has a Windows line end, which the shell takes as text; dos2unix removes it",
                position + 1
            ));
        }
        let mend = |(line, number): (&[u8], usize)| {
            let line = if is_from_windows { line.replace("\r\n", "\n") } else { line.to_vec() };
            if bare_lines.contains(&number) { [b"#", &line[..]].concat() } else { line }
        };
        let kept = match flaw {
            Some(flaw) => {
                submitter.note(format!("{name} {flaw}, so tasks run a mended copy of it as it is now"));
                Some(text.lines_with_terminator().zip(1..).flat_map(mend).collect())
            }
            None => (snapshot || is_fleeting).then(|| bytes.clone()),
        };
        if kept.is_some() && bytes.len() as u64 > Script::MAX_BYTES {
            refuse!(
                "{name} is too large for a copy to be kept, which holds at most {} MiB",
                Script::MAX_BYTES >> 20
            );
        }
        let script = Script {
            path: path.as_os_str().as_bytes().to_vec().into(),
            position: interpreter.len().max(1) as u32,
            digest: script::digest(&bytes),
            text: kept.map(Into::into),
        };
        Ok(Launch { interpreter, path: path.into(), script })
    }
}
