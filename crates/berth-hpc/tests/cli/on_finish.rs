//! `--on-finish`.

use nix::sys::signal::Signal;

use crate::support::*;

const TELL: &str =
    r#"echo "$BERTH_JOB $BERTH_JOB_NAME $BERTH_JOB_STATE $BERTH_SUCCEEDED $BERTH_FAILED $MINE" >>told"#;

#[test]
fn a_run_waits_for_it_and_keeps_its_exit_code() {
    let sh = Shell::new();
    let hook = format!("sleep 0.2; {TELL}; berth task list 1 --state failed --json | wc -l; exit 7");
    let ran = sh.run(&format!(
        "MINE=m berth run --dir d --name '$(x)' --array 1-3 --on-finish '{hook}' -- test {{task}} != 2"
    ));
    assert_eq!(ran.exits(1).says("3\nwarning: the --on-finish of job 1 has failed").stdout, "");
    assert_eq!(sh.lines("told"), ["1 $(x) failed 2 1 m"]);
    assert_eq!(
        sh.out(&format!("berth run --on-finish '{TELL}; echo hook' -- echo task; tail -n 1 told")),
        "task\n1 echo succeeded 1 0 \n"
    );
}

#[test]
fn it_runs_at_each_end_and_outlasts_a_crash() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.run(&format!("berth submit --wait --on-finish '{TELL}' -- test -e ready")).exits(1);
    sh.await_lines("told", 1);
    sh.out("touch ready; berth job retry 1");
    assert_eq!(sh.await_lines("told", 2), ["1 test failed 0 1 ", "1 test succeeded 1 0 "]);

    sh.out(&format!("berth submit --open --name late --on-finish 'echo $$ >>begun; {GATE}; {TELL}' -- true"));
    sh.out("berth job cancel 2; berth job wait 2; berth job forget 2");
    let first = sh.await_pids("begun", 1)[0];
    server.stop_with(Signal::SIGKILL);
    until("it has ended with its server", || !is_alive(first));
    sh.out("touch go");
    let server = sh.server();
    assert_eq!(sh.await_lines("told", 3)[2], "2 late cancelled 0 0 ");
    server.stop_with(Signal::SIGTERM);
    sh.server().stop_with(Signal::SIGTERM);
    assert_eq!(sh.lines("told").len(), 3);
}
