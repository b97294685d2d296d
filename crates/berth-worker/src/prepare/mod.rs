//! Everything that is made ready before a task's process exists: paths, variables, limits and streams.

mod call;
pub mod files;
mod shell;
mod templates;

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use berth_core::job::{
    Bind, Environment, Hook, Invocation, Job, Rlimit, Stage, Step, leave_confinement, overrides_binding,
};
use berth_core::watch::Fault;
use berth_core::worker::Launch;
use berth_host::{find_program, script};
use berth_topo::MemoryPolicy;

pub use self::call::{Call, Kin};
use self::files::Files;
use crate::failure::Failure;
use crate::launchers::{LauncherCommand, slurm};
use crate::node::Node;
use crate::process::spawn::Command;

/// As tasks may inherit it.
pub fn own_environment() -> Environment {
    let mut variables =
        std::env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
    leave_confinement(&mut variables);
    slurm::leave_step(&mut variables);
    variables
}

pub fn files<'a>(invocation: Invocation<'a>, node: &Node) -> Files<'a> {
    Files { invocation, umask: invocation.job.umask.filter(|umask| Some(*umask) != node.limits.umask) }
}

/// The variables that all tasks of a step start from.
pub fn inherited(job: &Job, step: &Step, node: &Node) -> Environment {
    let mut variables = node.context.inherited(job);
    variables.retain(|name, value| step.program.bind == Bind::None || !overrides_binding(name, value));
    variables
}

/// The words that are really run, with the shell's path and that of a script's copy.
pub fn argv(invocation: Invocation, node: &Node) -> Result<Vec<Vec<u8>>, Failure> {
    let mut argv = invocation.argv()?;
    if let Some(script) = &invocation.job.script
        && let Some((text, word)) = script.text.as_ref().zip(argv.get_mut(script.position as usize))
    {
        *word = files(invocation, node).copy_of(script, text, &node.context.state_folder)?;
    }
    if invocation.step.program.prefers_bash {
        argv.splice(..1, shell::BASH_OR_SH.iter().cloned());
    }
    Ok(argv)
}

fn argv_of(invocation: Invocation, hook: &Hook) -> Result<Vec<Vec<u8>>, Failure> {
    let mut argv = invocation.argv_of(hook)?;
    if hook.shell.is_none() {
        argv.splice(..1, shell::BASH_OR_SH.iter().cloned());
    }
    Ok(argv)
}

fn c_string(bytes: impl Into<Vec<u8>>) -> Result<CString, Failure> {
    CString::new(bytes).map_err(|_| Failure::Cause("an argument or variable holds a NUL byte".into()))
}

fn assignment(name: &[u8], value: &[u8]) -> Result<CString, Failure> {
    c_string([name, b"=", value].concat())
}

/// Remembers what the next task most likely shares with the last.
#[derive(Default)]
pub struct Preparer {
    /// With whether its tasks are bound, and whether their own launchers are confined.
    job: Option<(Arc<Job>, [bool; 2])>,
    /// The job's variables: each name with its `NAME=VALUE`.
    inherited: Vec<(Vec<u8>, CString)>,
    search_path: Option<Vec<u8>>,
    limits: Vec<(Rlimit, u64, u64)>,
    faults: Vec<Fault>,
    /// The name, `PATH` and folder of the last search, and what it found.
    program: Option<([Vec<u8>; 3], CString)>,
    /// Of the variables and limits, once a call has needed it.
    digest: Option<u128>,
}

pub struct Prepared<'a> {
    pub command: Command<'a>,
    /// Our ends.
    pub pipes: [Option<OwnedFd>; 2],
    pub faults: Vec<Fault>,
}

impl Preparer {
    fn new(launch: &Launch, traits @ [_, is_confined]: [bool; 2], node: &Node) -> Result<Self, Failure> {
        let (job, mut faults) = (&launch.batch.job, Vec::new());
        let mut inherited = inherited(job, &launch.batch.step, node);
        is_confined.then(|| node.confinement.add_for_job(&mut inherited));
        let assignments = inherited.iter().map(|(name, value)| Ok((name.clone(), assignment(name, value)?)));
        Ok(Self {
            job: Some((job.clone(), traits)),
            inherited: assignments.collect::<Result<_, Failure>>()?,
            search_path: inherited.get(&b"PATH"[..]).cloned(),
            limits: node.limits.of(job, &mut faults),
            faults,
            program: None,
            digest: None,
        })
    }

