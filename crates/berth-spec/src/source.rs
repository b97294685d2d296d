//! Reading a step's source of tasks into the spool.

use std::ops::Range;

use berth_core::job::{Array, FIELD_SEPARATOR, Factor, MAX_TASKS, Plan, Product, Program, Step};
use bstr::ByteSlice;
use xxhash_rust::xxh3::Xxh3Default;

use crate::error::{Result, refuse};
use crate::input::{Input, MAX_ENTRY_BYTES};
use crate::lines::Lines;
use crate::options::Inputs;
use crate::placeholders::Written;
use crate::spool::{Spool, Stored};
use crate::submitter::Submitter;
use crate::table::{Table, is_number};
use crate::{paths, sweep};

/// By what a task is known when its job is given again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Identity {
    /// It is its step's only one.
    #[default]
    Step,
    Id,
    Entry,
}

#[derive(Clone, Default)]
pub struct Tasks {
    /// Of their source, for messages.
    pub name: String,
    pub identity: Identity,
    pub array: Array,
    /// The length of the longest entry, and of each column's longest field.
    pub entry_bytes: Option<u64>,
    pub field_bytes: Vec<usize>,
    pub columns: Vec<Vec<u8>>,
    pub delimiter: u8,
    /// These two as in [`Program`].
    pub swept: u32,
    pub batch: Option<u32>,
    pub product: Option<Product>,
    /// Whether the first column has the ids of an array that is swept over.
    pub has_id_column: bool,
}

