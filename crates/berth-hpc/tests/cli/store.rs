//! State folders in trouble. The full disk is in `isolated`.

use std::fs;
use std::os::unix::fs::FileExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn zero(sh: &Shell, file: &str, offset: u64, length: usize) {
    fs::File::options()
        .write(true)
        .open(sh.path(file))
        .unwrap()
        .write_all_at(&vec![0; length], offset)
        .unwrap();
}

/// Makes the owner look like a process on another host.
fn move_owner_away(sh: &Shell, folder: &str) {
    let file = sh.path(sh.out(&format!("ls {folder}/owner.*")).trim());
    let mut owner: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    (owner["host"], owner["space"]) = (json!("login2"), json!("another boot"));
    fs::write(file, owner.to_string()).unwrap();
}

#[test]
fn a_folder_of_format_1_opens_whole() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-1").display()));
    let server = sh.server();
    assert_eq!(column(&sh.json("berth job list --json"), "state"), json!(["failed", "running", "waiting"]));
    assert_eq!(sh.tasks(1, "exit_code"), json!([0, 3]));
    assert_eq!(sh.out("berth log 1; berth log 1.2 --stderr"), "alpha 1\nbeta 2\nbroken\n");
    let queue = sh.json("berth alloc info --json");
    assert_eq!((&queue["state"], &queue["budget_node_hours"]), (&json!("paused"), &json!(5.0)));
    assert_eq!(column(&queue["allocations"], "state"), json!(["ended"]));

    // Its worker was killed with the server, holding one running task and a queue.
    let _worker = sh.worker(&format!("{FOUR} --provide seat=1"));
    sh.out("berth worker stop --lost 1 && berth job wait 2 3");
    assert_eq!(sh.out("berth log 2; berth log 3"), "1.2\n2.1\n3.1\nfirst\nsecond 7\nsecond 9\n");
    server.stop_with(Signal::SIGTERM).exits(0);
    assert_eq!(sh.out("berth events 3 | grep -c finished; berth log 1"), "1\nalpha 1\nbeta 2\n");
}

#[test]
fn a_folder_of_format_1_is_read_without_being_changed() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-1").display()));
    let before = sh.out("ls .berth; cksum .berth/berth.db");
    assert_eq!(sh.out("berth log 1 && berth events"), "alpha 1\nbeta 2\n");
    sh.out("set -e; berth job info all; berth task info 1.2; berth why 1; berth report");
    assert_eq!(sh.out("ls .berth; cksum .berth/berth.db"), before);
}

#[test]
fn a_folder_of_format_2_opens_whole() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-2").display()));
    let _server = sh.server();
    assert_eq!(column(&sh.json("berth job list --json"), "job"), json!([1, 3, 4]));
    let info = sh.out("berth job info 1");
    assert!(info.contains("echo {name} {n}") && info.contains("behind (sleep)"), "{info}");
    let last_event = |job: u32| sh.json(&format!("berth events | grep '\"job\":{job}' | tail -n 1"));
    assert_eq!([1, 2].map(|job| last_event(job)["kind"].clone()), ["finished", "forgotten"]);

    let _worker = sh.worker(FOUR);
    sh.out("berth job wait all");
    assert_eq!(sh.out("for job in 1 3 4; do berth log $job; done"), "alpha 1\nkept 0027 4000\nit's\n");
}

#[test]
fn a_folder_of_format_3_opens_whole() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-3").display()));
    let _server = sh.server();
    let rows = sh.json("berth results scan --json");
    assert_eq!(column(&rows, "params"), json!([{"t": "1"}, {"t": "2"}]));
    assert_eq!(column(&rows, "result"), json!([{"p": 1.5}, {"p": 2.5}]));
    assert_eq!(sh.tasks(3, "state"), json!(["cancelled", "waiting", "waiting"]));
    assert_eq!(sh.tasks(3, "held"), json!([false, true, false]));
    assert_eq!(sh.tasks(4, "state"), json!(["skipped", "waiting", "waiting"]));

    let _worker = sh.worker(FOUR);
    assert_eq!(sh.out("berth job add search -- d/w.in"), "3\n");
    assert_eq!(sh.json("berth job release search --json"), json!({"jobs": [2]}));
    sh.out("berth job close search && berth task retry 3.1 && berth task release 3.2 && berth job wait all");
    assert_eq!(sh.out("berth log search | xargs"), "< x > < y > < w >\n");
    assert_eq!(sh.out("berth log 4; berth log 5"), "01 a\n02 b\n03 c\nend\n");
    assert!(sh.tasks(2, "cpus").as_array().unwrap().iter().all(|cpus| cpus.as_array().unwrap().len() == 2));
}

