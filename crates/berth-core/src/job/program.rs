//! What a worker runs for a task.

use std::time::Duration;

use bstr::ByteSlice;
use minicbor::{Decode, Encode};

use super::entries::FIELD_SEPARATOR;
use super::site::{Container, Scratch};
use super::template::{Piece, Template, Value};
use crate::Bytes;
use crate::launcher::LauncherWishes;
use crate::stream::Stream;

/// The part of a step that a worker needs to run it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Program {
    #[n(0)]
    pub argv: Vec<Template>,
    #[n(1)]
    pub environment: Vec<(Bytes, Template)>,
    #[n(2)]
    pub cwd: Option<Template>,
    #[n(3)]
    pub stdout: Sink,
    #[n(4)]
    pub stderr: Sink,
    #[n(5)]
    pub bind: Bind,
    #[n(6)]
    pub threads_per_core: u32,
    /// From TERM to KILL.
    #[n(8)]
    pub grace: Duration,
    #[n(9)]
    pub memory_limit_bytes: Option<u64>,
    /// What stands between the fields of a table's row when the row is used as one entry.
    #[n(10)]
    pub delimiter: u8,
    #[n(11)]
    #[cbor(default)]
    pub launcher: LauncherWishes,
    /// Set to have the affinity map shown at launch, so wide.
    #[n(12)]
    pub map_columns: Option<u16>,
    /// Whether the command runs in a child instance that is made of the task's placement.
    #[n(13)]
    #[cbor(default)]
    pub nests: bool,
    /// Whether bash, where there is one, takes the place of the `/bin/sh` that the command starts with.
    #[n(14)]
    #[cbor(default)]
    pub prefers_bash: bool,
    /// Whether the task lasts until its last process has ended by itself.
    #[n(15)]
    #[cbor(default)]
    pub waits_for_leftovers: bool,
    /// The names of its table's columns.
    #[n(16)]
    #[cbor(default)]
    pub columns: Vec<Bytes>,
    /// Shell code as the user wrote it, and which word it is, if its placeholders have become variables.
    #[n(17)]
    pub written_code: Option<(u32, Bytes)>,
    /// Whether each rank sees all GPUs that the task has on its node.
    #[n(18)]
    #[cbor(default)]
    pub shows_task_gpus: bool,
    /// Whether output files are added to, and not emptied first.
    #[n(19)]
    #[cbor(default)]
    pub appends: bool,
    /// How many of the last columns are swept over another source, and so no part of `{}`.
    #[n(20)]
    #[cbor(default)]
    pub swept: u32,
    /// Set if the first column holds up to so many entries.
    #[n(21)]
    pub batch: Option<u32>,
    #[n(22)]
    pub stdin: Option<Template>,
    #[n(23)]
    #[cbor(default)]
    pub copies: Vec<TemplateCopy>,
    #[n(24)]
    pub before: Option<Hook>,
    #[n(25)]
    pub then: Option<Hook>,
    /// Whether each line of output starts with its rank.
    #[n(26)]
    #[cbor(default)]
    pub labels: bool,
    /// For each stream, the file of its own that each rank writes it to. Its sink then gets only what is no rank's.
    #[n(27)]
    #[cbor(default)]
    pub rank_files: [Option<Template>; 2],
    #[n(28)]
    pub container: Option<Box<Container>>,
    /// Text for bash. Tasks start from the variables that it leaves.
    #[n(29)]
    pub setup: Option<Bytes>,
    #[n(30)]
    pub scratch: Option<Box<Scratch>>,
}

/// A `--template`.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct TemplateCopy {
    /// In the task's folder.
    #[n(0)]
    pub name: Template,
    /// Which of its job's texts it is. Those travel with the job, and not with each loan.
    #[n(1)]
    pub text: u32,
    /// Of the file as it was read.
    #[n(2)]
    pub digest: u64,
    #[n(3)]
    pub is_executable: bool,
}

/// Shell text that runs once for a task, on its first node.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Hook {
    /// None for bash.
    #[n(0)]
    pub shell: Option<Bytes>,
    #[n(1)]
    pub code: Template,
    #[n(2)]
    pub written: Bytes,
}

/// The parts of an attempt, one after another in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    CopyIn,
    Before,
    Command,
    Then,
    CopyOut,
}

impl Stage {
    /// Whether it is Berth that runs, and nothing of the user's.
    pub fn copies(self) -> bool {
        matches!(self, Self::CopyIn | Self::CopyOut)
    }
}

impl Program {
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

    pub fn new(argv: Vec<Template>) -> Self {
        Self {
            argv,
            environment: Vec::new(),
            cwd: None,
            stdout: Sink::Capture,
            stderr: Sink::Capture,
            bind: Bind::Cores,
            threads_per_core: 1,
            grace: Self::DEFAULT_GRACE,
            memory_limit_bytes: None,
            delimiter: b',',
            launcher: LauncherWishes::default(),
            map_columns: None,
            nests: false,
            prefers_bash: false,
            waits_for_leftovers: false,
            columns: Vec::new(),
            written_code: None,
            shows_task_gpus: false,
            appends: false,
            swept: 0,
            batch: None,
            stdin: None,
            copies: Vec::new(),
            before: None,
            then: None,
            labels: false,
            rank_files: [None, None],
            container: None,
            setup: None,
            scratch: None,
        }
    }

    /// Set if the task runs in its scratch folder.
    pub fn staging(&self) -> Option<&Scratch> {
        self.scratch.as_deref().filter(|scratch| !scratch.inputs.is_empty() || !scratch.outputs.is_empty())
    }

