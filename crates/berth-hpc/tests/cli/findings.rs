//! What workers find out about real processes.
//!
//! Other tests load the same CPUs, so "someone else's load" may be found of any task that works.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{FOUR, GATE, Process, Shell, column, crate_file, has, until};

/// Keeps one core busy until the test creates the file `go`.
const SPIN: &str = "until [ -e go ]; do :; done";

/// One CPU of each of two cores.
fn two_cpus(sh: &Shell) -> Option<[u64; 2]> {
    let topo = sh.json("berth topo --json");
    let mut allowed = topo["cpus"].as_array().unwrap().iter().filter(|cpu| cpu["allowed"] == true);
    let first = allowed.next().unwrap();
    let second = allowed.find(|cpu| cpu["core"] != first["core"]);
    has("two cores", if second.is_some() { "true" } else { "false" })
        .then(|| [first, second.unwrap()].map(|cpu| cpu["id"].as_u64().unwrap()))
}

fn run(sh: &Shell, options: &str, script: &str) -> Process {
    sh.write("task", format!("echo >started\n{script}"));
    let run = sh.start(&format!("berth run --dir state {options} -- bash task"));
    sh.await_lines("started", 1);
    run
}

fn kinds(sh: &Shell) -> Vec<Value> {
    column(&sh.json("berth task info 1.1 --dir state --json")["findings"], "kind").as_array().unwrap().clone()
}

fn own_faults(sh: &Shell) -> Vec<Value> {
    kinds(sh).into_iter().filter(|kind| kind != "foreign_load").collect()
}

fn await_kind(sh: &Shell, kind: &str) {
    until(&format!("{kind} is found"), || kinds(sh).contains(&kind.into()));
}

/// Waits until the worker has watched for longer than any evidence must last.
fn await_judgement(sh: &Shell) -> Value {
    let start = Instant::now();
    until("the task has been watched for long enough", || start.elapsed() > Duration::from_secs(7));
    sh.json("berth worker info 1 --dir state --json")["use"].clone()
}

#[test]
fn a_child_that_widens_its_mask_is_outside() {
    let sh = Shell::new();
    let Some([own, other]) = two_cpus(&sh) else { return };
    let run = run(
        &sh,
        &format!("--use-cpus {own}"),
        &format!("(taskset -c {own},{other} sh -c '{GATE}' &); {GATE}"),
    );
    await_kind(&sh, "outside");
    let words = format!("runs outside its CPU {own}: its mask also has CPU {other}.");
    assert!(sh.out("berth task info 1.1 --dir state").contains(&words));
    sh.write("go", "");
    run.finish().exits(0).says(&format!("finding: Task 1.1 {words}")).says("$BERTH_CPUS");

    sh.out("berth server salvage --dir state");
    assert_eq!(kinds(&sh), ["outside"]);
    let server = sh.start("berth server start --dir state").ready();
    sh.out("berth job forget 1 --dir state && berth server stop --dir state");
    server.finish();
    let store = rusqlite::Connection::open(sh.path("state/berth.db")).unwrap();
    assert_eq!(store.query_row("SELECT count(*) FROM findings", (), |row| row.get(0)), Ok(0));
}

#[test]
fn a_task_that_holds_two_cores_and_uses_one_is_idle() {
    let sh = Shell::new();
    let Some([first, second]) = two_cpus(&sh) else { return };
    let run = run(&sh, &format!("--use-cpus {first},{second} --cores 2"), SPIN);
    await_kind(&sh, "idle_cores");
    assert_eq!(own_faults(&sh), ["idle_cores"]);
    sh.write("go", "");
    run.finish().exits(0).says("leaves cores idle: it holds 2").says("Ask for --cores 1,");
}

#[test]
fn a_well_behaved_task_gets_no_finding() {
    let sh = Shell::new();
    let Some([first, second]) = two_cpus(&sh) else { return };
    let options = format!("--use-cpus {first},{second} --cores 2 --mem 100M");
    let _run = run(&sh, &options, &format!("{SPIN} & {SPIN}"));
    let seen = await_judgement(&sh);
    assert_eq!(
        (&seen["tasks"][0]["threads"], &seen["assigned"]["cpus"]),
        (&json!(2), &json!([first, second]))
    );
    assert!(
        seen["tasks"][0]["cores_used"].as_f64() > Some(0.0) && seen["assigned"]["load"].as_f64() > Some(0.0)
    );
    assert_eq!(own_faults(&sh), [""; 0]);
}

#[test]
fn too_many_threads_too_much_memory_and_a_strangers_load_are_found() {
    let sh = Shell::new();
    let Some([own, _]) = two_cpus(&sh) else { return };
    let strangers = format!("taskset -c {own} bash -c '{SPIN} & {SPIN} & {SPIN}'");
    let _strangers = sh.start(&strangers);
    let hoard = format!("bash -c 'hoard=$(head -c 40M /dev/zero | tr \"\\0\" x); {SPIN}'");
    let run = run(&sh, &format!("--use-cpus {own} --mem 20M"), &format!("{hoard} & {SPIN} & {SPIN}"));
    until("all three are found", || kinds(&sh) == ["memory", "crowded", "foreign_load"]);
    sh.write("go", "");
    let ran = run.finish().exits(0).says("above its request of 20 MiB").says("busy threads on 1 core");
    ran.says(&format!("shares its CPU {own} with someone else's load"));
}

#[test]
fn an_idle_gpu_is_found_through_nvml() {
    let sh = Shell::new();
    sh.out(&format!("cc -shared -fPIC -o libnvidia-ml.so.1 {}", crate_file("tests/data/nvml.c").display()));
    let machine = "env LD_LIBRARY_PATH=$PWD CUDA_VISIBLE_DEVICES=0,GPU-bbbb";
    let run = sh.start(&format!("{machine} berth run --dir state --gpus 2 --shell 'echo >started; {GATE}'"));
    sh.await_lines("started", 1);
    await_kind(&sh, "idle_gpus");
    let gpus = &sh.json("berth worker info 1 --dir state --json")["use"]["gpus"];
    assert_eq!(
        (column(gpus, "load"), &gpus[0]["memory_used_bytes"]),
        (json!([0.93, 0.0]), &json!(20u64 << 30))
    );
    sh.write("go", "");
    run.finish().exits(0).says("leaves GPU GPU-bbbb idle").says("Ask for --gpus 1,");
}

#[test]
fn a_described_machine_shows_use_and_raises_no_finding() {
    let sh = Shell::new();
    let _run = run(&sh, &format!("{FOUR} --use-cpus 0-2 --cores 2"), SPIN);
    let seen = await_judgement(&sh);
    let classes =
        ["assigned", "free", "unmanaged"].map(|class| seen[class]["cpus"].as_array().unwrap().len());
    assert_eq!((classes, &seen["free"]["load"]), ([2, 1, 1], &Value::Null));
    assert!(seen["tasks"][0]["cores_used"].as_f64() > Some(0.0));
    assert_eq!(kinds(&sh), [""; 0]);
}
