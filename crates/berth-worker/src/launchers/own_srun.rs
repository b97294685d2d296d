//! Berth under the names `srun` and `sbatch`, as a task in a Slurm job finds them.
//!
//! Slurm picks a step's node, CPUs and GPUs by itself. So this runs the real `srun` for the whole of
//! the task's node, and starts the program through [`enter`], which narrows that to the task's place.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use berth_core::job::{Environment, leave_confinement};
use berth_host::find_program;
use berth_host::tag::Tag;
use berth_topo::{CpuSet, GPU_MASK_VARIABLES};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;

use super::slurm;
use crate::process::sys;

/// `sbatch` would carry the task's confinement into the new job.
pub const NAMES: [&str; 2] = ["srun", "sbatch"];
/// `__enter TAG CPUS GPUS_PER_TASK [NAME=VALUE…] -- CMD…`
pub const ENTER_COMMAND: &str = "__enter";

/// The options that take no further word. Of the short ones, the first three may have a value joined on.
const SHORT_FLAGS: &str = "IKkEHlOQsuvXZVh";
const LONG_FLAGS: &str = "bcast compress contiguous disable-status exact exclusive external-launcher help hold \
    immediate kill-on-bad-exit label multi-prog nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe \
    preserve-env propagate pty quiet quit-on-interrupt reboot resv-ports send-libs spread-job stepmgr test-only \
    unbuffered usage use-min-nodes verbose version whole x11";
/// They choose among CPUs and GPUs, which Berth has done.
const DROPPED: &str = "c cpus-per-task cpu-bind cpu_bind hint threads-per-core mem-bind m distribution exact exclusive overlap whole \
    N nodes gres gres-flags G gpus gpus-per-node gpus-per-socket gpus-per-task gpu-bind cpus-per-gpu mem-per-gpu \
    tres-bind tres-per-task ntasks-per-core ntasks-per-socket ntasks-per-gpu";
/// With these, the script has said where its step goes.
const ELSEWHERE: &str = "w nodelist F nodefile r relative x exclude jobid het-group multi-prog";

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

/// One option, as it was written.
struct Given<'a> {
    name: String,
    value: String,
    words: &'a [OsString],
}

/// Gives the options, and the command.
fn split(mut words: &[OsString]) -> (Vec<Given<'_>>, &[OsString]) {
    let mut options = Vec::new();
    while let Some(word) = words
        .first()
        .map(|word| word.to_string_lossy())
        .filter(|word| word.len() > 1 && word.starts_with('-'))
    {
        let (name, joined) = match word.strip_prefix("--") {
            Some("") => return (options, &words[1..]),
            Some(long) => long
                .split_once('=')
                .map_or((long, is_among(LONG_FLAGS, long).then_some("")), |(name, value)| {
                    (name, Some(value))
                }),
            None => match word[1..]
                .trim_start_matches(|letter| SHORT_FLAGS[3..].contains(letter))
                .split_at_checked(1)
            {
                Some((name, value)) => {
                    (name, Some(value).filter(|value| !value.is_empty() || SHORT_FLAGS.contains(name)))
                }
                None => ("", Some("")),
            },
        };
        let own;
        (own, words) = words.split_at(words.len().min(if joined.is_some() { 1 } else { 2 }));
        let value = joined.map_or_else(
            || own.get(1).map(|value| value.to_string_lossy().into()).unwrap_or_default(),
            String::from,
        );
        options.push(Given { name: name.into(), value, words: own });
    }
    (options, words)
}

/// `warn` hears what the script's user should know.
pub fn run(name: &str, arguments: &[OsString], warn: impl Fn(&str)) -> io::Result<Infallible> {
    let confined: Environment =
        std::env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
    let mut free = confined.clone();
    leave_confinement(&mut free);
    // A script that has dropped our variables may still have us in its `PATH`, and more than once.
    let (us, search_path) = (std::env::current_exe()?, free.get(&b"PATH"[..]).cloned().unwrap_or_default());
    let mut found = search_path
        .split(|byte| *byte == b':')
        .filter_map(|folder| find_program(name.as_bytes(), Some(folder), b".").ok());
    let real =
        found.find(|file| file.canonicalize().is_ok_and(|file| file != us)).ok_or(io::ErrorKind::NotFound)?;

    let inside = (name == "srun").then(|| within_place(arguments, &confined, &us, warn)).flatten();
    let variables = if inside.is_some() {
        confined.into_iter().filter(|(name, _)| !berth_batch::describes_slurm_tasks(name)).collect()
    } else {
        free
    };
    let variables =
        variables.into_iter().map(|(name, value)| (OsString::from_vec(name), OsString::from_vec(value)));
    Err(Command::new(real).args(inside.as_deref().unwrap_or(arguments)).env_clear().envs(variables).exec())
}

