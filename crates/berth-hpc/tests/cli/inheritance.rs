//! What tasks get from their submitter's shell, and what they do not get from their worker's.

use crate::support::*;

#[test]
fn the_submitters_limits_and_umask_reach_the_task() {
    let sh = Shell::new();
    let _server = sh.server();
    let _worker = sh.start(&format!("bash -c 'umask 027; exec berth worker start {FOUR}'")).ready();
    let show = "ulimit -s; ulimit -n; ulimit -t; umask";
    for (setting, modes) in [
        ("ulimit -Ss $(ulimit -Hs); umask 077", "700 600 600"),
        ("ulimit -Ss 4000 -Sn 300 -St 5000; umask 002", "775 664 664"),
    ] {
        let job = format!("--stdout logs/out --shell '{show}; touch made'");
        let expected = sh.out(&format!("{setting}; {show}"));
        for command in ["submit --wait", "run"] {
            sh.out(&format!("rm -rf logs made; {setting}; berth {command} {job}"));
            assert_eq!(sh.out("cat logs/out"), expected, "{setting}; {command}");
            assert_eq!(sh.out("stat -c %a logs logs/out made | xargs").trim(), modes, "{setting}; {command}");
        }
    }
}

#[test]
fn a_limit_above_the_workers_is_named() {
    let sh = Shell::new();
    let _server = sh.server();
    let _worker = sh.start(&format!("bash -c 'ulimit -s 9000; exec berth worker start {FOUR}'")).ready();
    sh.run("ulimit -Ss 20000; berth submit --wait --shell 'ulimit -s'")
        .exits(0)
        .says("has `ulimit -s 9000` in place of your `ulimit -s 20000`");
    assert_eq!(sh.out("berth log"), "9000\n");
}

#[test]
fn stray_descriptors_and_ignored_signals_stay_behind() {
    let sh = Shell::new();
    let careless = "trap \"\" INT QUIT HUP PIPE USR1; exec 7> seven 200< /dev/null";
    let probe = "-- sh -c 'grep -E \"SigBlk|SigIgn\" /proc/self/status | cut -f2; ls /proc/$$/fd; :'";
    let plain = "0000000000000000\n0000000000000000\n0\n1\n2\n";
    assert_eq!(sh.out(&format!("{careless}; berth run {probe}")), plain);
    let _server = sh.server();
    let _worker = sh.start(&format!("bash -c '{careless}; exec berth worker start {FOUR}'")).ready();
    assert_eq!(sh.out(&format!("berth submit --wait {probe} > id; berth log")), plain);
}

#[test]
fn a_descriptor_that_the_command_names_is_passed_on() {
    let sh = Shell::new();
    assert_eq!(sh.out("berth run -- cat <(echo piped)"), "piped\n");
    let _server = sh.server();
    sh.run("berth submit -- cat <(echo piped)").says("/dev/fd/");
}

#[test]
fn under_a_finite_limit_on_locks_orphans_are_still_traced_to_their_task() {
    let sh = Shell::new();
    let keeper =
        format!("env -i setsid -f sh -c 'echo $$ > kept; exec sleep 1000'; {GATE}; kill -0 $(cat kept)");
    let other = "env -i setsid -f sh -c 'echo $$ > ended; exec sleep 1000'; \
                 until [ -s kept -a -s ended ]; do sleep 0.02; done";
    sh.write("commands", format!("{keeper}\n{other}\ntouch go; ! kill -0 $(cat ended)"));
    sh.out("ulimit -x 100; berth run --topology core:2 --commands commands");
}

#[test]
fn under_a_finite_limit_on_locks_a_run_inside_a_task_keeps_to_its_share() {
    let sh = Shell::new();
    let inner = "berth run --cores all -- printenv OMP_NUM_THREADS";
    assert_eq!(sh.out(&format!("ulimit -x 100; berth run {FOUR} --cores 3 -- {inner}")), "3\n");
}