#[test]
fn a_folder_of_format_4_opens_whole() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-4").display()));
    let _server = sh.server();
    assert_eq!((sh.tasks(1, "state"), sh.tasks(1, "outcome")), (json!(["waiting"]), json!(["continued"])));
    let gambles = sh.json("berth task list 2 --outcome cut_off --json");
    assert_eq!(column(&gambles, "excused"), json!([true, true, true]));
    assert_eq!(column(&gambles, "memory_given_bytes"), json!([16 << 20, 16 << 20, 16 << 20]));

    // Their first attempts would sleep for long.
    sh.out("berth task cancel 2.11 2.12");
    let _worker = sh.worker(FOUR);
    sh.run("berth job wait all").exits(1);
    assert_eq!(sh.out("berth log 1"), "part 0\npart 1\n");
    assert_eq!(sh.json("berth job list --json")[1]["counts"]["succeeded"], 10);
    assert_eq!((sh.tasks(3, "state"), sh.tasks(3, "attempts")), (json!(["failed"]), json!([2])));
}

#[test]
fn a_folder_of_format_5_opens_whole() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-5").display()));
    let server = sh.server();
    until("its --on-finish has run", || server.stderr().contains("job 1 has succeeded"));
    let _worker = sh.worker(FOUR);
    sh.out("berth job wait 2");
    assert_eq!(sh.out("berth log 2 | sort"), "0: set\n1: set\n");
    let options = &sh.json("berth job info 3 --json")["steps"][0]["options"];
    assert_eq!(
        *options,
        json!(["--container=none.sif", "--stage-in=in", "--stage-out=*.out:res", "--scratch"])
    );
}

#[test]
fn a_job_of_format_1_is_retried_and_followed() {
    let sh = Shell::new();
    sh.out(&format!("cp -r {} .berth", crate_file("tests/data/format-1").display()));
    let server = sh.server();
    sh.refuses("berth task hold 2.3", "berth worker stop --lost 1");
    sh.out("berth worker stop --lost 1 && berth task hold 2.3 && berth task retry 1.2 --retries 1");
    let _instance = (server.killed_and_restarted(&sh), sh.worker(&format!("{FOUR} --provide seat=1")));
    sh.run("berth submit --after-each 1 --wait -- true").exits(1);
    assert_eq!(
        (sh.tasks(1, "attempts"), sh.tasks(4, "state")),
        (json!([1, 3]), json!(["succeeded", "skipped"]))
    );
    sh.await_count(2, "succeeded", 2);
    assert_eq!(sh.tasks(2, "held"), json!([false, false, true]));
}

#[test]
fn runs_of_earlier_formats_are_resumed_and_grown() {
    for sample in ["format-1-run", "format-2-run"] {
        let sh = Shell::new();
        let sample = crate_file("tests/data").join(sample);
        sh.out(&format!("cp -r {0} resumed; cp -r {0} grown", sample.display()));
        assert_eq!(sh.out("berth run --dir resumed"), "beta 2\n");

        let command = "test {n}.{attempt} != 2.1 && echo {name} {n}";
        sh.write("t.csv", "name,n\ngamma,3\nbeta,2\nalpha,1\n");
        let grown = sh.run(&format!("berth run --dir grown --table t.csv --shell '{command}' | sort"));
        assert_eq!(grown.exits(0).says("2 kept, 1 new, 0 dropped").stdout, "beta 2\ngamma 3\n");
        assert_eq!(sh.out("berth log 1 --dir grown"), "alpha 1\nbeta 2\ngamma 3\n");
    }
}

#[test]
fn a_new_folder_has_no_stray_file() {
    let sh = Shell::new();
    assert_eq!(sh.out("berth run --dir d -- true; ls -A d"), "access.json\nberth.db\nowner.1\n");
}

#[test]
fn a_folder_from_a_newer_version_is_left_alone() {
    let sh = Shell::new();
    sh.out("berth run --dir d -- true");
    rusqlite::Connection::open(sh.path("d/berth.db"))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    let before = sh.out("cksum d/berth.db*");
    for command in ["server start", "run", "job list", "server salvage"] {
        sh.run(&format!("berth {command} --dir d")).exits(3).says("format 99, from a newer Berth");
    }
    assert_eq!(sh.out("cksum d/berth.db*"), before);
}

#[test]
fn damage_is_named_never_overwritten_and_salvaged() {
    let sh = Shell::new();
    let job = "berth run --dir d --array 1-1500 --shell 'echo {task} >> ran'";
    sh.out(job);
    let has_attempts = |page: &[u8]| page.windows(6).filter(|word| word == b"exited").count() > 20;
    let page = fs::read(sh.path("d/berth.db")).unwrap().chunks(4096).rposition(has_attempts).unwrap();
    zero(&sh, "d/berth.db", page as u64 * 4096, 4096);
    let damaged = sh.out("cksum < d/berth.db");
    for command in ["berth server start --dir d", job, "berth task list 1 --dir d"] {
        sh.run(command).exits(3).says("is damaged");
    }
    assert_eq!(sh.json("berth server salvage --dir d --json")["reopened"], json!([1]));
    assert_eq!(sh.out("cksum < d/damaged-*/berth.db"), damaged);
    sh.out(job);
    assert!((1501..1700).contains(&sh.lines("ran").len()), "only the tasks of the lost page run again");

    for harm in [": > d/berth.db", "head -c 8192 /dev/zero > d/berth.db"] {
        sh.run(&format!("{harm}; berth server start --dir d")).exits(3).says("is damaged");
    }
}

