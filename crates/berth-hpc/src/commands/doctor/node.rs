//! What this node has: a batch system, GPUs, a cgroup and a container program.

use std::path::Path;
use std::time::Duration;

use berth_spec::defaults::Defaults;
use berth_topo::{Size, discover};
use berth_worker::surroundings::Surroundings;

use super::Check;
use crate::show;

const ANSWER_TIME: Duration = Duration::from_secs(45);
const SUBMITTERS: [(&str, &str); 5] = [
    ("sbatch", "Slurm"),
    ("qsub", "PBS or Grid Engine"),
    ("bsub", "LSF"),
    ("flux", "Flux"),
    ("condor_submit", "HTCondor"),
];

pub(super) fn has(program: &str) -> bool {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    berth_host::find_program(program.as_bytes(), Some(search_path.as_encoded_bytes()), b"/").is_ok()
}

/// All that it prints, or else why it gives no answer.
pub(super) fn words_of(command: &[&str]) -> String {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    berth_batch::words_of(command, variables.collect(), ANSWER_TIME).unwrap_or_else(|why| why)
}

pub(super) fn is_on_a_cluster() -> bool {
    SUBMITTERS.iter().any(|(program, _)| has(program))
}

pub(super) fn batch_system(_: &Path) -> Check {
    let surroundings = Surroundings::detect();
    let answers = surroundings.ask();
    let Some(answer) = answers.first() else {
        return match SUBMITTERS.iter().find(|(program, _)| has(program)) {
            Some((_, name)) => Check::advise(
                format!("{name} is installed, and this is in none of its jobs"),
                "Compute nodes differ from this one. Run `berth doctor` in a job of two nodes too.",
            ),
            None => Check::ok("none, so Berth uses this machine, or those of --hosts"),
        };
    };
    let (system, has_end) = (
        answer.allocation.system.name(),
        surroundings.allowance().is_some_and(|time| time.end_ms.is_some() || time.is_unlimited),
    );
    match (answer.allocation.nodes(), &answer.reading) {
        (Err(why), _) => Check::fail(
            format!("{system} does not tell the job's nodes"),
            format!("{why}. Name them with --hosts."),
        ),
        (_, Err(why)) => Check::fail(
            format!("{system} does not tell the time left"),
            format!("{why}. Give it with --lifetime."),
        ),
        (Ok(_), _) if !has_end => {
            Check::advise(format!("{system} tells no time limit"), "Give it with --lifetime.")
        }
        (Ok(nodes), _) => Check::ok(format!(
            "in a job of {system} with {}, whose time limit is known",
            show::count(nodes.len() as u64, "node")
        )),
    }
}

pub(super) fn hardware(_: &Path) -> Check {
    berth_worker::wake_nvidia_driver();
    let machine = match discover::this_machine(&|name| std::env::var(name).ok()) {
        Ok(topology) => berth_topo::Machine::new(topology),
        Err(error) => {
            return Check::fail("it cannot be read", format!("{error}. Describe it with --topology."));
        }
    };
    let capacity = machine.capacity();
    let gpus = match (machine.topology.gpus.vendor, capacity.gpus.whole()) {
        (Some(vendor), count @ 1..) => format!("{} of {}", show::count(count, "GPU"), vendor.name()),
        _ => "no GPU".into(),
    };
    let fact = format!(
        "{}, {} and {gpus} may be used",
        show::count(capacity.cores.whole(), "core"),
        Size(capacity.memory_bytes)
    );
    match capacity.gpus.whole() == 0 && has("nvidia-smi") && words_of(&["nvidia-smi", "-L"]).contains("GPU 0")
    {
        true => Check::advise(
            fact,
            "nvidia-smi sees a GPU. Ask the batch system for it, and check CUDA_VISIBLE_DEVICES.",
        ),
        false => Check::ok(fact),
    }
}

pub(super) fn cgroups(_: &Path) -> Check {
    match berth_worker::delegated_cgroup() {
        Ok(_) => Check::ok("one is delegated, so the kernel keeps tasks to --mem-limit"),
        Err(why) => Check::ok(format!("{why}, so --mem-limit is kept by polling")),
    }
}

pub(super) fn containers(_: &Path) -> Check {
    let Some(program) = ["apptainer", "singularity"].into_iter().find(|name| has(name)) else {
        return Check::ok("neither apptainer nor singularity is in PATH, so --container needs a module");
    };
    let answer = words_of(&[program, "--version"]);
    let version = answer
        .split_whitespace()
        .find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
        .unwrap_or("of no known version");
    match words_of(&[program, "exec", "--help"]).contains("--no-eval") {
        true => Check::ok(format!("{program} {version}")),
        false => Check::advise(
            format!("{program} {version} is too old"),
            "--container needs Apptainer 1.1 or SingularityCE 3.10.",
        ),
    }
}

pub(super) fn defaults(_: &Path) -> Check {
    match Defaults::read(None, &show::submitter()) {
        Ok(Defaults { settings, .. }) if settings.is_empty() => Check::ok("none are set"),
        Ok(Defaults { settings, .. }) => {
            Check::ok(Vec::from_iter(settings.iter().map(|setting| &setting.key[..])).join(" "))
        }
        Err(error) => Check::fail("a file cannot be used", format!("{error}.")),
    }
}