impl Tasks {
    /// A step of these tasks, which get the indexes from `first` on.
    pub fn step(&self, first: u64, plan: Plan, program: Program) -> Step {
        let Self { delimiter, swept, batch, entry_bytes, .. } = *self;
        let columns = self.columns.iter().cloned().map(Into::into).collect();
        Step {
            name: None,
            array: self.array.clone(),
            plan: Plan { indexes: first..first + self.array.len(), entry_bytes, ..plan },
            program: Program { columns, delimiter, swept, batch, ..program },
            product: self.product.clone().map(|product| Product { origin: first, ..product }),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub inputs: &'a Inputs,
    pub batch: Option<u32>,
    pub written: &'a Written,
    pub submitter: &'a Submitter,
}

impl Reader<'_> {
    /// The tasks get the indexes from `first` on.
    pub fn read(&self, first: u64, spool: &mut Spool) -> Result<Tasks> {
        let Inputs { source, sweep, no_header, .. } = self.inputs;
        if *no_header && source.table.is_none() {
            self.submitter.warn("--no-header does nothing without --table");
        }
        let tasks = self.entries(first, spool)?;
        if self.batch.is_some()
            && (tasks.entry_bytes.is_none() || source.table.is_some() || source.commands.is_some())
        {
            refuse!("--batch is for the entries of --each-line and --each-file");
        }
        if sweep.is_empty() { Ok(tasks) } else { self.multiply(tasks, first, spool) }
    }

    fn entries(&self, first: u64, spool: &mut Spool) -> Result<Tasks> {
        let (Self { inputs, batch, written, submitter }, source) = (*self, &self.inputs.source);
        let identity = if source.array.is_some() { Identity::Id } else { Identity::Step };
        let (array, delimiter) = (
            source.array.clone().unwrap_or(Array::consecutive(1, 1)),
            if batch.is_some() { b' ' } else { b',' },
        );
        let (mut tasks, mut count) =
            (Tasks { name: "the list".into(), identity, array, delimiter, batch, ..Tasks::default() }, 0);
        let mut take = |entry: &[u8]| {
            if entry.len() > MAX_ENTRY_BYTES {
                refuse!("entry {} is longer than the limit of {MAX_ENTRY_BYTES} bytes", count + 1);
            }
            tasks.entry_bytes = tasks.entry_bytes.max(Some(entry.len() as u64));
            count += 1;
            spool.push(first + count - 1, entry)
        };
        if let Some(entries) = &source.listed {
            entries.iter().try_for_each(|entry| take(entry))?
        } else if let Some(mut lines) = Lines::open(inputs, batch, false, submitter)? {
            while let Some(entry) = lines.next(submitter)? {
                take(&entry)?;
            }
            tasks.name = lines.name;
        } else if let Some(path) = &source.table {
            let input = Input::open(&paths::of_file(path, submitter)?)?;
            // The names of factors say nothing about the table.
            let is_swept = |name: &Vec<u8>| {
                inputs
                    .sweep
                    .iter()
                    .any(|sweep| sweep.as_encoded_bytes().starts_with(&[name, &b"="[..]].concat()))
            };
            let written = &Written {
                names: written.names.iter().filter(|name| !is_swept(name)).cloned().collect(),
                ..written.clone()
            };
            tasks.name = input.name.clone();
            let table = Table::open(input, &written.names, !inputs.no_header, submitter)?;
            check_header(&table, &tasks.name, written, submitter)?;
            (tasks.columns, tasks.delimiter) = (table.columns.clone(), table.delimiter);
            tasks.field_bytes.resize(tasks.columns.len(), 0);
            table.each_row(|row| {
                let fields = tasks.field_bytes.iter_mut().zip(row.split(|byte| *byte == FIELD_SEPARATOR));
                fields.for_each(|(most, field)| *most = field.len().max(*most));
                take(row)
            })?;
        } else {
            return Ok(tasks);
        }
        if count == 0 {
            refuse!(
                "{} has no {}, so there is nothing to run",
                tasks.name,
                if source.table.is_some() { "rows below its header" } else { "entries" }
            );
        }
        Ok(Tasks { array: Array::consecutive(1, count), identity: Identity::Entry, ..tasks })
    }

    /// The other source, if there is one, is the first factor.
    fn multiply(&self, mut tasks: Tasks, first: u64, spool: &mut Spool) -> Result<Tasks> {
        let mut factors = Vec::new();
        match tasks.identity {
            Identity::Step => tasks.name = "the sweep".into(),
            // Its ids stay `{task}`, as seeds often are.
            Identity::Id => {
                factors.push(Factor::Numbers(tasks.array.clone(), 0));
                (tasks.name, tasks.columns, tasks.has_id_column) =
                    ("the sweep".into(), vec![b"task".into()], true);
            }
            Identity::Entry => {
                factors.push(Factor::Stored(first..first + tasks.array.len()));
                tasks.columns.resize(tasks.columns.len().max(1), Vec::new());
                tasks.swept = self.inputs.sweep.len() as u32;
            }
        }
        tasks.field_bytes.resize(tasks.columns.len(), 0);
        let mut entry_bytes = tasks.entry_bytes.unwrap_or(19) as usize;
        for written in &self.inputs.sweep {
            let sweep = sweep::read(written, spool, self.submitter)?;
            if tasks.columns.contains(&sweep.name) {
                refuse!(
                    "--sweep {0}: there is a {{{0}}} already; list all its values in one place",
                    sweep.name.as_bstr()
                );
            }
            entry_bytes += sweep.bytes + 1;
            tasks.columns.push(sweep.name);
            tasks.field_bytes.push(sweep.bytes);
            factors.push(sweep.factor);
        }
        let product =
            Product { origin: first, digest: Some(digest(&factors, spool)?), factors, order: Vec::new() };
        match product.count() {
            None => refuse!("the sweep has more combinations than the {MAX_TASKS} tasks that a job can have"),
            _ if entry_bytes > MAX_ENTRY_BYTES => refuse!(
                "the longest combination of the sweep is longer than the limit of {MAX_ENTRY_BYTES} bytes"
            ),
            Some(count) => {
                let (array, entry_bytes) = (Array::consecutive(1, count), Some(entry_bytes as u64));
                Ok(Tasks { identity: Identity::Entry, array, entry_bytes, product: Some(product), ..tasks })
            }
        }
    }
}

/// In runs that are small enough to be in memory.
pub fn runs(indexes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    indexes.clone().step_by(256).map(move |start| start..indexes.end.min(start + 256))
}

/// It is stored, so what goes into it must not change.
fn digest(factors: &[Factor], spool: &mut Spool) -> Result<u64> {
    let mut hash = Xxh3Default::new();
    for factor in factors {
        hash.update(&factor.count().to_le_bytes());
        match factor {
            Factor::Numbers(..) => hash.update(&berth_core::encode(factor)),
            Factor::Stored(indexes) => runs(indexes.clone()).try_for_each(|run| {
                spool.stored(run).map(|values| hash.update(&berth_core::encode(&values.moved_to(0))))
            })?,
        }
    }
    Ok(hash.digest())
}

/// A command that names a column vouches for the header. Otherwise, the first row may be data.
fn check_header(table: &Table, name: &str, written: &Written, submitter: &Submitter) -> Result<()> {
    let list = |names: &[Vec<u8>]| {
        let braced =
            names.iter().take(12).map(|name| format!("{{{}}}", name[..name.len().min(60)].as_bstr()));
        braced.collect::<Vec<_>>().join(", ")
    };
    let is_named = written.names.iter().any(|name| table.columns.contains(name));
    if let Some(unknown) = written.unknown_words().next().filter(|_| !is_named && !written.uses_entry) {
        let advice = if table.header.is_some() { "--no-header numbers the columns, and " } else { "" };
        refuse!(
            "{name} has no column {{{}}}, but only {}; {advice}--no-placeholders keeps all braces as text",
            unknown.as_bstr(),
            list(&table.columns)
        );
    }
    let Some(header) = &table.header else { return Ok(()) };
    let (line, text) = (header.line, header.joined(table.delimiter));
    let text = text[..text.len().min(100)].as_bstr();
    match (is_named, table.columns.iter().all(|column| is_number(column))) {
        (false, true) => refuse!(
            "{name} line {line} (`{text}`) looks like data and not like a header; add --no-header, or name a column in the command"
        ),
        (true, false) => {}
        _ => submitter.warn(format!("{name} line {line} (`{text}`) is taken as the header, and makes no task; if it is data, add --no-header")),
    }
    Ok(())
}