#[test]
fn a_hole_in_the_log_is_not_taken_for_a_torn_end() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("for n in $(seq 10); do berth submit -- true; done");
    server.stop_with(Signal::SIGKILL);
    let size = fs::metadata(sh.path(".berth/berth.db-wal")).unwrap().len();
    sh.out("cp -r .berth torn; truncate -s -100 torn/berth.db-wal");
    assert_eq!(sh.json("berth job list --dir torn --json").as_array().unwrap().len(), 9);

    zero(&sh, ".berth/berth.db-wal", size / 2, 8192);
    sh.run("berth server start").exits(3).says("has a hole in the middle");
    assert!((3..10).contains(&sh.json("berth server salvage --json")["kept"].as_u64().unwrap()));
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out("berth job wait all");
}

#[test]
fn without_file_locks_it_starts_and_still_refuses_a_second_server() {
    let sh = Shell::new();
    sh.out(&format!("cc -shared -fPIC -o nolocks.so {}", crate_file("tests/data/no-locks.c").display()));
    let start = "env LD_PRELOAD=./nolocks.so berth server start";
    let server = sh.start(start).ready();
    assert!(sh.path("lock-refused").exists());
    sh.run(start).exits(3).says(&format!("(pid {})", server.pid()));
    sh.out("berth submit -- true");
    server.stop_with(Signal::SIGKILL);
    let _instance = (sh.start(start).ready(), sh.worker(FOUR));
    sh.out("berth job wait 1");
}

#[test]
fn of_servers_that_start_at_once_one_wins() {
    let sh = Shell::new();
    let servers: Vec<Process> = (0..8).map(|_| sh.start("berth server start")).collect();
    until("each has its answer", || {
        servers.iter().all(|server| {
            server.stdout().contains("started") || server.stderr().contains("is in use by a server")
        })
    });
    assert_eq!(servers.iter().filter(|server| server.stdout().contains("started")).count(), 1);
}

#[test]
fn an_owner_on_another_host_is_replaced_after_its_lease() {
    let sh = Shell::new();
    sh.server().stop_with(Signal::SIGKILL);
    move_owner_away(&sh, ".berth");
    sh.run("berth server start").exits(3).says("a server on login2").says("--take-over");
    sh.out("touch -d '2 minutes ago' .berth/owner.*");
    sh.server();
}

#[test]
fn a_server_that_is_taken_over_stops_writing() {
    let sh = Shell::new();
    let (old, _worker) = (sh.server(), sh.worker(&format!("{FOUR} --reconnect 20s")));
    sh.out(&format!("berth submit --shell '{GATE}; echo once'"));
    sh.await_count(1, "running", 1);
    sh.out("mkdir stale; cp .berth/access.json stale");
    let _new = sh.start("berth server start --take-over").ready();
    sh.run("berth submit --dir stale -- true").exits(3);
    old.finish().exits(3).says("taken over");
    assert_eq!(sh.out("touch go; berth job wait all && berth log 1"), "once\n");
    assert_eq!(column(&sh.json("berth job list --json"), "job"), json!([1]));
}

#[test]
fn salvage_names_lost_results_and_starts_nothing_that_may_have_been_held() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --wait --shell 'echo p=1 > $BERTH_RESULT'; berth submit --open --array 1 -- true");
    sh.await_count(2, "succeeded", 1);
    sh.out("berth submit --array 1-2 --cores 9 -- true; berth task cancel 3.1; berth server stop");
    server.finish().exits(0);
    let db = rusqlite::Connection::open(sh.path(".berth/berth.db")).unwrap();
    let pages = ["results", "standings"].map(|table| {
        db.query_row("SELECT rootpage FROM sqlite_schema WHERE name = ?", [table], |row| row.get::<_, u64>(0))
            .unwrap()
    });
    drop(db);
    pages.iter().for_each(|page| zero(&sh, ".berth/berth.db", (page - 1) * 4096, 4096));
    let salvaged = sh.json("berth server salvage --json");
    let named = ["results_lost", "cut_short", "held"].map(|field| salvaged[field].clone());
    assert_eq!(named, [json!([1]), json!([2]), json!([3])]);

    let _instance = (sh.server(), sh.worker("--topology core:9"));
    sh.run("berth job wait 2").exits(1);
    sh.out("berth submit --cores 9 --wait -- true");
    assert_eq!(sh.tasks(3, "state"), json!(["waiting", "waiting"]));
    sh.out("berth job release 3 && berth job wait 3");
}
