//! Everything that is made ready before a task's process exists: paths, variables, limits and streams.

mod call;
pub mod container;
pub mod files;
pub mod setup;
mod shell;
mod templates;

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use berth_core::job::{
    Bind, Environment, Hook, Invocation, Job, Rlimit, Stage, leave_confinement, overrides_binding,
};
use berth_core::watch::Fault;
use berth_core::worker::{Batch, Launch};
use berth_host::procfs::OWN_PROGRAM;
use berth_host::{find_program, script};
use berth_topo::MemoryPolicy;

pub use self::call::{Call, Kin};
use self::container::Entrance;
use self::files::{Files, path};
use crate::failure::Failure;
use crate::launchers::{LauncherCommand, slurm};
use crate::node::Node;
use crate::process::spawn::Command;
use crate::scratch;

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

/// Those that its `--setup` leaves, if it has one.
fn set_up(batch: &Batch, node: &Node) -> Result<Option<Arc<Environment>>, Failure> {
    let run = |text: &[u8]| node.setups.variables(batch, text, || node.context.inherited(&batch.job));
    batch.step.program.setup.as_ref().map(|text| run(text)).transpose()
}

/// The variables that all tasks of a step start from.
pub fn inherited(batch @ Batch { job, step, .. }: &Batch, node: &Node) -> Result<Environment, Failure> {
    let mut variables =
        set_up(batch, node)?.map_or_else(|| node.context.inherited(job), Arc::unwrap_or_clone);
    variables.retain(|name, value| step.program.bind == Bind::None || !overrides_binding(name, value));
    Ok(variables)
}

/// The words that are really run, with the shell's path and that of a script's copy.
pub fn argv(invocation: Invocation, node: &Node) -> Result<Vec<Vec<u8>>, Failure> {
    let mut argv = invocation.argv()?;
    if let Some(script) = &invocation.job.script
        && let Some((text, word)) = script.text.as_ref().zip(argv.get_mut(script.position as usize))
    {
        *word = files(invocation, node).copy_of(script, text, &node.context.state_folder)?;
    }
    // `./solve` is meant also where it has not been staged in.
    if let Some(program) = argv.first_mut().filter(|_| invocation.step.program.staging().is_some())
        && program.contains(&b'/')
        && !path(&invocation.workplace(&node.context)?).join(path(program)).exists()
    {
        *program = path(&invocation.cwd()?).join(path(program)).into_os_string().into_vec();
    }
    if invocation.step.program.prefers_bash {
        argv.splice(..1, shell::words_for(&invocation.step.program));
    }
    Ok(argv)
}

fn argv_of(invocation: Invocation, hook: &Hook) -> Result<Vec<Vec<u8>>, Failure> {
    let mut argv = invocation.argv_of(hook)?;
    if hook.shell.is_none() {
        argv.splice(..1, shell::words_for(&invocation.step.program));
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
    set_up: Option<Arc<Environment>>,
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
        let mut inherited = inherited(&launch.batch, node)?;
        is_confined.then(|| node.confinement.add_for_job(&mut inherited));
        let assignments = inherited.iter().map(|(name, value)| Ok((name.clone(), assignment(name, value)?)));
        Ok(Self {
            job: Some((job.clone(), traits)),
            set_up: None,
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
        let set_up = set_up(&launch.batch, node)?;
        if !self
            .job
            .as_ref()
            .is_some_and(|(job, known)| Arc::ptr_eq(job, &launch.batch.job) && *known == traits)
            || self.set_up.as_ref().map(Arc::as_ptr) != set_up.as_ref().map(Arc::as_ptr)
        {
            *self = Self { set_up, ..Self::new(launch, traits, node)? };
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
        let (mut cwd, mut variables) =
            (files.folder()?, invocation.variables(&node.context, &launch.outlook)?);
        if launch.ranks.as_ref().is_some_and(|ranks| ranks.layout.lead.launcher.is_foreign()) {
            // It would look for this node's scratch folder on the others.
            variables.retain(|name, _| program.scratch.is_none() || !matches!(&name[..], b"TMPDIR" | b"PWD"));
        } else if program.staging().is_some() {
            cwd = invocation.workplace(&node.context)?;
        }
        if program.staging().map_or(launch.is_first(), |_| launch.stage == Stage::CopyIn) {
            program
                .copies
                .iter()
                .try_for_each(|copy| templates::write(&files, copy, &node.context, &may_write))?;
        }
        is_confined.then(|| node.confinement.add_for_task(&mut variables, &launch.placement));
        let extra = launcher.as_ref().and_then(|launcher| launcher.descriptor);
        let (argv, hides) = match launcher {
            Some(LauncherCommand { argv, variables: own, hides, .. }) => {
                variables.extend(own);
                (argv, hides)
            }
            None if launch.stage.copies() => (vec![OWN_PROGRAM.into(), scratch::COMMAND.into()], None),
            None => {
                let argv = program
                    .hook(launch.stage)
                    .map_or_else(|| argv(invocation, node), |hook| argv_of(invocation, hook))?;
                match Entrance::new(invocation, &node.context, self.search_path.as_deref(), &[])? {
                    Some(entrance) => {
                        variables.extend(
                            entrance.carried(variables.iter().map(|(name, value)| (&name[..], &value[..]))),
                        );
                        (entrance.around(argv), None)
                    }
                    None => (argv, None),
                }
            }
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
        let (input, [pipes, output]) = if launch.stage.copies() {
            let (ours, theirs) = files::output_pipe()?;
            (Some(scratch::order(launch, node)?), [[None, ours], [None, theirs]])
        } else {
            let stdin = program
                .stdin
                .as_ref()
                .filter(|_| launch.stage == Stage::Command && launch.is_on_first_node());
            (stdin.map(|path| files.input(path)).transpose()?, files.streams(|| empties && may_write())?)
        };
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
            cgroup: None,
            cpus: is_bound.then(|| launch.placement.cpus()),
            memory_policy: if is_bound { &launch.placement.memory_policy } else { &MemoryPolicy::Inherit },
            limits: &self.limits,
            umask: files.umask,
        };
        Ok(Prepared { command, pipes, faults })
    }
}
