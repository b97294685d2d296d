//! One step, from a command, its options and its source of tasks.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use berth_core::job::{Array, MAX_COMMAND_BYTES, Pattern, Plan, Product, Program, Step, Template, Value};
use berth_core::time::Timing;
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::options::TaskOptions;
use crate::outputs::{check_copies, check_files_differ, check_own_files};
use crate::parts::{self, Leaders};
use crate::placeholders::{Placeholders, Written};
use crate::source::{Identity, Reader, Tasks};
use crate::spool::Spool;
use crate::submitter::Submitter;
use crate::templates::{TemplateFile, Texts};
use crate::{habits, parameters, program, site};

/// What the steps of a job add to as they are made.
#[derive(Default)]
pub struct Making {
    pub steps: Vec<Step>,
    pub wholes: Vec<Whole>,
    pub entries: Spool,
    pub texts: Texts,
}

/// A step as the user has given it.
pub struct Whole {
    /// The positions of its parts.
    pub parts: Range<usize>,
    pub identity: Identity,
}

/// Where a step's tasks come from.
pub enum Origin {
    Options,
    /// Those of its leaders.
    Inherited(Tasks),
    /// They will be added to the open job.
    Later,
}

impl Tasks {
    /// Those of steps in the same job, for a step that follows them. Their ids must ascend.
    pub fn like(leaders: &[Step], identity: Identity) -> Self {
        let (Step { program, product, plan, .. }, mut array) = (&leaders[0], Array::default());
        leaders
            .iter()
            .flat_map(|step| step.array.stretches(0..u64::MAX))
            .for_each(|stretch| array.push(stretch));
        let stored = || Product::of_stored(0, plan.indexes.start..plan.indexes.start + array.len());
        let entry_bytes = leaders.iter().map(|step| step.plan.entry_bytes).max().flatten();
        Self {
            name: "the entries".into(),
            product: entry_bytes.map(|_| product.clone().unwrap_or_else(stored)),
            columns: program.columns.iter().map(|name| name.to_vec()).collect(),
            has_id_column: program.environment.contains(&id_variable()),
            field_bytes: Vec::new(),
            delimiter: program.delimiter,
            swept: program.swept,
            batch: program.batch,
            identity,
            entry_bytes,
            array,
        }
    }

    /// None yet. Every word in braces will be a column.
    fn to_come(options: &TaskOptions, written: &Written, has_lines: bool) -> Self {
        let swept = options
            .inputs
            .sweep
            .iter()
            .filter_map(|sweep| Some(sweep.as_bytes().split_once_str("=")?.0.to_vec()));
        let mut columns = Vec::from_iter(swept);
        if !has_lines {
            columns.extend(written.unknown_words().filter(|word| !word.contains(&b' ')).cloned());
        }
        let is_swept = !columns.is_empty() && (has_lines || written.uses_entry || options.batch.is_some());
        let swept = if is_swept { columns.len() as u32 } else { 0 };
        columns.splice(..0, is_swept.then(Vec::new));
        let delimiter = if options.batch.is_some() { b' ' } else { b',' };
        Self {
            identity: Identity::Entry,
            entry_bytes: Some(0),
            columns,
            swept,
            delimiter,
            batch: options.batch,
            ..Self::default()
        }
    }
}

fn id_variable() -> (berth_core::Bytes, Template) {
    (b"BERTH_TASK".to_vec().into(), Template::value(Value::Column(0)))
}

pub struct Builder<'a> {
    pub options: &'a TaskOptions,
    pub command: &'a [OsString],
    pub leaders: &'a [Leaders<'a>],
    pub is_streamed: bool,
    pub submitter: &'a Submitter,
}

/// The parts of a step, and what further tasks would be made from.
pub struct Built {
    pub parts: Vec<Step>,
    pub identity: Identity,
    pub pattern: Pattern,
}

