//! `~` and `$NAME` in paths that no shell has expanded: in quotes, after `=`, in a directive or in a
//! workflow file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use berth_core::job::{Piece, Template};
use bstr::ByteSlice;
use nix::unistd::User;

use crate::error::{Result, refuse};
use crate::submitter::Submitter;

const HINT: &str = "a task's own values are {task} and the like, and \\$ is a plain $";

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// For a file or folder that may be there already. If one has this very name, that is meant.
pub fn of_file(written: &Path, submitter: &Submitter) -> Result<PathBuf> {
    let text = written.as_os_str().as_bytes();
    if !needs_a_shell(text) || written.exists() {
        return Ok(written.to_owned());
    }
    Ok(path(&expanded(text, true, submitter)).to_owned())
}

/// Placeholders have been found before, so none comes out of a variable.
pub fn of_template(Template(pieces): Template, submitter: &Submitter) -> Result<Template> {
    // Such as `$SCRATCH/out`: tasks would fill another file system than was meant.
    if let Some(Piece::Text(text)) = pieces.first()
        && let Some((name, _)) = variable(text).filter(|(name, _)| value_of(name, submitter).is_none())
    {
        refuse!(
            "`{}` starts with the variable {}, which is not set here; {HINT}",
            text.as_bstr(),
            name.as_bstr()
        );
    }
    let piece = |(position, piece)| match piece {
        Piece::Text(text) => Piece::Text(expanded(&text, position == 0, submitter).into()),
        other => other,
    };
    Ok(Template(pieces.into_iter().enumerate().map(piece).collect()))
}

/// The variables of an enclosing task would be the same for all of ours, so they count as not set.
fn value_of<'a>(name: &[u8], submitter: &'a Submitter) -> Option<&'a [u8]> {
    submitter.variable(name).filter(|_| !name.starts_with(b"BERTH_") || name == b"BERTH_DIR")
}

pub(crate) fn needs_a_shell(text: &[u8]) -> bool {
    text == b"~"
        || (text.starts_with(b"~") && text.contains(&b'/'))
        || text.find_iter("$").any(|start| variable(&text[start..]).is_some())
}

/// The name in the `$NAME` or `${NAME}` at the start of `text`, and the length of all that.
fn variable(text: &[u8]) -> Option<(&[u8], usize)> {
    let (rest, braces) = text.strip_prefix(b"${").map_or((text.strip_prefix(b"$")?, 0), |rest| (rest, 1));
    let length = rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_').count();
    // After a name, `${NAME:-x}` is longer than it seems here. It then counts as one that is not set.
    let end = if braces == 0 { length } else { rest.find_byte(b'}')? };
    (length > 0 && !rest[0].is_ascii_digit()).then(|| (&rest[..end], 1 + end + 2 * braces))
}

fn home(user: &[u8], submitter: &Submitter) -> Option<Vec<u8>> {
    let account = || match user {
        b"" => User::from_uid(nix::unistd::getuid()).ok()?,
        _ => User::from_name(user.to_str().ok()?).ok()?,
    };
    let own = submitter.variable(b"HOME").filter(|_| user.is_empty()).map(<[u8]>::to_vec);
    own.or_else(|| Some(account()?.dir.as_os_str().as_bytes().to_vec()))
}

fn expanded(text: &[u8], is_start: bool, submitter: &Submitter) -> Vec<u8> {
    let component_end = |from: usize| text[from..].find_byte(b'/').map_or(text.len(), |slash| from + slash);
    let tilde = text.starts_with(b"~") && is_start;
    let (mut result, mut position) =
        match tilde.then(|| home(&text[1..component_end(0)], submitter)).flatten() {
            Some(home) => (home, component_end(0)),
            None => (Vec::new(), 0),
        };
    while let Some(&byte) = text.get(position) {
        let is_on_disk = || {
            is_start
                && !text.starts_with(b"$")
                && path(&[&result, &text[position..component_end(position)]].concat()).exists()
        };
        if text[position..].starts_with(b"\\$") {
            result.push(b'$');
            position += 2;
        } else if let Some((name, length)) = variable(&text[position..]).filter(|_| !is_on_disk()) {
            let written = &text[position..position + length];
            result.extend_from_slice(value_of(name, submitter).unwrap_or_else(|| {
                submitter.warn(format!(
                    "`{}` stays in the path as text, since no such variable is set here; {HINT}",
                    written.as_bstr()
                ));
                written
            }));
            position += length;
        } else {
            result.push(byte);
            position += 1;
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    fn submitter() -> Submitter {
        let mut submitter = Submitter::silent();
        submitter.variables = vec![("HOME".into(), "/home/a b".into()), ("V".into(), "$HOME".into())];
        submitter
    }

    #[test]
    fn paths_come_out_as_from_a_shell() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..60 {
            let start = random.choice(["", "~/", "./~/", "~root/", "~nobody-at-all/"]).unwrap();
            let parts = ["x/", "$V/", "${V}y", "${HOME}", "\\$V", "$/", "~", "é"];
            let text =
                format!("{start}z{}", (0..4).map(|_| random.choice(parts).unwrap()).collect::<String>());
            let mut bash = std::process::Command::new("bash");
            bash.envs(submitter().variables).args(["--norc", "-c", &format!("IFS=; printf %s {text}")]);
            assert_eq!(
                expanded(text.as_bytes(), true, &submitter()).as_bstr(),
                bash.output().unwrap().stdout.as_bstr(),
                "{text}"
            );
        }
    }

    #[test]
    fn a_variable_that_is_not_set_stays_and_is_named_unless_a_folder_has_that_name() {
        let folder = tempfile::tempdir().unwrap();
        let is_named = |text: &str| {
            let submitter = submitter();
            assert_eq!(expanded(text.as_bytes(), true, &submitter), text.as_bytes());
            submitter.remarks().contains("stays in the path")
        };
        let text = format!("{}/c$share/out", folder.path().display());
        assert!([&text, "a/${HOME:-x}", "o.$BERTH_TASK"].into_iter().all(is_named));
        std::fs::create_dir(folder.path().join("c$share")).unwrap();
        assert!(!is_named(&text));
    }
}
