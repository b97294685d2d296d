//! The job script. Users' text goes into it only in quotes, and below the directives.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::alloc::{Submission, System};

use super::{Files, pbs, slurm};

/// How often a job that starts while its server is away looks for it.
const SERVER_RETRY_S: u64 = 2;

pub(super) fn write(submission: &Submission, program: &Path, state_folder: &Path) -> Result<Vec<u8>, String> {
    let (spec, script) = (&submission.spec, &submission.spec.script);
    let (prefix, directives) = match spec.system {
        System::Slurm => ("#SBATCH", slurm::directives(submission)),
        System::Pbs => ("#PBS", pbs::directives(submission)),
    };
    let mut text = b"#!/bin/bash\n".to_vec();
    directives.iter().for_each(|directive| text.extend(format!("{prefix} {directive}\n").bytes()));
    text.extend(b"\n# The batch system's TERM is for the workers; this shell waits for them.\ntrap : TERM\n");
    let mut line = |before: &str, words: &[&[u8]], after: &str| {
        let quoted = shlex::bytes::try_join(words.iter().copied()).map_err(|error| error.to_string())?;
        text.extend([before.as_bytes(), &quoted, after.as_bytes(), b"\n"].concat());
        Ok::<(), String>(())
    };

    // PBS would hand over the output only when the job has ended.
    if spec.system == System::Pbs {
        line("exec >>", &[Files::of(state_folder).log(submission.id).as_os_str().as_bytes()], " 2>&1")?;
    }
    if let Some(folder) =
        script.folder.as_ref().filter(|_| script.setup.is_some() || script.teardown.is_some())
    {
        line("cd ", &[folder], " || exit")?;
    }
    if let Some(teardown) = &script.teardown {
        line("trap -- ", &[teardown.as_bytes()], " EXIT")?;
    }
    if let Some(setup) = &script.setup {
        line(
            "eval ",
            &[setup.as_bytes()],
            " ||\n    { echo \"the set-up command failed with code $?\" >&2; exit 1; }",
        )?;
    }

    let (program, folder) = (program.as_os_str().as_bytes(), state_folder.as_os_str().as_bytes());
    let patience = format!(
        "\n# The server may be restarting.\ndeadline=$((SECONDS + {}))\nuntil ",
        spec.idle_timeout.as_secs()
    );
    let wait =
        format!(" &>/dev/null || ((SECONDS >= deadline)); do\n    sleep {SERVER_RETRY_S} || exit\ndone");
    line(&patience, &[program, b"server", b"status", b"--dir", folder], &wait)?;

    // A worker that left alone would leave its node idle and paid for, so the server ends several together.
    let idle =
        (submission.nodes == 1).then(|| format!("--idle-timeout={}s", spec.idle_timeout.as_secs_f64()));
    let start: [&[u8]; 6] = [program, b"worker", b"start", b"--all-nodes", b"--dir", folder];
    let flags = script.worker_flags.iter().chain(&idle).map(String::as_bytes);
    line("", &start.into_iter().chain(flags).collect::<Vec<_>>(), "")?;
    Ok(text)
}