    /// Tells whether the task is bound.
    fn turn_to(&mut self, launch: &Launch, has_launcher: bool, node: &Node) -> Result<bool, Failure> {
        let wants_binding = launch.batch.step.program.bind != Bind::None;
        let traits = [wants_binding, node.binds && wants_binding && !has_launcher];
        if !self
            .job
            .as_ref()
            .is_some_and(|(job, known)| Arc::ptr_eq(job, &launch.batch.job) && *known == traits)
        {
            *self = Self::new(launch, traits, node)?;
        }
        Ok(node.binds && wants_binding)
    }

    /// The command is the launcher's if there is one. `may_write` is asked once a file is open, since by then the task
    /// may be running somewhere else.
    pub fn prepare<'a>(
        &'a mut self,
        launch: &'a Launch,
        launcher: Option<LauncherCommand>,
        empties: bool,
        may_write: impl Fn() -> bool,
        node: &Node,
    ) -> Result<Prepared<'a>, Failure> {
        let (invocation, program) = (launch.invocation(), &launch.batch.step.program);
        let is_bound = self.turn_to(launch, launcher.is_some(), node)?;
        let is_confined = is_bound && launcher.is_none();
        let files = files(invocation, node);
        let (cwd, mut variables) = (files.folder()?, invocation.variables(&node.context, &launch.outlook)?);
        program
            .copies
            .iter()
            .filter(|_| launch.is_first())
            .try_for_each(|copy| templates::write(&files, copy, &may_write))?;
        is_confined.then(|| node.confinement.add_for_task(&mut variables, &launch.placement));
        let extra = launcher.as_ref().and_then(|launcher| launcher.descriptor);
        let (argv, hides) = match launcher {
            Some(LauncherCommand { argv, variables: own, hides, .. }) => {
                variables.extend(own);
                (argv, hides)
            }
            None => (
                program
                    .hook(launch.stage)
                    .map_or_else(|| argv(invocation, node), |hook| argv_of(invocation, hook))?,
                None,
            ),
        };
        let search_path = variables.get(&b"PATH"[..]).or(self.search_path.as_ref());
        let search = [
            argv.first().cloned().unwrap_or_default(),
            search_path.cloned().unwrap_or_default(),
            cwd.clone(),
        ];
        let file = match &mut self.program {
            Some((last, file)) if *last == search => file.clone(),
            stale => {
                let file = find_program(&search[0], search_path.map(Vec::as_slice), &cwd)?;
                stale.insert((search, c_string(file.into_os_string().into_vec())?)).1.clone()
            }
        };
        let mut faults = self.faults.clone();
        faults.extend(
            invocation.job.script.as_ref().is_some_and(script::has_changed).then_some(Fault::ScriptChanged),
        );
        let stdin =
            program.stdin.as_ref().filter(|_| launch.stage == Stage::Command && launch.is_on_first_node());
        let input = stdin.map(|path| files.input(path)).transpose()?;
        let [pipes, output] = files.streams(|| empties && may_write())?;
        let is_inherited =
            |name: &Vec<u8>| !variables.contains_key(name) && !hides.is_some_and(|hides| hides(name));
        let command = Command {
            file,
            argv: argv.into_iter().map(c_string).collect::<Result<_, _>>()?,
            inherited: self
                .inherited
                .iter()
                .filter(|(name, _)| is_inherited(name))
                .map(|(_, text)| text.as_c_str())
                .collect(),
            variables: variables
                .iter()
                .map(|(name, value)| assignment(name, value))
                .collect::<Result<_, _>>()?,
            cwd: c_string(cwd)?,
            input,
            output,
            extra,
            cpus: is_bound.then(|| launch.placement.cpus()),
            memory_policy: if is_bound { &launch.placement.memory_policy } else { &MemoryPolicy::Inherit },
            limits: &self.limits,
            umask: files.umask,
        };
        Ok(Prepared { command, pipes, faults })
    }
}
