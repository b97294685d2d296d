//! Reading a step's source of tasks into the spool.

use berth_core::job::{Array, FIELD_SEPARATOR};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::input::{Input, MAX_ENTRY_BYTES, has_outer_space};
use crate::options::TaskOptions;
use crate::outputs::OutputFiles;
use crate::paths;
use crate::placeholders::Written;
use crate::spool::Spool;
use crate::submitter::Submitter;
use crate::table::{Table, is_number};

pub struct Tasks {
    pub array: Array,
    /// The length of the longest entry, and of each column's longest field.
    pub entry_bytes: Option<u64>,
    pub field_bytes: Vec<usize>,
    pub columns: Vec<Vec<u8>>,
    pub delimiter: u8,
}

/// The tasks get the indexes from `first` on.
pub fn read(
    options: &TaskOptions,
    written: &Written,
    first: u64,
    spool: &mut Spool,
    submitter: &Submitter,
) -> Result<Tasks> {
    let source = &options.source;
    if options.no_header && source.table.is_none() {
        submitter.warn("--no-header does nothing without --table");
    }
    let array = source.array.clone().unwrap_or(Array::consecutive(1, 1));
    let mut tasks =
        Tasks { array, entry_bytes: None, field_bytes: Vec::new(), columns: Vec::new(), delimiter: b',' };
    let (mut name, mut count) = ("the list".to_owned(), 0);
    let mut take = |entry: &[u8]| {
        if entry.len() > MAX_ENTRY_BYTES {
            refuse!("entry {} is longer than the limit of {MAX_ENTRY_BYTES} bytes", count + 1);
        }
        tasks.entry_bytes = tasks.entry_bytes.max(Some(entry.len() as u64));
        count += 1;
        spool.push(first + count - 1, entry)
    };
    let file = source.each_line.as_ref().or(source.commands.as_ref()).or(source.table.as_ref());
    match (file.map(|path| Input::open(&paths::of_file(path, submitter)?)).transpose()?, &source.listed) {
        (None, None) => return Ok(tasks),
        (None, Some(entries)) => entries.iter().try_for_each(|entry| take(entry))?,
        (Some(input), _) if source.table.is_some() => {
            name = input.name.clone();
            let table = Table::open(input, &written.names, !options.no_header, submitter)?;
            check_header(&table, &name, written, submitter)?;
            (tasks.columns, tasks.delimiter) = (table.columns.clone(), table.delimiter);
            tasks.field_bytes.resize(tasks.columns.len(), 0);
            let mut files = OutputFiles::new(options, &table.columns);
            table.each_row(|row| {
                let fields = tasks.field_bytes.iter_mut().zip(row.split(|byte| *byte == FIELD_SEPARATOR));
                fields.for_each(|(most, field)| *most = field.len().max(*most));
                files.add(row).and_then(|()| take(row))
            })?;
        }
        (Some(input), _) => {
            name = input.name.clone();
            lines(input, source.commands.is_some(), submitter, take)?;
        }
    }
    if count == 0 {
        refuse!(
            "{name} has no {}, so there is nothing to run",
            if source.table.is_some() { "rows below its header" } else { "entries" }
        );
    }
    Ok(Tasks { array: Array::consecutive(1, count), ..tasks })
}

fn lines(
    input: Input,
    are_commands: bool,
    submitter: &Submitter,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (name, mut said) = (input.name.clone(), Vec::new());
    input.each_line(|line, number| {
        let oddity = match are_commands {
            true if line.trim_ascii().starts_with(b"#") => return Ok(()),
            true => (line.ends_with(b"\\") && !line.ends_with(b"\\\\"))
                .then_some("ends in a backslash, but each line is a command of its own; join the lines"),
            false if line.starts_with(b"# ") => Some(
                "looks like a comment, but makes a task as every line does; `grep -v '^#'` leaves such out",
            ),
            false => has_outer_space(line).then_some("starts or ends with a space, which its task gets too"),
        };
        if let Some(oddity) = oddity.filter(|oddity| !said.contains(oddity)) {
            submitter.warn(format!("{name} line {number} {oddity}"));
            said.push(oddity);
        }
        take(line)
    })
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
