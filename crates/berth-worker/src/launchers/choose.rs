//! Which launcher to use. Under one of another MPI, a program does not fail: every rank runs alone
//! as rank 0 of 1. So the library that the program is linked with decides, where that can be seen.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_core::job::{Environment, Launcher, LauncherWishes};
use berth_host::{NoProgram, find_program};
use bstr::ByteSlice;
use parking_lot::Mutex;

use super::flags::{binding_flag, has_flag};
use super::library::{self, Library, Needs};
use super::slurm;
use crate::failure::Failure;

/// In the order in which they are tried. Debian has all of them when two MPIs are installed.
const NAMES: [&str; 5] = ["mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra"];
/// Every Open MPI has it, and it is linked as programs are.
const OPEN_MPI_TOOL: &str = "ompi_info";
const SLINGSHOT_DEVICE: &str = "/dev/cxi0";
/// Enough for a launcher to load from a busy shared file system and print its version.
const ANSWER_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default)]
pub struct Chosen {
    pub launcher: Launcher,
    pub program: PathBuf,
    /// The `--mpi` by which `srun` wires up this program's ranks, where the site's default may not.
    pub wire_up: Option<&'static str>,
    pub notes: Vec<String>,
    /// What an `srun` needs to get all that the job has on the task's nodes.
    pub step_options: Vec<String>,
    /// For [`Launcher::Builtin`]: the library that is to serve PMIx, and whether the program is linked with MPI.
    pub pmix: Option<PathBuf>,
    pub is_linked: bool,
}

/// A task as the node sees it on which its launcher would run.
pub struct Search<'a> {
    pub wishes: &'a LauncherWishes,
    pub variables: &'a Environment,
    pub cwd: &'a [u8],
    /// The first word of its command.
    pub program: &'a [u8],
    /// See [`berth_core::gang::Seat::allows_builtin`].
    pub allows_builtin: bool,
}

