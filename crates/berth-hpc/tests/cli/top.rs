//! The dashboard as a program. Its screens have snapshots beside their code.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

const LARGE: &str = "--topology 'pack:2 numa:2 core:64 pu:1'";

/// A tmux of our own, with an interactive shell in its one window.
struct Tmux<'a>(&'a Shell);

impl<'a> Tmux<'a> {
    fn start(sh: &'a Shell) -> Option<Self> {
        has("tmux", "command -v tmux").then(|| {
            let tmux = Self(sh);
            tmux.command("-f /dev/null new-session -d -x 80 -y 24 'PS1=prompt: bash --norc'");
            tmux.shows("prompt:");
            tmux
        })
    }

    fn command(&self, command: &str) -> String {
        self.0.out(&format!("LANG=C.UTF-8 tmux -u -S tmux.socket {command}"))
    }

    fn press(&self, keys: &str) -> &Self {
        self.command(&format!("send-keys {keys}"));
        self
    }

    fn await_screen(&self, what: &str, condition: impl Fn(&str) -> bool) {
        let start = Instant::now();
        until(what, || {
            let screen = self.command("capture-pane -p");
            assert!(start.elapsed() < Duration::from_secs(60), "expected {what} in\n{screen}");
            condition(&screen)
        });
    }

    fn shows(&self, words: &str) {
        self.await_screen(words, |screen| screen.contains(words));
    }

    /// The first screen is back, with its cursor and with the modes that the test has noted.
    fn assert_restored(&self, code: i32) {
        until("it has left its screen", || {
            self.command("display -p '#{alternate_on}#{cursor_flag}'") == "01\n"
        });
        self.0.out("rm -f after");
        self.press("'{ echo $?; stty -g; } > after' Enter");
        assert_eq!(self.0.await_lines("after", 2), [code.to_string(), self.0.lines("before").concat()]);
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.0.run("tmux -S tmux.socket kill-server");
    }
}

#[test]
fn in_tmux_it_follows_keys_sizes_and_a_restart_and_restores_the_terminal() {
    let sh = Shell::new();
    let Some(tmux) = Tmux::start(&sh) else { return };
    let (server, _worker) = (sh.server(), sh.worker(&format!("{LARGE} --use-cpus 128-255")));
    sh.out(&format!("berth submit --name probe --cores 4 --shell 'printf \"hello\\033[2J\\n\"; {GATE}'"));
    // A shell that waits for a job would itself put the modes right after a signal, so this one does not.
    sh.write("top", "stty -g >before; berth top <&0 & echo $! >pid; wait $!; code=$?; stty -g >now; cmp before now && exit $code");
    tmux.press("'bash top' Enter").shows("1 running");
    tmux.press("3 Enter").shows("4 assigned CPUs");
    tmux.shows("128 more CPUs on this node");
    tmux.press("c").shows("[managed]");
    tmux.press("a").shows("Affinity per host");
    tmux.press("a").shows("[managed]");
    tmux.press("Enter").shows(" hello\\");

    for (columns, lines) in [(30, 6), (150, 40)] {
        tmux.command(&format!("resize-window -x {columns} -y {lines}"));
        let has_keys_last =
            |screen: &str| screen.lines().nth(lines - 1).is_some_and(|last| last.contains("stderr"));
        tmux.await_screen("the keys on the last line", has_keys_last);
    }

    tmux.press("1").shows("● live");
    server.stop_with(Signal::SIGKILL);
    tmux.shows("○ no server");
    let _server = sh.server();
    tmux.shows("● live");
    sh.write("go", "");
    tmux.shows("1 succeeded");
    tmux.press("q").assert_restored(0);

    tmux.press("'rm pid; bash top' Enter").shows("1 succeeded");
    signal(sh.await_pids("pid", 1)[0], Signal::SIGTERM);
    tmux.assert_restored(143);

    tmux.press("'berth top' Enter").shows("1 succeeded");
    tmux.press("C-z").assert_restored(148);
    tmux.press("fg Enter").shows("1 succeeded");
    tmux.press("C-c").assert_restored(0);

    tmux.press("'rm pid; bash top' Enter").shows("1 succeeded");
    let pid = sh.await_pids("pid", 1)[0];
    drop(tmux);
    until("it has ended with its terminal", || !is_alive(pid));
}

