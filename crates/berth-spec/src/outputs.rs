//! Each task writes its output files and its templates' copies anew, so two that shared one would lose output, or run
//! on the other's input.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use berth_core::job::{Piece, Program, Step, Template, Value};
use berth_host::glob::has_wildcard;
use bstr::ByteSlice;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, refuse};
use crate::spool::Stored;
use crate::templates::TemplateFile;

/// Of a larger sweep, the paths are not compared one by one.
const MOST_COMBINATIONS: u64 = 200_000;

/// Each with its option, and with the task's folder before it where that counts.
fn paths(program: &Program) -> impl Iterator<Item = (&'static str, Template)> {
    let [stdout, stderr] = program.rank_files.each_ref().map(Option::as_ref);
    let outputs =
        [("--stdout", program.stdout.file().or(stdout)), ("--stderr", program.stderr.file().or(stderr))];
    // With staging, each task has its copies in its own scratch folder.
    let copies = program.copies.iter().filter(|_| program.staging().is_none());
    let all = outputs.into_iter().chain(copies.map(|copy| ("--template", Some(&copy.name))));
    let is_one_name = |pattern: &Template| {
        !pattern.0.iter().any(|piece| matches!(piece, Piece::Text(text) if has_wildcard(text)))
    };
    let staged = program
        .scratch
        .iter()
        .flat_map(|scratch| &scratch.outputs)
        .filter(move |(pattern, _)| is_one_name(pattern));
    let staged = staged.map(|(pattern, folder)| {
        let mut path = folder.clone();
        path.push_text(if folder.0.is_empty() { b"" } else { b"/" });
        path.extend(pattern.0.iter().cloned());
        ("--stage-out", Some(path))
    });
    all.map(|(flag, path)| (flag, path.cloned())).chain(staged).filter_map(|(flag, path)| {
        let path = path?;
        let is_absolute = matches!(path.0.first(), Some(Piece::Text(text)) if text.starts_with(b"/"));
        let mut whole = program.cwd.clone().filter(|_| !is_absolute).unwrap_or_default();
        whole.push_text(b"/");
        whole.extend(path.0);
        Some((flag, whole))
    })
}

fn advice(flag: &str) -> &'static str {
    if flag == "--template" {
        "give each task a folder of its own, as with --cwd 'runs/{task}'"
    } else if flag == "--stage-out" {
        "give each task a folder for it, as in FILE:'results/{task}', or if it is a folder in which tasks write different files, name those as 'FOLDER/*'"
    } else {
        "put {task} in its name"
    }
}

/// Without `.` and `..`. Links are not followed, since most of these paths are yet to be made.
fn tidied(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = tidy.pop(),
            other => tidy.push(other),
        }
    }
    tidy
}

/// No copy may take the place of another, or that of the file which it is made from.
pub fn check_copies(
    step @ Step { plan, program, .. }: &Step,
    files: &[TemplateFile],
    entries: &mut dyn Stored,
) -> Result<()> {
    for (position, copy) in program.copies.iter().enumerate() {
        if program.copies[..position].iter().any(|other| other.name == copy.name) {
            refuse!(
                "two copies of --template would be called {}; name them, as in FILE:NAME",
                copy.name.spelled(&program.columns).as_bstr()
            );
        }
    }
    let here = if files.is_empty() { PathBuf::new() } else { std::env::current_dir().unwrap_or_default() };
    for ((_, path), file) in paths(program).filter(|(flag, _)| *flag == "--template").zip(files) {
        // Without a folder of its own, a path still has the slash that would follow that.
        let skipped = usize::from(program.cwd.is_none());
        let (source, first) = (tidied(&here.join(&file.path)), plan.indexes.start);
        entries.each_entry(step, first..first + plan.count().min(MOST_COMBINATIONS), &mut |_, entry| {
            if tidied(&here.join(program.fill_in(&path, entry)[skipped..].to_path_lossy())) == source {
                refuse!(
                    "for `{}`, the copy of --template {1} would replace that file itself; give the copy a name, as in {1}:NAME",
                    program.shown(entry).as_bstr(),
                    file.path.display()
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// For a job of several tasks.
pub fn check_own_files(program: &Program) -> Result<()> {
    let varies = |path: &Template| {
        path.values().any(|value| {
            !matches!(value.bare(), Value::Job | Value::Rank | Value::Attempt | Value::EarlierAttempts)
        })
    };
    match paths(program).find(|(_, path)| !varies(path)) {
        Some((flag, _)) => refuse!("all tasks would overwrite the one file of {flag}; {}", advice(flag)),
        None => Ok(()),
    }
}

/// In a table or a sweep, a column repeats its values.
pub fn check_files_differ(
    step @ Step { plan, program, product, .. }: &Step,
    entries: &mut dyn Stored,
) -> Result<()> {
    for (flag, path) in paths(program) {
        // Lines that are the same stand for the same work.
        let tells_all = |value: Value| {
            value.bare() == Value::Task
                || (value == Value::Entry && program.swept == 0 && flag != "--template")
        };
        if path.values().any(tells_all) {
            continue;
        }
        let factors = product.as_ref().map_or(&[][..], |product| &product.factors);
        for (factor, from_end) in
            factors.iter().rev().zip(1..).take(factors.len().saturating_sub(usize::from(program.swept > 0)))
        {
            let column = (program.columns.len() as u32).saturating_sub(from_end);
            let is_used = |value: Value| {
                value.bare() == Value::Column(column) || (value.bare() == Value::Entry && program.swept == 0)
            };
            if factor.count() > 1 && factors.len() > 1 && !path.values().any(is_used) {
                let name = Value::Column(column).spelled(&program.columns);
                refuse!(
                    "tasks that differ only in {0} would overwrite one file of {flag}; put {0} in its name or in --cwd",
                    name.as_bstr()
                );
            }
        }
        let (mut seen, count) = (
            HashSet::new(),
            if factors.len() > 1 { plan.count().min(MOST_COMBINATIONS) } else { plan.count() },
        );
        entries.each_entry(step, plan.indexes.start..plan.indexes.start + count, &mut |_, entry| {
            if !seen.insert(xxh3_64(&program.fill_in(&path, entry))) {
                let values =
                    bstr::join(",", path.values().filter_map(|value| program.value_in(entry, value)));
                let (what, file) = (
                    if program.columns.is_empty() { "entries" } else { "rows" },
                    if flag == "--template" { "copy of --template" } else { "output file" },
                );
                refuse!(
                    "two {what} have `{}`, so their tasks would overwrite one {file}; {}",
                    values.as_bstr(),
                    advice(flag)
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}
