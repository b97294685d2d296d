//! Findings in plain words: what was seen, and what to change.

use berth_core::watch::{Absence, Fault, Finding, Kind, Misstep, Refusal};
use berth_topo::{CpuSet, GpuToken, Size};
use berth_wire::api::{Found, Tally, TaskDetails};
use serde_json::{Value, json};

use super::{count, number, safe};

/// Room to grow, in a request that is suggested from what one task was seen to use.
const MEMORY_HEADROOM: f64 = 1.2;
/// So much of a core may be noise in a measurement.
const NOISE_CORES: f32 = 0.1;

/// For a table's cell.
pub fn label(kind: Kind) -> &'static str {
    match kind {
        Kind::Outside => "outside",
        Kind::Memory => "memory",
        Kind::Crowded => "crowded",
        Kind::IdleGpus => "idle GPU",
        Kind::IdleCores => "idle",
        Kind::ForeignLoad => "disturbed",
        Kind::Leftovers => "leftovers",
        Kind::ScriptChanged => "new script",
        Kind::LimitLowered => "ulimit",
        Kind::OutputLost => "output lost",
        Kind::NotLaunched => "no step",
        Kind::BadResult => "bad result",
        Kind::FailedStage => "before/then",
        Kind::FailedRank => "failed rank",
        Kind::LoneRanks => "lone ranks",
        Kind::NotStagedOut => "stage-out",
        Kind::ScratchFull => "scratch full",
    }
}

fn cpus(cpus: &CpuSet) -> String {
    format!("CPU{} {cpus}", if cpus.len() == 1 { "" } else { "s" })
}

/// Completes "The task …".
pub fn seen(finding: &Finding) -> String {
    let cores = |cores: &u32| count((*cores).into(), "core");
    match &finding.fault {
        Fault::Outside { given, strays } => {
            format!("runs outside its {}: its mask also has {}", cpus(given), cpus(strays))
        }
        Fault::Crowded { threads, room, cores: held } if room < held => {
            format!("has {threads} busy threads pinned to {room} of its {}", cores(held))
        }
        Fault::Crowded { threads, cores: held, .. } => {
            format!("has {threads} busy threads on {}", cores(held))
        }
        Fault::IdleCores { held, busy } => {
            format!("leaves cores idle: it holds {} and keeps {busy:.1} busy", super::amount(*held))
        }
        Fault::IdleGpus { idle, .. } => {
            format!(
                "leaves GPU{} {} idle",
                if idle.len() == 1 { "" } else { "s" },
                safe(GpuToken::comma_list(idle))
            )
        }
        Fault::ForeignLoad { cpus: own, cores } => {
            format!("shares its {} with someone else's load of {cores:.1} cores", cpus(own))
        }
        Fault::Memory { asked_bytes, used_bytes } => {
            format!("uses {} of memory, above its request of {}", Size(*used_bytes), Size(*asked_bytes))
        }
        Fault::Leftovers { names, count, were_working } => format!(
            "leaves {} behind ({}), which Berth has ended{}",
            if *count == 1 { "a process".into() } else { format!("{count} processes") },
            safe(names.join(", ")),
            if *were_working { " in the middle of work" } else { "" }
        ),
        Fault::NotStagedOut(cause) => format!("fails after its command has succeeded: {}", safe(cause)),
        Fault::ScratchFull(folder) => {
            format!("ends with no room left in {}, where its scratch folder is", safe(folder))
        }
        Fault::ScriptChanged => "runs a script that has changed since the job was submitted".into(),
        Fault::LimitLowered { kind, wanted, given } => {
            format!(
                "has `ulimit {}` in place of your `ulimit {}`",
                kind.as_option(*given),
                kind.as_option(*wanted)
            )
        }
        Fault::OutputLost => "lacks some of its output, for which the state folder had no room".into(),
        Fault::BadResult(flaw) => format!("has a result that cannot be used: {}", safe(flaw)),
        Fault::FailedStage { is_before: true } => "fails in --before, so its command does not run".into(),
        Fault::FailedStage { is_before: false } => "fails in --then, after its command has succeeded".into(),
        Fault::FailedRank(rank, misstep) => format!("fails because rank {rank} {}", done_by_rank(misstep)),
        Fault::LoneRanks => {
            "has ranks with an MPI library that have not joined, so each may have run alone as rank 0 of 1"
                .into()
        }
        Fault::NotLaunched(Refusal::StepLimit) => {
            "gets no step from Slurm, since the allocation has used all that the site allows".into()
        }
        Fault::NotLaunched(Refusal::Interconnect) => {
            "gets no step from Slurm, since the node's network has no room for another".into()
        }
    }
}

/// Completes "Rank 3 …".
fn done_by_rank(misstep: &Misstep) -> String {
    match misstep {
        Misstep::Exited(code) => format!("has exited with code {code}"),
        Misstep::Signalled(signal) => format!("was killed by {}", super::signal_name(*signal)),
        Misstep::Aborted(code) => format!("has called MPI_Abort with code {code}"),
        Misstep::Left(Absence::BeforeInit) => "has ended without calling MPI_Init, with code 0".into(),
        Misstep::Left(Absence::BeforeFinalize) => {
            "has ended without calling MPI_Finalize, with code 0".into()
        }
        Misstep::Left(Absence::AfterFinalize) => "has ended with code 0, while others start MPI again".into(),
        Misstep::Unserved(what) => {
            format!("has asked for {}, which --launcher builtin does not serve", safe(what))
        }
        Misstep::Rubbish(text) => format!("has sent `{}` on PMI_FD, which is no request", safe(text)),
        Misstep::Unreachable(cause) => format!("is on a node that cannot be reached: {}", safe(cause)),
    }
}

