//! Reading a sweep: its table of results, and its failures by cause.

use serde_json::json;

use crate::support::*;

/// A run in the folder `s`, in which each task gives one of these texts as its result.
fn having_written(texts: &[&[u8]]) -> Shell {
    let sh = Shell::new();
    texts.iter().zip(1..).for_each(|(text, number)| _ = sh.write(&format!("{number}.txt"), text));
    sh.out(&format!("berth run --dir s --sweep n=1-{} --shell 'cp {{n}}.txt $BERTH_RESULT'", texts.len()));
    sh
}

#[test]
fn lines_and_objects_are_joined_with_parameters() {
    let sh = having_written(&[
        b"\xef\xbb\xbfe = -1.5\r\nid=007\r\n",
        b"{\"e\": NaN,\n \"list\": [1, 2], \"n\": 5, \"state\": \"solid\"}",
        b"",
    ]);
    let rows = sh.json("berth results --dir s --json");
    assert_eq!(column(&rows, "params"), json!([{"n": "1"}, {"n": "2"}, {"n": "3"}]));
    assert_eq!(
        column(&rows, "result"),
        json!([{"e": -1.5, "id": "007"}, {"e": "NaN", "list": [1, 2], "n": 5, "state": "solid"}, {}])
    );
    assert!(rows[0]["wall_s"].as_f64().unwrap() > 0.0);
    assert_eq!(
        sh.out("berth results --dir s --csv | sed -E 's/(,[^,]*){2}$//'"),
        "task,n,e,id,list,result.n,result.state,state\n1,1,-1.5,007,,,,succeeded\n\
         2,2,NaN,,\"[1, 2]\",5,solid,succeeded\n3,3,,,,,,succeeded\n"
    );
}

#[test]
fn in_csv_formulas_stay_text_and_negative_numbers_stay_numbers() {
    let sh = having_written(&[b"a==1+1\nb=-2e-3\nc=-2+3\nd=say \"x\", y\n@e=@SUM(A1)"]);
    assert_eq!(
        sh.out("berth results --dir s --csv | sed -E 's/(,[^,]*){3}$//'"),
        "task,n,a,b,c,d,'@e\n1,1,'=1+1,-2e-3,'-2+3,\"say \"\"x\"\", y\",'@SUM(A1)\n"
    );
}

#[test]
fn a_bad_result_is_told_on_its_task_and_loses_no_other() {
    let largest = format!("a={}", "x".repeat((64 << 10) - 2));
    let sh = having_written(&[
        b"a=1\noops",
        format!("{largest}x").as_bytes(),
        b"a=\xff",
        b"{\"a\": 1",
        largest.as_bytes(),
    ]);
    sh.run("berth results --dir s")
        .exits(0)
        .says("task 1.1 is left out: line 2 is not of the form name=value");
    let rows = sh.json("berth results --dir s --json");
    for (position, words) in ["name=value", "64 KiB", "UTF-8", "JSON"].into_iter().enumerate() {
        assert!(rows[position]["result_error"].as_str().unwrap().contains(words), "{}", rows[position]);
        assert_eq!(rows[position]["result"], json!({}));
    }
    assert_eq!(rows[4]["result"]["a"], largest[2..]);
}

#[test]
fn no_result_outlives_its_attempt() {
    let sh = Shell::new();
    let results = || column(&sh.json("berth results --dir s --json"), "result");
    sh.write(
        "flow.toml",
        "[[task]]\nname = 'a'\nretries = 1\n\
         shell = '[ ! -e bad ] && echo try{attempt}=1 >>$BERTH_RESULT && [ {attempt} = 2 ]'\n\
         [[task]]\nname = 'b'\nneeds = 'a'\nshell = 'echo e=1 >$BERTH_RESULT'\n",
    );
    sh.out("berth run --dir s --workflow flow.toml");
    assert_eq!(results(), json!([{"try2": 1}, {"e": 1}]));
    sh.write("bad", "").run("berth run --dir s --rerun a").exits(1);
    assert_eq!(results(), json!([{}, {}]));
}

#[test]
fn parameters_select_tasks_and_tag_their_output() {
    let sh = Shell::new();
    sh.out("berth run --dir s --sweep t=0.8,1.0 --sweep 'n=a=b,c d' -- echo {task}");
    let selected =
        |options: &str| column(&sh.json(&format!("berth results --dir s --json {options}")), "task");
    assert_eq!(selected("--where t=1.0"), json!([3, 4]));
    assert_eq!(selected("--where t=1.0 --where n=a=b"), json!([3]));
    sh.refuses("berth results --dir s --where temp=1.0", "these tasks have only t, n");
    let listed = sh.out("berth task list 1 --dir s --where 'n=c d' --where t=0.8");
    assert!(listed.lines().count() == 2 && listed.contains("t=0.8"), "{listed}");
    assert_eq!(sh.out("berth log 1.4 --dir s --tag"), "1.0,c d\t4\n");
}

#[test]
fn failures_are_grouped_by_cause_each_with_a_command_that_reruns_it() {
    let sh = Shell::new();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.write(
        "sim",
        "[ -e mended ] || case $1$2 in 2?) echo lost $2 atoms >&2; exit 1;; 3[12]) echo no input >&2; exit 1;; esac",
    );
    sh.run("berth submit --wait --sweep t=1-3 --sweep seed=1-3 -- sh sim {t} {seed}")
        .exits(1)
        .says("3 tasks exited with code 1, all with t=2");
    let causes = &sh.json("berth why 1 --json")["causes"];
    assert_eq!(column(causes, "tasks"), json!(["4-6", "7-8"]));
    assert_eq!(column(causes, "params"), json!([{"t": "2"}, {"t": "3"}]));
    assert_eq!(column(causes, "last_lines"), json!([["lost 1 atoms"], ["no input"]]));
    sh.write("mended", "").out(causes[0]["command"].as_str().unwrap());
    sh.await_count(1, "succeeded", 7);
    assert_eq!(column(&sh.json("berth why 1 --json")["causes"], "tasks"), json!(["7-8"]));
}

#[test]
fn a_cause_has_the_programs_own_error_and_not_the_launchers() {
    let sh = Shell::new();
    let code =
        r#"echo "ERROR: lost {what}" | tr a-z A-Z; echo bye; echo "srun: error: n1: task 0" >&2; exit 1"#;
    sh.run(&format!("berth run --dir d --sweep what=atoms,bonds --sweep seed=1-2 --shell '{code}'")).exits(1);
    let said = sh.out("berth why --dir d");
    assert!(
        said.contains("all with what=atoms: 1-2")
            && said.contains("    ERROR: LOST BONDS")
            && !said.contains("srun"),
        "{said}"
    );
    assert_eq!(sh.out("berth log --dir d --where what=bonds --where seed=2"), "ERROR: LOST BONDS\nbye\n");
    assert_eq!(sh.out("berth results --dir d --state succeeded --csv"), "task,state,wall_s,cpu_s\n");
}

#[test]
fn the_stage_that_has_failed_is_named() {
    let sh = Shell::new();
    sh.run("berth run --before 'exit 4' --then false -- true").exits(1).says("fails in --before");
    sh.run("berth run --before true --then false -- true").exits(1).says("fails in --then");
}

#[test]
fn a_result_on_another_node_than_the_first_is_told() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    sh.run("berth submit --wait --nodes 2 --launcher none --shell 'echo r$BERTH_RANK=1 >>$BERTH_RESULT'")
        .says("written on another node than the first");
    assert_eq!(sh.json("berth results --json")[0]["result"], json!({"r0": 1}));
}
