//! Which files a task reads, as far as its command shows, and how large they are.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use berth_core::job::{Piece, Program, Template, Value};

use crate::store::{Described, Subject};

/// Each costs a few calls of `stat` in every step, and those that are chosen one for every task.
const MOST_CANDIDATES: usize = 32;
/// Linux opens no longer one.
const MAX_PATH_BYTES: usize = 4096;

/// A way in which tasks may name a file.
#[derive(Clone, Debug, PartialEq)]
enum Mention {
    Path(Template),
    /// Every entry of a batch.
    Items,
    /// In an entry that is a command, the word at this position.
    Word(usize),
}

#[derive(Clone, Default)]
pub(super) struct Inputs {
    folder: PathBuf,
    mentions: Vec<Mention>,
}

/// By path; None for what is no regular file. A sweep names the same ones again and again.
#[derive(Default)]
struct Sizes(HashMap<PathBuf, Option<u64>>);

impl Sizes {
    fn of(&mut self, path: PathBuf) -> Option<u64> {
        let size = |path: &PathBuf| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        *self.0.entry(path).or_insert_with_key(size)
    }
}

impl Inputs {
    /// All that could be a file, and differs from task to task. It touches none.
    pub fn candidates(Subject { head, folder, .. }: &Subject) -> Self {
        let program = &head.program;
        let has_own_folder = program.cwd.as_ref().is_some_and(varies);
        let given = program.environment.iter().filter(|(name, _)| !name.starts_with(b"BERTH_"));
        let texts = Vec::from_iter(program.argv.iter().chain(given.map(|(_, value)| value)));
        let fields = match head.plan.entry_bytes {
            None => 0..0,
            Some(_) => u32::from(program.batch.is_some())..program.columns.len().max(1) as u32,
        };
        // An argument may be a path with spaces, and it may be code.
        let paths = (program.stdin.iter().cloned())
            .chain(texts.iter().flat_map(|text| words(text, program)))
            .chain(texts.iter().map(|text| (*text).clone()))
            .chain(fields.map(|column| Template::value(Value::Column(column))))
            .filter(|path| varies(path) || has_own_folder)
            .filter(|path| program.batch.is_none() || path.values().all(|value| value.bare() != Value::Entry))
            .filter(|path| ![program.stdout.file(), program.stderr.file()].contains(&Some(path)));
        let words = (1..MOST_CANDIDATES / 2).filter(|_| program.runs_its_entry()).map(Mention::Word);
        let mut mentions = Vec::from_iter(program.batch.map(|_| Mention::Items));
        for mention in words.chain(paths.map(Mention::Path)) {
            if mentions.len() < MOST_CANDIDATES && !mentions.contains(&mention) {
                mentions.push(mention);
            }
        }
        Self { folder: OsStr::from_bytes(folder).into(), mentions }
    }

    pub fn is_empty(&self) -> bool {
        self.mentions.is_empty()
    }

    /// Keeps those that are files for most of these tasks, which have not started. The others may be
    /// outputs, whose size would seem to tell a duration and tell nothing of a task that waits.
    pub fn existing_for(mut self, untried: &[Described]) -> Self {
        let (mut sizes, mentions) = (Sizes::default(), std::mem::take(&mut self.mentions));
        let mut is_input = |mention: &Mention| {
            let lacking = untried.iter().filter(|task| {
                self.paths(mention, task).into_iter().next().and_then(|path| sizes.of(path)).is_none()
            });
            !untried.is_empty() && { lacking }.nth((untried.len() - 1) / 2).is_none()
        };
        Self { mentions: mentions.into_iter().filter(|mention| is_input(mention)).collect(), ..self }
    }

    /// For each task; None where it has no file.
    pub fn bytes_of(&self, tasks: &[Described]) -> Vec<Option<u64>> {
        let mut sizes = Sizes::default();
        let of_task = |task| {
            let paths =
                BTreeSet::from_iter(self.mentions.iter().flat_map(|mention| self.paths(mention, task)));
            paths.into_iter().filter_map(|path| sizes.of(path)).reduce(u64::saturating_add)
        };
        tasks.iter().map(of_task).collect()
    }

    fn paths(&self, mention: &Mention, task: &Described) -> Vec<PathBuf> {
        let (program, entry) = (&task.part.program, task.entry.as_deref().unwrap_or_default());
        let names = match mention {
            Mention::Path(path) => Vec::from_iter(filled_in(path, task)),
            Mention::Items => program.items(entry).map(Vec::from).collect(),
            Mention::Word(position) => {
                let words = words(&Template::literal(entry), program);
                Vec::from_iter(words.get(*position).and_then(|word| filled_in(word, task)))
            }
        };
        let Some(cwd) = program.cwd.as_ref().map_or(Some(Vec::new()), |cwd| filled_in(cwd, task)) else {
            return Vec::new();
        };
        let folder = self.folder.join(OsStr::from_bytes(&cwd));
        let names = names.iter().filter(|name| !name.is_empty());
        names.map(|name| folder.join(Path::new(OsStr::from_bytes(name)))).collect()
    }
}

fn varies(text: &Template) -> bool {
    text.values().any(|value| matches!(value.bare(), Value::Entry | Value::Column(_) | Value::Task))
}

/// None if that takes more than is known of a task that waits.
fn filled_in(Template(pieces): &Template, task: &Described) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    for piece in pieces {
        match piece {
            Piece::Text(literal) => text.extend_from_slice(literal),
            Piece::Value(value) => {
                let bare = match value.bare() {
                    Value::Task => task.part.array_id(task.index).to_string().into(),
                    Value::Job => task.job.to_string().into(),
                    other => task.part.program.value_in(task.entry.as_deref()?, other)?,
                };
                text.extend(value.filter().map(|filter| filter.apply(&bare)).unwrap_or(bare));
            }
            Piece::Integer(_) | Piece::Export(_) | Piece::Each(_) => return None,
        }
        if text.len() > MAX_PATH_BYTES {
            return None;
        }
    }
    Some(text)
}