/// The options that it names are for each rank, as users give them.
pub fn advice(Finding { fault, ranks }: &Finding) -> String {
    let ranks = ranks.unwrap_or(1).max(1);
    match fault {
        Fault::Outside { .. } => {
            "Turn off the program's own pinning, or have it use the CPUs in $BERTH_CPUS.".into()
        }
        Fault::Crowded { room, cores, .. } if room < cores => {
            "Turn off the program's own pinning, or try --bind threads.".into()
        }
        Fault::Crowded { threads, .. } => {
            format!(
                "Ask for --cores {}, or have it start only $OMP_NUM_THREADS threads.",
                threads.div_ceil(ranks)
            )
        }
        Fault::IdleCores { held, .. } if *held < 2.0 * ranks as f32 => {
            "It mostly waits; with --cores 0.25, four would share a core.".into()
        }
        Fault::IdleCores { busy, .. } => {
            let enough = (busy / ranks as f32 - NOISE_CORES).ceil().max(1.0);
            format!("Ask for --cores {enough}, or have it start $OMP_NUM_THREADS threads.")
        }
        Fault::IdleGpus { idle, held } => match held.saturating_sub(idle.len() as u32) {
            0 => "Check that the program was built for GPUs and finds one, or drop --gpus.".into(),
            used if used < ranks => "Check that each rank uses the GPU in its own mask.".into(),
            used => format!("Ask for --gpus {}, or have the program use them all.", used.div_ceil(ranks)),
        },
        Fault::ForeignLoad { .. } => {
            "Look for unbound tasks and other users there, or avoid them with --use-cpus.".into()
        }
        Fault::Memory { used_bytes, .. } => {
            let mib =
                (*used_bytes as f64 * MEMORY_HEADROOM / f64::from(ranks) / f64::from(1 << 20)).ceil() as u64;
            let size = if mib > 4096 { format!("{}G", mib.div_ceil(1024)) } else { format!("{mib}M") };
            format!("Ask for --mem {size}, or too many such tasks may share a node.")
        }
        Fault::Leftovers { .. } => {
            "If that work should finish, end the script with `wait`, or give --leftovers wait.".into()
        }
        Fault::NotStagedOut(_) => "A task has succeeded only when its outputs are back.".into(),
        Fault::ScratchFull(_) => {
            "Run fewer tasks at once, or start the worker with BERTH_SCRATCH_ROOT on a larger disk.".into()
        }
        Fault::ScriptChanged => "With --snapshot, tasks run a script as it was at submission.".into(),
        Fault::LimitLowered { .. } => {
            "That is the worker's hard limit; start the worker where it is higher.".into()
        }
        Fault::OutputLost => "Make room there, or send output elsewhere with --stdout and --stderr.".into(),
        Fault::BadResult(_) => {
            "Write lines of NAME=VALUE, or one JSON object, to $BERTH_RESULT, on the task's first node."
                .into()
        }
        Fault::FailedStage { .. } => "The task's exit code and last lines are those of that command.".into(),
        Fault::FailedRank(_, Misstep::Unserved(_) | Misstep::Rubbish(_)) | Fault::LoneRanks => {
            "If it is an MPI program, give --launcher openmpi, hydra or srun, whichever belongs to its library.".into()
        }
        Fault::FailedRank(_, Misstep::Unreachable(_)) => {
            "Nodes must reach each other over TCP. Where they cannot, give --launcher srun.".into()
        }
        Fault::FailedRank(_, Misstep::Left(_)) => "Every rank has to go through both MPI_Init and MPI_Finalize.".into(),
        Fault::FailedRank(..) => "Berth has ended the other ranks. With --label, each line of output names its rank.".into(),
        Fault::NotLaunched(Refusal::StepLimit) => {
            "Go on in a new allocation. With --launcher builtin, tasks need no step."
                .into()
        }
        Fault::NotLaunched(Refusal::Interconnect) => {
            "Have at most three such tasks share a node, with --max-running or larger tasks.".into()
        }
    }
}

pub fn of_task(task: &TaskDetails, found: &Found) -> String {
    match task.summary.last.as_ref().filter(|last| last.nodes > 1) {
        Some(_) => format!("On {}, it {}.", safe(&found.host), seen(&found.finding)),
        None => format!("It {}.", seen(&found.finding)),
    }
}

pub fn of_tally(Tally { job, tasks, number: task, example }: &Tally) -> String {
    let others = match tasks.saturating_sub(1) {
        0 => String::new(),
        1 => " So does 1 more task.".into(),
        more if *tasks >= Tally::MOST_COUNTED => format!(" So do at least {} more.", number(more)),
        more => format!(" So do {} more.", number(more)),
    };
    format!("Task {job}.{task} {}.{others}", seen(&example.finding))
}

pub fn say(tally: &Tally) {
    let label = console::style("finding:").for_stderr().yellow().bold();
    super::say(&format!("{label} {}\n         {}", of_tally(tally), advice(&tally.example.finding)));
}

pub fn object(Found { worker, host, finding, .. }: &Found) -> Value {
    json!({
        "kind": finding.kind().name(),
        "worker": worker.0,
        "host": host,
        "text": format!("It {}.", seen(finding)),
        "advice": advice(finding),
    })
}
