//! Paths with `%{…}` placeholders.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{Piece, Sink, Template, Value};
use bstr::ByteSlice;

use super::context::unsupported;
use crate::error::{Result, refuse};

/// A relative path starts where the job was submitted, and not in the task's folder.
pub fn template(path: &[u8], submit_dir: &[u8], cwd: Option<&Template>) -> Result<Template> {
    let is_absolute = ["/", "%{SUBMIT_DIR}", "%{CWD}"].iter().any(|start| path.starts_with_str(start));
    let mut template =
        if is_absolute { Template::default() } else { Template::literal([submit_dir, b"/"].concat()) };
    let mut rest = path;
    while let Some((text, (name, after))) =
        rest.split_once_str("%{").and_then(|(text, after)| Some((text, after.split_once_str("}")?)))
    {
        template.push_text(text);
        match (name, cwd) {
            (b"JOB_ID", _) => template.0.push(Piece::Value(Value::Job)),
            (b"TASK_ID", _) => template.0.push(Piece::Value(Value::Task)),
            (b"INSTANCE_ID", _) => template.0.push(Piece::Value(Value::EarlierAttempts)),
            (b"SUBMIT_DIR", _) => template.push_text(submit_dir),
            (b"CWD", Some(cwd)) => template.0.extend(cwd.0.iter().cloned()),
            _ => refuse!("{}", unsupported(&format!("%{{{}}} in {}", name.as_bstr(), path.as_bstr()))),
        }
        rest = after;
    }
    template.push_text(rest);
    Ok(template)
}

pub fn sink(path: &OsStr, submit_dir: &[u8], cwd: &Template) -> Result<Sink> {
    match path.as_bytes() {
        b"none" => Ok(Sink::Discard),
        path if path.ends_with(b":rm-if-finished") => refuse!("{}", unsupported("`:rm-if-finished`")),
        path => template(path, submit_dir, Some(cwd)).map(Sink::File),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_around_placeholders_stays_as_it_is() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut text = || -> String {
                (0..random.usize(0..6))
                    .map(|_| random.choice(["{task}", "%%.", "{", "}", "é", " "]).unwrap())
                    .collect()
            };
            let (before, after) = (text(), text());
            let path = format!("{before}%{{TASK_ID}}{after}");
            let text = |text: String| Piece::Text(text.into_bytes().into());
            assert_eq!(
                template(path.as_bytes(), b"/%{JOB_ID}", None).unwrap().0,
                [text(format!("/%{{JOB_ID}}/{before}")), Piece::Value(Value::Task), text(after)]
            );
        }
    }
}
