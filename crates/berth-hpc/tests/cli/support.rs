//! A shell in an empty folder, with `berth` on its path.

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// Only a failing test ever waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Four cores on any machine. Tasks run unbound.
pub const FOUR: &str = "--topology 'core:4 pu:1'";
/// Holds a task until the test creates the file `go`.
pub const GATE: &str = "until [ -e go ]; do sleep 0.02; done";

pub fn until(what: &str, condition: impl FnMut() -> bool) {
    until_within(PATIENCE, what, condition);
}

fn until_within(patience: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < patience, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn crate_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Past the harness, which would swallow it.
pub fn say_skipped(why: &str) {
    let line = format!("skipped {}: {why}\n", thread::current().name().unwrap());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether `check` succeeds in a shell. If not, the test is to be skipped, except in CI.
pub fn has(what: &str, check: &str) -> bool {
    let found = Command::new("bash").args(["-c", check]).output().unwrap().status.success();
    assert!(found || std::env::var("CI").as_deref() != Ok("true"), "CI must have {what}");
    if !found {
        say_skipped(&format!("it needs {what}"));
    }
    found
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

pub fn peak_mib(pid: i32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() / 1024
}

/// One field of every object in an array.
pub fn column(array: &Value, field: &str) -> Value {
    array.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "expected {words:?} in {self:#?}");
        self
    }
}

/// A process that is killed when the test ends.
pub struct Process {
    child: Child,
    streams: [tempfile::NamedTempFile; 2],
}

impl Process {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// The inner process of a `run` or a worker.
    pub fn inner(&self) -> i32 {
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid()))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    fn text(&self, stream: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.streams[stream].path()).unwrap()).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.text(0)
    }

    pub fn stderr(&self) -> String {
        self.text(1)
    }

    pub fn finish(self) -> Ran {
        self.finish_within(PATIENCE)
    }

    pub fn finish_within(mut self, patience: Duration) -> Ran {
        until_within(patience, "the command ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        Ran {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    pub fn stop_with(self, stop: Signal) -> Ran {
        signal(self.pid(), stop);
        self.finish()
    }

    /// Of a server.
    pub fn killed_and_restarted(self, sh: &Shell) -> Self {
        self.stop_with(Signal::SIGKILL);
        sh.server()
    }

    /// Waits for the line with which a server or worker says that it is up.
    pub fn ready(mut self) -> Self {
        until("it has started", || {
            self.stdout().contains("started") || self.child.try_wait().unwrap().is_some()
        });
        assert!(self.stdout().contains("started"), "{}", self.stderr());
        self
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            nix::sys::signal::killpg(Pid::from_raw(self.pid()), Signal::SIGKILL).unwrap();
            self.child.wait().unwrap();
            if thread::panicking() {
                eprintln!("a process that was still running had said: {}", self.stderr());
            }
        }
    }
}

pub struct Shell(tempfile::TempDir);

impl Shell {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    /// A file that is not there yet has none.
    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    pub fn await_lines(&self, name: &str, count: usize) -> Vec<String> {
        until(&format!("{name} has {count} lines"), || self.lines(name).len() >= count);
        self.lines(name)
    }

    pub fn await_pids(&self, name: &str, count: usize) -> Vec<i32> {
        self.await_lines(name, count).iter().map(|pid| pid.parse().unwrap()).collect()
    }

    fn bash(&self, script: &str) -> Process {
        let streams = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let binaries = Path::new(env!("CARGO_BIN_EXE_berth")).parent().unwrap();
        let child = Command::new("bash")
            .args(["--norc", "-o", "pipefail", "-c", script])
            .current_dir(self.0.path())
            .env_clear()
            .env("PATH", format!("{}:{}:/usr/sbin:/sbin", binaries.display(), std::env::var("PATH").unwrap()))
            .env("HOME", self.0.path())
            .env("BERTH_LISTEN", "127.0.0.1")
            .stdin(Stdio::null())
            .stdout(streams[0].reopen().unwrap())
            .stderr(streams[1].reopen().unwrap())
            .process_group(0)
            .spawn()
            .unwrap();
        Process { child, streams }
    }

    pub fn start(&self, command: &str) -> Process {
        self.bash(&format!("exec {command}"))
    }

    pub fn run(&self, script: &str) -> Ran {
        self.bash(script).finish()
    }

    #[track_caller]
    pub fn out(&self, script: &str) -> String {
        self.run(script).exits(0).stdout
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.out(script)).unwrap()
    }

    /// Exit code 2, these words, and no output.
    #[track_caller]
    pub fn refuses(&self, script: &str, words: &str) {
        assert_eq!(self.run(script).exits(2).says(words).stdout, "");
    }

    pub fn server(&self) -> Process {
        self.start("berth server start").ready()
    }

    pub fn worker(&self, options: &str) -> Process {
        self.start(&format!("berth worker start {options}")).ready()
    }

    pub fn tasks(&self, job: u64, field: &str) -> Value {
        column(&self.json(&format!("berth task list {job} --json")), field)
    }

    pub fn await_count(&self, job: u64, state: &str, count: u64) {
        let counted =
            || self.json(&format!("berth job info {job} --json"))["counts"][state].as_u64().unwrap();
        until(&format!("job {job} has {count} {state}"), || counted() >= count);
    }
}
