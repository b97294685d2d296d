//! How the ranks of a task are started.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use berth_core::Bytes;
use berth_core::job::{Launcher, LauncherWishes};
use bstr::ByteSlice;
use clap::Args;

use super::values::choice;
use crate::error::{Result, refuse};
use crate::overlay;

const LAUNCHERS: [(&str, Option<Launcher>); 7] = [
    ("auto", None),
    (Launcher::Builtin.name(), Some(Launcher::Builtin)),
    (Launcher::OpenMpi.name(), Some(Launcher::OpenMpi)),
    (Launcher::Hydra.name(), Some(Launcher::Hydra)),
    (Launcher::Srun.name(), Some(Launcher::Srun)),
    (Launcher::Pals.name(), Some(Launcher::Pals)),
    (Launcher::None.name(), Some(Launcher::None)),
];

/// `None` is `auto`.
type Kind = Option<Launcher>;
type ShowsTaskGpus = bool;

#[derive(Args, Clone, Default, PartialEq)]
pub struct RankOptions {
    /// What starts the ranks: auto, builtin, openmpi, hydra, srun, pals, or none for ranks without MPI [default: auto]
    #[arg(long, value_name = "KIND", value_parser = choice(&LAUNCHERS), hide_possible_values = true, help_heading = "MPI")]
    launcher: Option<Kind>,
    /// The launcher's program [default: found in PATH]
    #[arg(long, value_name = "PATH", help_heading = "MPI")]
    launcher_command: Option<OsString>,
    /// Pass an argument to the launcher
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = "MPI")]
    launcher_arg: Vec<OsString>,
    /// The GPUs that a rank sees: its own, or all that the task has on its node, as under torchrun [default: own]
    #[arg(long, value_name = "own|task", value_parser = choice(&[("own", false), ("task", true)]), hide_possible_values = true, help_heading = "MPI")]
    pub visible_gpus: Option<ShowsTaskGpus>,
    /// Start each line of output with its rank
    #[arg(long, help_heading = "MPI")]
    pub label: bool,
}

/// For another program. A flag and its value that were quoted together can only be meant as two words.
pub(crate) fn as_words(arguments: &[OsString]) -> Vec<Bytes> {
    let words = arguments.iter().flat_map(|argument| match argument.as_bytes().split_once_str(" ") {
        Some((flag, rest)) if flag.starts_with(b"-") && !flag.contains(&b'=') => [flag.to_vec()]
            .into_iter()
            .chain(shlex::bytes::split(rest).unwrap_or(vec![rest.to_vec()]))
            .collect(),
        _ => vec![argument.as_bytes().to_vec()],
    });
    words.map(Into::into).collect()
}

impl RankOptions {
    pub(super) fn over(self, base: &Self) -> Self {
        overlay!(
            self, base;
            launcher, launcher_command, visible_gpus;
            label: self.label || base.label,
            launcher_arg: [&base.launcher_arg[..], &self.launcher_arg].concat()
        )
    }

    pub fn launcher(&self) -> Result<LauncherWishes> {
        let kind = self.launcher.flatten();
        if let Some(own) = kind.filter(|kind| !kind.is_foreign())
            && (self.launcher_command.is_some() || !self.launcher_arg.is_empty())
        {
            refuse!(
                "--launcher {} runs no program, so it takes no --launcher-command or --launcher-arg",
                own.name()
            );
        }
        let command = self.launcher_command.clone().map(|command| command.into_vec().into());
        Ok(LauncherWishes { kind, command, arguments: as_words(&self.launcher_arg) })
    }
}