#[test]
fn keys_change_the_jobs_and_tasks_of_a_server() {
    let sh = Shell::new();
    let Some(tmux) = Tmux::start(&sh) else { return };
    let _server = sh.server();
    sh.out("berth submit --name scan --open --sweep t=1,2,3 --shell 'echo twice=$(({t}*2)) >$BERTH_RESULT'");
    tmux.press("'berth top' Enter").shows("● live");
    tmux.press("2").shows("waiting,open");
    tmux.press("h").shows("waiting,open,held");
    sh.out("berth job release 1");
    tmux.await_screen("a release from elsewhere", |screen| !screen.contains(",held"));
    tmux.press("u").shows("release job 1: it is not held");

    // The new job takes the first row.
    sh.out("berth submit --name other --cores 64 -- true");
    tmux.shows("other");
    tmux.press("m '-j q' Enter").shows("invalid value 'q'");
    tmux.press("C-u 'j' BSpace").press("-l -- '--priority 7'").press("Enter").shows("changed job 1");
    assert!(sh.out("berth job info 1 --json").replace(' ', "").contains("\"priority\":7"));

    tmux.press("Enter").shows("t=3");
    tmux.press("h").shows("waiting,held");
    tmux.press("j x").shows("Cancel task 1.2?");
    tmux.press("y").shows("cancelled task 1.2");
    let _worker = sh.worker(FOUR);
    sh.await_count(1, "succeeded", 1);
    assert_eq!(sh.tasks(1, "state"), json!(["waiting", "cancelled", "succeeded"]));
    tmux.press("r").shows("retrying task 1.2");
    tmux.press("k u").shows("released task 1.1");
    sh.await_count(1, "succeeded", 3);
    tmux.press("End Enter").shows("Result     twice=6");
    tmux.shows("Params     t=3");
    tmux.press("x y").shows("cancel task 1.3: it has ended already");

    tmux.press("2").shows("other");
    tmux.press("x y").shows("cancelled job 2");
    sh.await_count(2, "cancelled", 1);
}

#[test]
fn keys_change_a_run_in_another_terminal() {
    let sh = Shell::new();
    let Some(tmux) = Tmux::start(&sh) else { return };
    let run = sh.start(&format!(
        "berth run {FOUR} --array 1-2 --shell 'echo {{task}} $BERTH_CPUS >>started; test {{task}} = 2 || test -e mended || exit 1; {GATE}'"
    ));
    sh.await_lines("started", 2);
    tmux.press("'berth top 1' Enter").shows("1 failed, 1 running");
    sh.write("mended", "");
    tmux.press("R").press("-l -- '--cores 2'").press("Enter").shows("retrying task 1.1");
    let again = sh.await_lines("started", 3).remove(2);
    assert!(again.starts_with("1 ") && again.contains(','), "{again}");
    tmux.press("j x y").shows("1 cancelled, 1 running");
    sh.write("go", "");
    run.finish().exits(1);
}

#[test]
fn a_live_run_is_found_and_its_four_cpus_of_256_are_on_the_first_screen() {
    let sh = Shell::new();
    let run = sh.start(&format!(
        "berth run {LARGE} --dir state --prefer high --cores 4 --shell 'echo $BERTH_CPUS >cpus; {GATE}'"
    ));
    let cpus = sh.await_lines("cpus", 1).remove(0);
    let assert_shown = |command: &str| {
        let frame = sh.out(command);
        assert!(
            frame.lines().count() <= 24 && frame.lines().all(|line| line.chars().count() <= 80),
            "{frame}"
        );
        assert!(cpus.split(',').all(|cpu| frame.contains(&format!(" {cpu} "))), "{cpus} in\n{frame}");
        assert!(
            ["[assigned]", "4 assigned CPUs", "252 free CPUs"].iter().all(|words| frame.contains(words)),
            "{frame}"
        );
        assert!(!frame.contains('\x1b'));
    };
    assert_shown("berth top --once --worker 1");
    assert!(sh.out("berth top --once").contains("4 of 256 assigned"));
    sh.refuses("berth top", "needs a terminal");
    sh.refuses("berth top --once --worker 2", "there is no worker 2");
    sh.refuses("berth top --once 1.2", "no task");

    sh.write("go", "");
    run.finish().exits(0);
    assert_shown("berth top --once --worker 1 --dir state");
    assert!(sh.out("berth top --once --dir state").contains("finished in"));
    sh.run("berth top --once").exits(3).says("no server is running");
}