    /// Those that an attempt has on one of its nodes.
    pub fn stages(&self, is_first_node: bool) -> impl Iterator<Item = Stage> + use<> {
        let all = [
            (Stage::CopyIn, self.staging().is_some()),
            (Stage::Before, is_first_node && self.before.is_some()),
            (Stage::Command, true),
            (Stage::Then, is_first_node && self.then.is_some()),
            (Stage::CopyOut, self.staging().is_some()),
        ];
        all.into_iter().filter_map(|(stage, has)| has.then_some(stage))
    }

    /// Whether its program may be there only once the attempt has begun, or only in its container.
    pub fn has_hidden_program(&self) -> bool {
        self.before.is_some()
            || !self.copies.is_empty()
            || self.container.is_some()
            || self.staging().is_some()
    }

    pub fn sink(&self, stream: Stream) -> &Sink {
        [&self.stdout, &self.stderr][stream as usize]
    }

    /// Every text in which a placeholder may stand.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let files = [&self.stdout, &self.stderr].into_iter().filter_map(Sink::file);
        self.argv
            .iter()
            .chain(self.environment.iter().map(|(_, value)| value))
            .chain(&self.cwd)
            .chain(files)
            .chain(self.rank_files.iter().flatten())
            .chain(&self.stdin)
            .chain(self.copies.iter().map(|copy| &copy.name))
            .chain(self.before.iter().chain(&self.then).map(|hook| &hook.code))
            .chain(self.container.iter().map(|container| &container.image))
            .chain(self.scratch.iter().flat_map(|scratch| scratch.templates()))
    }

    pub fn hook(&self, stage: Stage) -> Option<&Hook> {
        match stage {
            Stage::Before => self.before.as_ref(),
            Stage::Then => self.then.as_ref(),
            Stage::CopyIn | Stage::Command | Stage::CopyOut => None,
        }
    }

    /// The command with its placeholders, as it was written.
    pub fn spelled(&self) -> Vec<Vec<u8>> {
        let word = |(word, position): (&Template, u32)| match &self.written_code {
            Some((code_position, code)) if *code_position == position => code.to_vec(),
            _ if position == 0 && self.prefers_bash => "bash".into(),
            _ => word.spelled(&self.columns),
        };
        self.argv.iter().zip(0..).map(word).collect()
    }

    /// One for each column. The first of a batch has all its entries.
    pub fn fields<'a>(&self, entry: &'a [u8]) -> Vec<&'a [u8]> {
        let most = if self.batch.is_some() { self.swept as usize + 1 } else { usize::MAX };
        let mut fields = Vec::from_iter(entry.rsplitn_str(most, &[FIELD_SEPARATOR]));
        fields.reverse();
        fields
    }

    /// The fields that make up `{}`; of a batch, its entries.
    pub fn items<'a>(&self, entry: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let own = entry.rsplitn_str(self.swept as usize + 1, &[FIELD_SEPARATOR]).last().unwrap_or_default();
        own.split(|byte| *byte == FIELD_SEPARATOR)
    }

    /// What a placeholder stands for, if the entry alone tells.
    pub fn value_in(&self, entry: &[u8], value: Value) -> Option<Vec<u8>> {
        Some(match value {
            Value::Entry => {
                bstr::join([if self.batch.is_some() { b'\n' } else { self.delimiter }], self.items(entry))
            }
            Value::Column(column) if self.batch.is_some() => {
                self.fields(entry).get(column as usize).copied().unwrap_or_default().into()
            }
            Value::Column(column) => {
                entry.split(|byte| *byte == FIELD_SEPARATOR).nth(column as usize).unwrap_or_default().into()
            }
            Value::Filtered(_, filter) => filter.apply(&self.value_in(entry, value.bare())?),
            _ => return None,
        })
    }

    /// As far as the entry alone tells. Other placeholders stay.
    pub fn fill_in(&self, template: &Template, entry: &[u8]) -> Vec<u8> {
        let piece = |piece: &Piece| match piece {
            Piece::Text(text) => text.to_vec(),
            Piece::Value(value) | Piece::Integer(value) | Piece::Export(value) | Piece::Each(value) => {
                self.value_in(entry, *value).unwrap_or_else(|| value.spelled(&self.columns))
            }
        };
        template.0.iter().flat_map(piece).collect()
    }

    /// A whole entry, as a table would have it.
    pub fn shown(&self, entry: &[u8]) -> Vec<u8> {
        entry.replace([FIELD_SEPARATOR], [self.delimiter])
    }

    /// An entry's fields by name. A line is called `entry`, and a column without a name goes by its number.
    pub fn parameters(&self, entry: &[u8]) -> Vec<(Bytes, Bytes)> {
        let fields = self.fields(entry);
        let has_line = fields.len() == self.swept as usize + 1;
        let parameter = |(position, field): (usize, &[u8])| {
            let name = match self.columns.get(position).filter(|name| !name.is_empty()) {
                Some(name) => name.to_vec(),
                None if has_line => "entry".into(),
                None => (position + 1).to_string().into(),
            };
            (name.into(), field.replace([FIELD_SEPARATOR], " ").into())
        };
        fields.into_iter().enumerate().map(parameter).collect()
    }
}

/// Where one of a task's output streams goes.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Sink {
    #[n(0)]
    Capture,
    #[n(1)]
    Discard,
    #[n(2)]
    File(#[n(0)] Template),
}

impl Sink {
    pub fn file(&self) -> Option<&Template> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Bind {
    #[n(0)]
    Cores,
    /// As `Cores`, and OpenMP threads are pinned too.
    #[n(1)]
    Threads,
    #[n(2)]
    None,
}