impl Builder<'_> {
    /// Its tasks get the indexes from `first` on.
    pub fn build(&self, origin: Origin, first: u64, entries: &mut Spool, texts: &mut Texts) -> Result<Built> {
        let Self { options, command, submitter, .. } = *self;
        let shell = program::shell_program(options, submitter)?;
        let words: Vec<&[u8]> = match (command, &options.shell, &options.inputs.source.commands) {
            ([], None, None) => refuse!(
                "there is no command; give one after --, as in `berth run --array 1-4 -- echo {{task}}`"
            ),
            ([], Some(code), None) => vec![shell.as_bytes(), b"-c", code.as_bytes()],
            ([], None, Some(_)) => vec![shell.as_bytes(), b"-c"],
            (_, None, None) => command.iter().map(|word| word.as_bytes()).collect(),
            _ => refuse!("give only one of a command, --shell and --commands"),
        };
        let (files, varying) = (
            options
                .template
                .iter()
                .map(|file| TemplateFile::read(file, submitter))
                .collect::<Result<Vec<_>>>()?,
            options.terms.varying(),
        );
        let [stdout, stderr] = [&options.stdout, &options.stderr].map(|path| match path {
            Some(path) if options.has_rank_placeholder() => {
                Some(OsString::from_vec(path.as_bytes().replace(program::RANK, "")))
            }
            other => other.clone(),
        });
        let others = [&options.cwd, &options.stdin, &stdout, &stderr, &options.before, &options.then]
            .into_iter()
            .flatten()
            .chain(&options.env)
            .chain(options.site.texts());
        let others =
            others.map(|text| text.as_bytes()).chain(varying.iter().map(|(_, text)| text.as_bytes()));
        let all = Vec::from_iter(
            words
                .iter()
                .copied()
                .chain(others)
                .chain(files.iter().flat_map(|file| [&file.name[..], &file.text])),
        );
        let written = if options.no_placeholders { Written::default() } else { Written::in_texts(&all) };

        let is_open = matches!(origin, Origin::Later);
        let tasks = match origin {
            Origin::Options => {
                Reader { inputs: &options.inputs, batch: options.batch, written: &written, submitter }
                    .read(first, entries)?
            }
            Origin::Inherited(_) if options.batch.is_some() => {
                refuse!("a task that follows another has that one's entries, so it takes no --batch")
            }
            Origin::Inherited(tasks) => tasks,
            Origin::Later => Tasks::to_come(options, &written, self.is_streamed),
        };
        let mut placeholders = if options.no_placeholders {
            Placeholders::none()
        } else {
            Placeholders::new(tasks.entry_bytes.is_some(), &tasks.columns)
        };
        placeholders.is_batch = tasks.batch.is_some();
        placeholders.point_out_slips(&written, submitter)?;
        let mut program = program::build(options, &words, &placeholders, submitter)?;
        site::add_to(
            &mut program,
            options,
            &placeholders,
            (&tasks.columns, tasks.product.as_ref()),
            submitter,
        )?;
        program::check_batch(&program, &placeholders)?;
        program.prefers_bash = command.is_empty() && options.shell_program.is_none();
        program.copies = files
            .iter()
            .map(|file| file.enter(texts, &program, &placeholders, submitter))
            .collect::<Result<_>>()?;
        check_length(&program, &tasks)?;
        let has_entries = tasks.entry_bytes.is_some() && (!is_open || self.is_streamed || written.uses_entry);
        habits::Command {
            options,
            words: &words,
            written: &written,
            program: &program,
            has_entries,
            has_columns: !tasks.columns.is_empty(),
        }
        .point_out(submitter)?;

        let mut whole = tasks.step(
            first,
            Plan {
                timing: Timing {
                    warning: options.warn,
                    is_resumable: options.resumable,
                    ..Timing::default()
                },
                continue_code: options.continue_code,
                ..Plan::new(0..0)
            },
            program,
        );
        options.terms.fixed()?.apply(&mut whole);
        parts::check_terms(&whole)?;
        parameters::set(&mut whole.program, submitter);
        whole.program.environment.splice(..0, tasks.has_id_column.then(id_variable));
        if tasks.array.len() > 1 || is_open {
            check_own_files(&whole.program)?;
            check_files_differ(&whole, entries)?;
        }
        check_copies(&whole, &files, entries)?;
        let varying = varying
            .into_iter()
            .map(|(name, text)| request(name, &text, &placeholders))
            .collect::<Result<Vec<_>>>()?;
        let highest_id = tasks.array.last().map(|id| Array::consecutive(id, 1)).unwrap_or_default();
        let pattern = Pattern {
            step: Step { array: highest_id, product: None, ..whole.clone() },
            varying,
            is_streamed: self.is_streamed,
        };
        let mut parts = if is_open {
            Vec::new()
        } else {
            parts::by_requests(whole, &pattern.varying, &tasks.name, entries)?
        };
        for leaders in self.leaders {
            parts = parts::by_leaders(parts, leaders)?;
            let theirs: u64 = leaders.steps.iter().map(|step| step.plan.count()).sum();
            if tasks.identity != Identity::Id && theirs != tasks.array.len() {
                submitter.warn(format!(
                    "{} has {theirs} tasks, and only the first {} are followed",
                    leaders.name,
                    tasks.array.len()
                ));
            }
        }
        Ok(Built { parts, identity: tasks.identity, pattern })
    }
}

/// Only an entry is known before anything starts.
fn request(name: &str, text: &str, placeholders: &Placeholders) -> Result<(String, Template)> {
    let template = placeholders.template(text.as_bytes());
    let is_of_entry = |value: Value| matches!(value.bare(), Value::Entry | Value::Column(_));
    if text.contains('{') && (template.as_literal().is_some() || !template.values().all(is_of_entry)) {
        refuse!(
            "--{name} {text}: a request can have only the placeholders of a table, a sweep or a line, and this is none of the job's"
        );
    }
    Ok((name.into(), template))
}

fn check_length(program: &Program, tasks: &Tasks) -> Result<()> {
    let bytes = |value: Value| match value.bare() {
        Value::Entry => tasks.entry_bytes.unwrap_or(0) as usize,
        Value::Column(column) => tasks.field_bytes.get(column as usize).copied().unwrap_or(0),
        _ => 0,
    };
    if program.templates().flat_map(Template::values).map(bytes).sum::<usize>() > MAX_COMMAND_BYTES {
        refuse!(
            "with its longest entry filled in, the command would be longer than the limit of {} MiB",
            MAX_COMMAND_BYTES >> 20
        );
    }
    Ok(())
}