/// What the `$NAME` or `${NAME}` at the start of some code stands for, if Berth sets it, and its length.
fn variable(code: &[u8], program: &Program) -> Option<(Template, usize)> {
    let rest = code.strip_prefix(b"$")?;
    let braces = usize::from(rest.starts_with(b"{"));
    let length =
        rest[braces..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_').count();
    let name = &rest[braces..braces + length];
    let value = match program.environment.iter().rfind(|(known, _)| known[..] == *name) {
        _ if braces == 1 && rest.get(1 + length) != Some(&b'}') => return None,
        Some((_, value)) => value.clone(),
        None if name == b"BERTH_ENTRY" => Template::value(Value::Entry),
        None if name == b"BERTH_TASK" => Template::value(Value::Task),
        None => return None,
    };
    Some((value, 1 + length + 2 * braces))
}

/// Roughly as a shell would part them, and also at the `=` of an option. Where output goes is left out.
fn words(Template(pieces): &Template, program: &Program) -> Vec<Template> {
    let (mut words, mut word, mut is_written) = (Vec::new(), Template::default(), false);
    for piece in pieces.iter().chain([&Piece::Text(b" ".to_vec().into())]) {
        let mut text = match piece {
            Piece::Text(text) => &text[..],
            Piece::Export(_) => continue,
            other => {
                word.0.push(other.clone());
                continue;
            }
        };
        while let [byte, rest @ ..] = text {
            if let Some((Template(value), length)) = variable(text, program) {
                word.extend(value);
                text = &text[length..];
                continue;
            } else if b" \t\n;|&<>()`=,".contains(byte) {
                if !word.0.is_empty() {
                    let ended = std::mem::take(&mut word);
                    words.extend((!std::mem::take(&mut is_written)).then_some(ended));
                }
                is_written |= *byte == b'>';
            } else if !b"'\"".contains(byte) {
                word.push_text(&[*byte]);
            }
            text = rest;
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use berth_core::job::{Array, Plan, Step};
    use berth_core::{JobId, StepId};

    use super::*;

    /// `{task}` and `{}` are the only placeholders.
    fn template(text: &str) -> Template {
        let mut template = Template::default();
        for (position, piece) in text.split(['{', '}']).enumerate() {
            match piece {
                _ if position % 2 == 0 => template.push_text(piece.as_bytes()),
                "task" => template.0.push(Piece::Value(Value::Task)),
                "" => template.0.push(Piece::Value(Value::Entry)),
                name => template.push_text(format!("{{{name}}}").as_bytes()),
            }
        }
        template.0.retain(|piece| *piece != Piece::Text(Vec::new().into()));
        template
    }

    /// Of task 1, which has run, as tasks 2 to 4 show. In the entry, N stands for the task.
    fn input_bytes(command: &[&str], entry: Option<&str>, change: fn(&mut Program)) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: String, bytes| std::fs::write(folder.path().join(name), vec![0; bytes]).unwrap();
        for task in 1..=4 {
            std::fs::create_dir(folder.path().join(format!("run{task}"))).unwrap();
            write(format!("{task}.a"), 1);
            write(format!("{task} b"), 10);
            write(format!("run{task}/mesh"), 100);
        }
        write("1.out".into(), 1000);
        let mut program = Program::new(command.iter().map(|word| template(word)).collect());
        change(&mut program);
        let plan = Plan { entry_bytes: entry.map(|_| 99), ..Plan::new(0..4) };
        let head = Step { name: None, array: Array::consecutive(1, 4), plan, program, product: None };
        let tasks = Vec::from_iter((0..4).map(|index| {
            let entry = entry.map(|entry| entry.replace('N', &(index + 1).to_string()).into());
            Described { job: JobId(1), part: Arc::new(head.clone()), index, entry }
        }));
        let (id, folder) =
            (StepId { job: JobId(1), position: 0 }, folder.path().as_os_str().as_bytes().to_vec());
        let inputs = Inputs::candidates(&Subject { id, head, folder: folder.into() });
        inputs.existing_for(&tasks[1..]).bytes_of(&tasks[..1])[0]
    }

    #[test]
    fn every_file_that_a_task_names_counts_once_and_no_output_does() {
        let plain = |command: &[&str], entry| input_bytes(command, entry, |_| {});
        assert_eq!(plain(&["sim", "--in={task}.a", "{task} b", "{task}.out", "run{task}"], None), Some(11));
        assert_eq!(plain(&["sim", "{task}.out", "1.a"], None), None);
        assert_eq!(plain(&["sim", "{}", "--in={}"], Some("N b")), Some(10));
        assert_eq!(plain(&["sh", "-c", "sim <\"${BERTH_ENTRY}\".a >run{task}/mesh"], Some("N")), Some(1));
        assert_eq!(plain(&["sh", "-c", "{}"], Some("sim 'N.a' N.out runN/mesh")), Some(101));
        assert_eq!(
            input_bytes(&["sim"], None, |program| program.stdin = Some(template("{task} b"))),
            Some(10)
        );
        assert_eq!(
            input_bytes(&["sim", "mesh"], None, |program| program.cwd = Some(template("run{task}"))),
            Some(100)
        );
        assert_eq!(
            input_bytes(&["sim", "{}"], Some("N.a\0N b"), |program| program.batch = Some(2)),
            Some(11)
        );
    }
}