/// The arguments for the real `srun`, unless it is to be left alone.
fn within_place(
    arguments: &[OsString],
    variables: &Environment,
    berth: &std::path::Path,
    warn: impl Fn(&str),
) -> Option<Vec<OsString>> {
    let variable = |name: &str| std::env::var(name).ok();
    let (tag, cpus, node) = (Tag::of(Pid::this())?, variable("BERTH_CPUS")?, variable("SLURMD_NODENAME")?);
    let (options, command) = split(arguments);
    let value = |names: &str| {
        options.iter().rfind(|option| is_among(names, &option.name)).map(|option| &option.value)
    };
    let is_wide = value("N nodes").is_some_and(|nodes| nodes.split('-').next() != Some("1"));
    if command.is_empty() {
        return None;
    } else if is_wide || value(ELSEWHERE).is_some_and(|place| *place != node) || command.contains(&":".into())
    {
        warn(
            "this srun says where it runs, so it is not kept to the task's cores and GPUs; give Berth --ranks and only the program",
        );
        return None;
    }
    let mut words: Vec<OsString> =
        ["--overlap", "--whole", "--overcommit", "--cpu-bind=none", "--nodes=1"].map(OsString::from).into();
    words.extend(
        [format!("--nodelist={node}")]
            .into_iter()
            .chain(slurm::step_options(variables, &[]))
            .map(OsString::from),
    );
    if value("n ntasks ntasks-per-node").is_none() {
        // The job's count is for the whole allocation.
        let cores = variable("OMPI_MCA_orte_set_default_slots").and_then(|cores| cores.parse::<u32>().ok());
        let tasks = variable("SLURM_NTASKS").and_then(|tasks| tasks.parse().ok()).min(cores);
        words.push(format!("--ntasks={}", tasks.unwrap_or(1)).into());
    }
    words.extend(
        options
            .iter()
            .filter(|option| !is_among(DROPPED, &option.name))
            .flat_map(|option| option.words)
            .cloned(),
    );
    let gpus_each = value("gpus-per-task").and_then(|count| count.rsplit(':').next()).unwrap_or("0");
    words.extend([
        berth.into(),
        ENTER_COMMAND.into(),
        tag.0.to_string().into(),
        cpus.into(),
        gpus_each.into(),
    ]);
    let masks = GPU_MASK_VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", variable(name)?)));
    words.extend(
        masks
            .chain(value("c cpus-per-task").map(|count| format!("SLURM_CPUS_PER_TASK={count}")))
            .map(OsString::from),
    );
    Some([&words[..], &["--".into()], command].concat())
}

/// In a step's task: takes the place of the Berth task that has started the step, and becomes the program.
pub fn enter(arguments: &[OsString]) -> io::Result<Infallible> {
    let misused = || io::Error::other("this command is for Berth's own use");
    let (own, command) =
        arguments.split_at(arguments.iter().position(|word| word == "--").ok_or_else(misused)?);
    let own: Vec<&str> = own.iter().filter_map(|word| word.to_str()).collect();
    let ([tag, cpus, gpus_each, assignments @ ..], [_, program, rest @ ..]) = (&own[..], command) else {
        return Err(misused());
    };
    Tag(tag.parse().map_err(|_| misused())?).set();
    sys::set_affinity(&cpus.parse::<CpuSet>().map_err(|_| misused())?)?;
    SigSet::empty().thread_set_mask()?;
    let mut command = Command::new(program);
    GPU_MASK_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    let local: usize = std::env::var("SLURM_LOCALID").ok().and_then(|id| id.parse().ok()).unwrap_or(0);
    for (name, value) in assignments.iter().filter_map(|pair| pair.split_once('=')) {
        let each = gpus_each.parse().ok().filter(|each| *each > 0 && GPU_MASK_VARIABLES.contains(&name));
        let tokens: Vec<&str> = value.split(',').collect();
        let share = each.and_then(|each| tokens.chunks(each).cycle().nth(local)).unwrap_or(&tokens);
        command.env(name, share.join(","));
    }
    let error = command.args(rest).exec();
    Err(io::Error::new(
        error.kind(),
        format!("cannot run `{}`: {error}", OsStr::from_bytes(program.as_bytes()).display()),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_found_behind_any_options() {
        let options = [
            "-n 2",
            "-n2",
            "--ntasks=2",
            "--ntasks 2",
            "-l",
            "-lun 2",
            "-K1",
            "-K",
            "--exclusive",
            "--exclusive=user",
            "--mpi pmix",
            "-o -x",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let chosen: Vec<&str> =
                (0..random.usize(0..5)).map(|_| random.choice(options).unwrap()).collect();
            let line = format!("{} {} ./app -n 9", chosen.join(" "), random.choice(["", "--"]).unwrap());
            let words: Vec<OsString> = line.split_whitespace().map(OsString::from).collect();
            let (given, command) = split(&words);
            assert_eq!(
                (given.len(), command.join(OsStr::new(" "))),
                (chosen.len(), "./app -n 9".into()),
                "{line}"
            );
            assert!(
                given.iter().all(|option| !is_among("n ntasks", &option.name) || option.value == "2"),
                "{line}"
            );
        }
    }
}
