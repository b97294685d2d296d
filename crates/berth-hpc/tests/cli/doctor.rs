//! `berth doctor`. `container.sh` runs it in a real Slurm job.

use crate::support::*;

#[test]
fn it_says_what_to_change_and_its_report_has_no_secret() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.write(".berth.toml", "env.TOKEN = 'hunter2'\n");
    // Without the machine's MPI, whose launchers listen on every address.
    let doctor = |variables: &str| {
        sh.run(&format!("PATH=$(dirname $(which berth)):$PWD/bin {variables} berth doctor --json"))
    };
    sh.out("mkdir bin; ln -s /bin/echo bin/");
    let read = |ran: Ran| serde_json::from_str::<serde_json::Value>(&ran.stdout).unwrap();
    let verdict = |all: &serde_json::Value, name: &str| {
        all["checks"].as_array().unwrap().iter().find(|check| check["check"] == name).unwrap().clone()
    };
    let well = read(doctor("BERTH_SECRET=hunter2").exits(0));
    assert_eq!(verdict(&well, "tasks")["fact"], "a task has run here");
    assert_eq!(verdict(&well, "server")["fact"], "it runs on this host");
    let (report, key) = (well["report"].as_str().unwrap(), sh.json("cat .berth/access.json")["key"].clone());
    assert!(report.contains("BERTH_SECRET") && report.contains("env.TOKEN"));
    assert!(
        ["hunter2", "/", key.as_str().unwrap()].iter().all(|secret| !report.contains(secret)),
        "{report}"
    );

    let ill = read(doctor("BERTH_SCRATCH_ROOT=/proc/x BERTH_DIR=/dev/shm/x/y").exits(3));
    assert_eq!(verdict(&ill, "scratch")["verdict"], "failed");
    assert!(verdict(&ill, "state folder")["advice"].as_str().unwrap().contains("is in memory"));
    assert_eq!(sh.out("ls -A | xargs"), ".berth .berth.toml bin\n");
}
