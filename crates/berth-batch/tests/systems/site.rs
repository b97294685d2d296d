//! A made-up computing site: a job's variables, and a `PATH` with only stand-ins on it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Debug;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use berth_batch::{Allocation, Limit, Reading, detect};
use tempfile::TempDir;

/// Only reached when a test is failing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Words that a careless launcher would split, expand or drop.
pub const AWKWARD: [&str; 9] = ["printf", "<%s>", "a b", "it's", "$HOME", "", "*", "x\\\"y", "one\ntwo"];
pub const AWKWARD_PRINTED: &str = "<a b><it's><$HOME><><*><x\\\"y><one\ntwo>";

pub struct Site {
    folder: TempDir,
    pub variables: BTreeMap<String, String>,
}

impl Site {
    pub fn new(variables: &[(&str, &str)]) -> Self {
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let mut site = Self { folder: tempfile::tempdir().unwrap(), variables };
        site.set("PATH", &site.path("").to_string_lossy());
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    pub fn file(&self, name: &str, text: &str) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path.to_string_lossy().into_owned()
    }

    pub fn set_to_file(&mut self, variable: &str, text: &str) {
        self.set(variable, &self.file(variable, text));
    }

    pub fn script(&self, name: &str, body: &str) {
        self.file(&format!("{name}.body"), body);
        if !self.path(name).exists() {
            let target = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/systems/stand-in.sh");
            std::os::unix::fs::symlink(target, self.path(name)).unwrap();
        }
    }

    /// A command that prints an answer for each of these argument lists, and fails on any other.
    pub fn answers(&self, name: &str, answers: &[(&str, &str)]) {
        let mut body = String::from("case \"$*\" in\n");
        for (number, (arguments, output)) in answers.iter().enumerate() {
            body += &format!("'{arguments}') cat '{}';;\n", self.file(&format!("{name}.{number}"), output));
        }
        self.script(name, &(body + "*) echo \"bad arguments: $*\" >&2; exit 2;;\nesac"));
    }

    pub fn job(&self) -> Allocation {
        detect(&self.variables).remove(0)
    }

    pub fn read(&self) -> Result<Reading, String> {
        self.job().read(PATIENCE)
    }

    /// Reads, and checks that the end is `left_s` after some moment during the reading.
    #[track_caller]
    pub fn read_with_left(&self, left_s: u64) -> Reading {
        let before = SystemTime::now();
        let reading = self.read().unwrap();
        let asked = end(&reading) - Duration::from_secs(left_s);
        assert!((before..=SystemTime::now()).contains(&asked), "{reading:?} at {before:?}");
        reading
    }

    pub fn launchers(&self, command: &[&str]) -> Result<Vec<Command>, String> {
        self.job().launchers(&command.iter().map(OsString::from).collect::<Vec<_>>())
    }

    /// Each launcher's words, joined by spaces, without the folder of the program.
    pub fn launcher_lines(&self, command: &[&str]) -> Vec<String> {
        let line = |launcher: &Command| {
            let program = std::path::Path::new(launcher.get_program()).file_name();
            let words = program.into_iter().chain(launcher.get_args());
            words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
        };
        self.launchers(command).unwrap().iter().map(line).collect()
    }
}

pub fn printed(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

pub fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}

pub fn at(unix_s: u64) -> Limit<SystemTime> {
    Limit::Known(UNIX_EPOCH + Duration::from_secs(unix_s))
}

#[track_caller]
pub fn end(reading: &Reading) -> SystemTime {
    let Limit::Known(end) = reading.end else { panic!("no end in {reading:?}") };
    end
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, String>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}
