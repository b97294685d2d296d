//! The Snakemake profile and the commands that it names. Snakemake itself runs in
//! `python/tests/test_engines.py`.

use serde_json::json;

use crate::support::*;

fn write_job(sh: &Shell, properties: &str) {
    sh.write("job.sh", format!("#!/bin/sh\n# properties = {properties}\ntrue\n"));
}

#[test]
fn a_rule_s_resources_become_its_request() {
    let sh = Shell::new();
    let _server = sh.server();
    let request = |submit: &str| sh.out(&format!("berth job info $({submit}) | grep -E '^(request|time)'"));
    let pairs = [
        (r#""tmpdir": "<TBD>", "mem_mb": 0"#, ""),
        (r#""mem_mb": 2048, "mem_mib": 1954, "gpu": 2"#, "--mem 2G --gpus 2"),
        (r#""nvidia_gpu": "1", "runtime": 90"#, "--gpus 1 --time-request 90m --time-limit 90m"),
        (
            r#""runtime": 5, "berth_extra": "--time-limit 1h --place numa""#,
            "--time-request 5m --time-limit 1h --place numa",
        ),
    ];
    for (resources, options) in pairs {
        write_job(
            &sh,
            &format!(r#"{{"rule": "r", "params": [NaN], "threads": 3, "resources": {{{resources}}}}}"#),
        );
        let expected = request(&format!("berth submit --cores 3 {options} job.sh"));
        assert_eq!(request("berth snakemake submit job.sh"), expected, "{resources}");
    }
}

#[test]
fn what_is_wrong_with_a_rule_is_named() {
    let sh = Shell::new();
    let _server = sh.server();
    let refusals = [
        (r#"{"gpu": "a100"}"#, "rule r: the resource `gpu` must be a number"),
        (r#"{"berth_extra": "--nonsense"}"#, "rule r: unexpected argument '--nonsense'"),
        ("[", "cannot use job.sh"),
    ];
    for (resources, words) in refusals {
        write_job(&sh, &format!(r#"{{"rule": "r", "threads": 1, "resources": {resources}}}"#));
        sh.refuses("berth snakemake submit job.sh", words);
    }
    assert_eq!(sh.json("berth job list --json"), json!([]));
    assert_eq!(sh.out("berth snakemake status 1"), "failed\n");
}

#[test]
fn a_failure_says_how_the_job_ended_and_where_its_output_is() {
    let sh = Shell::new();
    let _processes = (sh.server(), sh.worker(FOUR));
    sh.run("berth submit --wait --name r --time-limit 10ms -- sleep 100").exits(1);
    let status = sh.run("BERTH_DIR=other berth snakemake status 1 --dir .berth").exits(0);
    assert_eq!(status.says("job 1 (r) ").says("10ms; see `berth log 1 --stderr --dir ").stdout, "failed\n");
}

#[test]
fn a_profile_that_was_edited_is_kept() {
    let sh = Shell::new();
    let config = ".config/snakemake/berth/config.yaml";
    sh.out(&format!("berth setup snakemake && berth setup snakemake && echo 'retries: 2' >> {config}"));
    sh.refuses("berth setup snakemake", "use --force");
    assert_eq!(sh.lines(config).last().unwrap(), "retries: 2");
    sh.out("berth setup snakemake --force");
    assert_ne!(sh.lines(config).last().unwrap(), "retries: 2");
    sh.refuses("berth setup snakemake --dir '{rule}' other", "cannot name the path");
}
