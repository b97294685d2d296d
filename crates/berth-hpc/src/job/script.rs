//! Job scripts, with options in `#BERTH` lines.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use bstr::ByteSlice;

use super::input::Input;
use crate::error::{Result, refuse};
use crate::options::{Options, from_words};
use crate::show;

/// Directives stand at the top; the rest of a script may be an archive.
const READ_BYTES: u64 = 1 << 20;

/// Takes a script and its arguments. Gives the command that runs it, and its options.
pub fn read(mut words: Vec<OsString>) -> Result<(Vec<OsString>, Options)> {
    let path = Path::new(&words[0]).to_owned();
    // A command whose `--` was left out.
    if !path.exists()
        && berth_worker::find_program(
            words[0].as_bytes(),
            std::env::var_os("PATH").as_ref().map(|path| path.as_bytes()),
            b".",
        )
        .is_ok()
    {
        return Ok((words, Options::default()));
    }
    let (text, name) = (head(&path)?, path.display());
    words[0] = std::path::absolute(&path)?.into();
    if text.starts_with(b"\x7fELF") {
        return Ok((words, Options::default()));
    }

    if path.extension().is_some_and(|extension| extension == "toml") {
        refuse!("{name} is not a script; for a workflow, use --workflow {name}");
    }
    if text.contains_str("\n#SBATCH") && !text.contains_str("#BERTH") {
        show::warning(&format!(
            "the #SBATCH lines of {name} are not read; Berth's options go in #BERTH lines"
        ));
    }

    // The interpreter is named here, so the script needs no permission to execute.
    let shebang = text.lines().next().and_then(|line| line.strip_prefix(b"#!")).unwrap_or(b"/bin/sh");
    let interpreter: Vec<&[u8]> =
        shebang.trim_ascii().splitn_str(2, " ").map(|word| word.trim_ascii()).collect();
    let is_shell = shebang.split(u8::is_ascii_whitespace).any(|word| word.ends_with(b"sh"));
    if is_shell && text.lines_with_terminator().next().is_some_and(|line| line.contains(&b'\r')) {
        refuse!("{name} has Windows line ends, which a shell cannot run; convert it with dos2unix");
    }

    let mut options = Options::default();
    each_directive(&text, &path, "#BERTH", |flags| {
        options = from_words::<Options>(flags)?.over(&options);
        Ok(())
    })?;
    Ok((
        interpreter.into_iter().map(|word| OsString::from_vec(word.to_vec())).chain(words).collect(),
        options,
    ))
}

pub fn head(path: &Path) -> Result<Vec<u8>> {
    Input::open(path)?.head(READ_BYTES)
}

/// Calls `take` with the words of each line that starts with `mark`, among the comments at the top.
pub fn each_directive(
    text: &[u8],
    path: &Path,
    mark: &str,
    mut take: impl FnMut(&[OsString]) -> Result<()>,
) -> Result<()> {
    let (name, mut in_header) = (path.display(), true);
    for (line, number) in text.lines().map(<[u8]>::trim_ascii).zip(1..) {
        in_header &= line.is_empty() || line.starts_with(b"#");
        let Some(rest) = line
            .strip_prefix(mark.as_bytes())
            .filter(|rest| rest.first().is_none_or(u8::is_ascii_whitespace))
        else {
            continue;
        };
        if !in_header {
            show::warning(&format!(
                "{name} line {number} is ignored: {mark} lines must come before the first command"
            ));
            continue;
        }
        let Some(flags) = shlex::bytes::split(rest) else {
            refuse!("{name} line {number} opens a quote that is never closed")
        };
        let flags: Vec<OsString> = flags.into_iter().map(OsString::from_vec).collect();
        take(&flags).map_err(|error| error.at(format!("{name} line {number}")))?;
    }
    Ok(())
}