impl Search<'_> {
    pub fn choose(&self) -> Result<Chosen, Failure> {
        let file = self.find(self.program).ok();
        let mut needs = file.as_ref().map(|file| self.needs_of(file)).unwrap_or_default();
        let (library, mut reason) = (needs.library, None);
        let has_own_launcher = self.wishes.command.is_some() || !self.wishes.arguments.is_empty();
        if self.wishes.kind.map_or(!has_own_launcher, |kind| kind == Launcher::Builtin) {
            if library.is_none() && needs.pmix.is_none() {
                needs = Needs { library, ..self.needs_of_open_mpi(file.as_deref()) };
            }
            reason = self.against_builtin(&needs);
            if reason.is_none() || self.wishes.kind.is_some() {
                return Ok(self.builtin(needs, reason));
            }
        }
        let (launcher, program) = match (self.wishes.kind, &self.wishes.command) {
            (Some(Launcher::None), _) => (Launcher::None, PathBuf::new()),
            (kind, Some(command)) => {
                let file =
                    self.find(command).map_err(|why| Failure::Cause(format!("--launcher-command: {why}")))?;
                (kind.map_or_else(|| self.identify(&file)?.ok_or_else(|| unknown_kind(&file)), Ok)?, file)
            }
            (Some(Launcher::Srun), None) => (Launcher::Srun, self.find(b"srun")?),
            (Some(kind), None) => (kind, self.of_kind(kind)?),
            (None, None) => self.automatic(library)?,
        };
        let wire_up = if launcher == Launcher::Srun { self.wire_up(&program, library)? } else { None };
        let mut chosen = self.explained(Chosen { launcher, program, wire_up, ..Chosen::default() });
        chosen
            .notes
            .extend(reason.map(|reason| format!("did not choose --launcher builtin, since {reason}")));
        if let Some(library) =
            library.filter(|library| launcher != Launcher::Srun && !library.starts_with(launcher))
        {
            let (name, launcher) = (library.name(), launcher.name());
            chosen.notes.push(format!(
                "the program is linked with {name}, so under --launcher {launcher} each rank may run alone"
            ));
        }
        Ok(chosen)
    }

    fn needs_of(&self, file: &Path) -> Needs {
        let ldd = |file: &Path| {
            berth_batch::words_of(
                &["ldd", &file.to_string_lossy()],
                slurm::as_text(self.variables),
                ANSWER_TIME,
            )
        };
        let library_path = self.variables.get(&b"LD_LIBRARY_PATH"[..]).map_or(&[][..], Vec::as_slice);
        library::needs_of(file, library_path, |file| ldd(file).unwrap_or_default())
    }

    /// A script may run or load any MPI. PMI is offered anyway, and PMIx if there is an Open MPI beside it or in `PATH`.
    fn needs_of_open_mpi(&self, program: Option<&Path>) -> Needs {
        let beside =
            program.map(|program| program.with_file_name(OPEN_MPI_TOOL)).filter(|tool| tool.is_file());
        let tool = beside.or_else(|| self.find(OPEN_MPI_TOOL.as_bytes()).ok());
        let needs = tool.map(|tool| self.needs_of(&tool)).unwrap_or_default();
        // What the tool itself calls says nothing of the script.
        Needs { unserved: None, ..needs }
    }

    /// Completes "since …".
    fn against_builtin(&self, needs: &Needs) -> Option<String> {
        let is_of_cray = |name: &Vec<u8>| {
            ["CRAY_MPICH_", "SLINGSHOT_", "PALS_"].iter().any(|start| name.starts_with(start.as_bytes()))
        };
        match needs.obstacle.clone().or(needs.unserved.as_ref().map(|name| format!("may call {name}"))) {
            _ if !self.allows_builtin => Some("the server or a worker is an older Berth".into()),
            Some(obstacle) => Some(format!("the program {obstacle}")),
            None => (self.variables.keys().any(is_of_cray) || Path::new(SLINGSHOT_DEVICE).exists())
                .then(|| "a Cray's network takes its credentials from the site's launcher".into()),
        }
    }

    /// With what speaks against it, if the user has asked for it all the same.
    fn builtin(&self, Needs { library, pmix, .. }: Needs, doubt: Option<String>) -> Chosen {
        // Any later version serves an Open MPI that has its own PMIx inside.
        let pmix = pmix.or_else(|| (library == Some(Library::OpenMpi)).then(|| "libpmix.so.2".into()));
        let notes = match self.wishes.kind {
            None => vec!["chose --launcher builtin".into()],
            Some(_) => {
                Vec::from_iter(doubt.map(|doubt| format!("--launcher builtin may fail, since {doubt}")))
            }
        };
        Chosen { launcher: Launcher::Builtin, notes, pmix, is_linked: library.is_some(), ..Chosen::default() }
    }

    /// For a dry run, where the launcher that is asked for may be only on the machine described.
    pub fn choose_or_pretend(&self) -> Result<Chosen, Failure> {
        self.choose().or_else(|why| {
            let launcher = self.wishes.kind.ok_or(why)?;
            let usual = if launcher == Launcher::Srun { "srun" } else { NAMES[0] };
            let program =
                self.wishes.command.as_ref().map_or(usual.into(), |command| command.to_path_lossy().into());
            Ok(self.explained(Chosen { launcher, program, ..Chosen::default() }))
        })
    }

    fn explained(&self, mut chosen: Chosen) -> Chosen {
        let Chosen { launcher, program, wire_up, notes, .. } = &mut chosen;
        match (self.wishes.kind, *launcher) {
            (Some(_), _) => {}
            (None, Launcher::None) => notes.push(
                "found no mpiexec, so chose --launcher none: ranks get RANK and WORLD_SIZE, but no MPI joins them".into(),
            ),
            (None, launcher) => {
                let flag = wire_up.map(|plugin| format!(" --mpi={plugin}")).unwrap_or_default();
                notes.push(format!("chose --launcher {} ({}{flag})", launcher.name(), program.display()));
            }
        }
        if let Some((flag, _)) = binding_flag(*launcher, &self.wishes.arguments) {
            notes.push(format!(
                "your {flag} decides the ranks' masks, so they may differ from their placement"
            ));
        }
        chosen
    }

    fn automatic(&self, library: Option<Library>) -> Result<(Launcher, PathBuf), Failure> {
        let own = self.first_that(|kind| {
            kind.is_some_and(|kind| library.is_none_or(|library| library.starts_with(kind)))
        })?;
        let own = own.and_then(|(kind, file)| Some((kind?, file)));
        if let Some(srun) = self.find(b"srun").ok().filter(|_| slurm::is_in_a_job(self.variables)) {
            let needs_its_own = match own.as_ref().map(|(launcher, _)| *launcher) {
                Some(Launcher::OpenMpi) => !self.has_plugin(&srun, "pmix")?,
                // Intel MPI speaks to `srun` only through a library that the user has to name.
                Some(Launcher::Hydra) => {
                    self.variables.contains_key(&b"I_MPI_ROOT"[..]) || !self.has_plugin(&srun, "pmi2")?
                }
                _ => false,
            };
            if !needs_its_own {
                return Ok((Launcher::Srun, srun));
            }
        }
        match (own, library) {
            (Some(own), _) => Ok(own),
            (None, Some(library)) => Err(Failure::Cause(format!(
                "`{}` is linked with {}, whose mpiexec is not in PATH; load its module, or give --launcher-command",
                self.program.as_bstr(),
                library.name()
            ))),
            (None, None) => self
                .candidates()
                .next()
                .map_or(Ok((Launcher::None, PathBuf::new())), |file| Err(unknown_kind(&file))),
        }
    }

    fn first_that(
        &self,
        suits: impl Fn(Option<Launcher>) -> bool,
    ) -> Result<Option<(Option<Launcher>, PathBuf)>, Failure> {
        let mut known = self.candidates().map(|file| Ok((self.identify(&file)?, file)));
        known.find(|known| known.as_ref().map_or(true, |(kind, _)| suits(*kind))).transpose()
    }

    /// A site's wrapper may not say what it is.
    fn of_kind(&self, kind: Launcher) -> Result<PathBuf, Failure> {
        let missing = || {
            format!(
                "--launcher {}: its mpiexec is not in PATH; load its module, or give --launcher-command",
                kind.name()
            )
        };
        self.first_that(|other| other.is_none_or(|other| other == kind))?
            .map(|(_, file)| file)
            .ok_or_else(|| Failure::Cause(missing()))
    }

    fn wire_up(&self, srun: &Path, library: Option<Library>) -> Result<Option<&'static str>, Failure> {
        if has_flag(&self.wishes.arguments, &["--mpi"]).is_some()
            || self.variables.contains_key(&b"SLURM_MPI_TYPE"[..])
        {
            return Ok(None);
        }
        let by_mpiexec =
            if library.is_none() { self.first_that(|_| true)?.and_then(|(kind, _)| kind) } else { None };
        let plugin = match (library, by_mpiexec) {
            (Some(Library::OpenMpi), _) | (_, Some(Launcher::OpenMpi)) => "pmix",
            (Some(Library::Mpich), _) | (_, Some(Launcher::Hydra)) => "pmi2",
            _ => return Ok(None),
        };
        Ok(self.has_plugin(srun, plugin)?.then_some(plugin))
    }

    /// Every list has `none`. Without that, `srun` has failed, and the ranks would each run alone.
    fn has_plugin(&self, srun: &Path, plugin: &str) -> Result<bool, Failure> {
        let has = |answer: &str, plugin| answer.split_whitespace().any(|word| word == plugin);
        match self.ask(srun, "--mpi=list", |answer| has(answer, "none"))? {
            answer if has(&answer, "none") => Ok(has(&answer, plugin)),
            answer => Err(Failure::Cause(format!(
                "`srun --mpi=list` has failed ({}); name the plugin with --launcher-arg=--mpi=NAME",
                answer.lines().last().unwrap_or_default()
            ))),
        }
    }

    fn find(&self, name: &[u8]) -> Result<PathBuf, NoProgram> {
        find_program(name, self.variables.get(&b"PATH"[..]).map(Vec::as_slice), self.cwd)
    }

    fn candidates(&self) -> impl Iterator<Item = PathBuf> + '_ {
        NAMES.iter().filter_map(|name| self.find(name.as_bytes()).ok())
    }

    fn identify(&self, file: &Path) -> Result<Option<Launcher>, Failure> {
        let marks = [
            ("Open MPI", Launcher::OpenMpi),
            ("OpenRTE", Launcher::OpenMpi),
            ("HYDRA", Launcher::Hydra),
            ("Intel(R) MPI", Launcher::Hydra),
            ("mpiexec version", Launcher::Pals),
        ];
        if file.ends_with("srun") {
            return Ok(Some(Launcher::Srun));
        }
        let by_version = |version: &str| {
            marks.into_iter().find(|(mark, _)| version.contains(mark)).map(|(_, launcher)| launcher)
        };
        let by_path = file.iter().any(|folder| folder == "pals").then_some(Launcher::Pals);
        Ok(by_version(&self.ask(file, "--version", |version| by_version(version).or(by_path).is_some())?)
            .or(by_path))
    }

    /// Good answers are remembered, since an ensemble asks the same for every task.
    fn ask(
        &self,
        file: &Path,
        flag: &'static str,
        is_good: impl Fn(&str) -> bool,
    ) -> Result<String, Failure> {
        type Question = (PathBuf, Vec<u8>, &'static str);
        static ANSWERS: Mutex<BTreeMap<Question, String>> = Mutex::new(BTreeMap::new());
        let mut answers = ANSWERS.lock();
        // The same file may fail to load under another job's libraries.
        let key =
            (file.to_owned(), self.variables.get(&b"LD_LIBRARY_PATH"[..]).cloned().unwrap_or_default(), flag);
        if let Some(answer) = answers.get(&key) {
            return Ok(answer.clone());
        }
        let answer = berth_batch::words_of(
            &[&file.to_string_lossy(), flag],
            slurm::as_text(self.variables),
            ANSWER_TIME,
        );
        let answer = answer
            .map_err(|why| Failure::Cause(format!("`{} {flag}` gives no answer: {why}", file.display())))?;
        answers.extend(is_good(&answer).then(|| (key, answer.clone())));
        Ok(answer)
    }
}

fn unknown_kind(file: &Path) -> Failure {
    Failure::Cause(format!("cannot tell what kind of launcher {} is; say so with --launcher", file.display()))
}
