//! `berth results`

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use berth_client::TaskFilter;
use berth_client::json::Row;
use berth_wire::api::Extra;
use clap::Args;

use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::{FilterOptions, TaskRef};
use crate::show::{self, JsonArray, Table};

/// Rows that are printed at once, and that stay in memory while the columns are not yet known.
const PAGE_ROWS: usize = 2_000;
const HELD_BYTES: usize = 16 << 20;
/// So many flawed results are told one by one.
const FLAWS_NAMED: u64 = 5;

#[derive(Args)]
pub struct Results {
    /// A job; in a workflow also one step, as in 1.NAME
    #[arg(value_name = "JOB[.TASKS]", default_value = "last")]
    what: TaskRef,
    #[command(flatten)]
    filter: FilterOptions,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

impl Results {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if self.csv && global.json {
            refuse!("give only one of --csv and --json");
        }
        let (folder, filter) = (&mut global.open()?, &TaskFilter::from(self.filter));
        let (job, among) = folder.resolve(&self.what)?;
        folder.check_filter(&[job.id], filter)?;
        let (mut array, mut sheet, mut flaws) = (JsonArray::default(), Sheet::new(), 0);
        for page in folder.task_pages(job.id, &among, filter, Some(Extra::Results)) {
            let rows = Vec::from_iter(page?.iter().map(|task| Row::of(job.id, task)));
            for (number, flaw) in rows.iter().filter_map(|row| Some((row.task, row.result_error.as_ref()?))) {
                flaws += 1;
                (flaws <= FLAWS_NAMED).then(|| {
                    show::warning(&format!("the result of task {}.{number} is left out: {flaw}", job.id))
                });
            }
            if global.json {
                array.extend(rows)?
            } else {
                rows.into_iter().try_for_each(|row| sheet.add(row))?
            }
        }
        (flaws > FLAWS_NAMED).then(|| {
            show::warning(&format!("so are {} more; each row says why", show::number(flaws - FLAWS_NAMED)))
        });
        if global.json { array.finish() } else { sheet.print(self.csv) }.map(|()| SUCCESS)
    }
}

/// In the order in which columns stand.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Group {
    Identity,
    Parameter,
    Result,
    Fate,
}

/// Rows, until all their columns are known.
struct Sheet {
    /// Each with its number, by when it was first seen.
    columns: HashMap<(Group, String), usize>,
    /// A line of JSON for each: its cells by their columns' numbers.
    rows: BufWriter<tempfile::SpooledTempFile>,
}

impl Sheet {
    fn new() -> Self {
        Self { columns: HashMap::new(), rows: BufWriter::new(tempfile::SpooledTempFile::new(HELD_BYTES)) }
    }

    fn add(
        &mut self,
        Row { task, name, state, params, result, result_error, wall_s, cpu_s, .. }: Row,
    ) -> Result<()> {
        let seconds = |time: Option<f64>| Some(time.map(|time| format!("{time:.3}")).unwrap_or_default());
        let own = [
            (Group::Identity, "task", Some(task.to_string())),
            (Group::Identity, "name", name),
            (Group::Fate, "state", Some(state.into())),
            (Group::Fate, "wall_s", seconds(wall_s)),
            (Group::Fate, "cpu_s", seconds(cpu_s)),
            (Group::Fate, "result_error", result_error),
        ];
        let text = |json: &str| {
            if json == "null" {
                String::new()
            } else {
                serde_json::from_str(json).unwrap_or_else(|_| json.to_owned())
            }
        };
        let cells = (own.into_iter().filter_map(|(group, name, cell)| Some((group, name.to_owned(), cell?))))
            .chain(params.0.into_iter().map(|(name, value)| (Group::Parameter, name, value)))
            .chain(result.0.into_iter().map(|(name, value)| (Group::Result, name, text(value.get()))));
        let number = |(group, name, cell)| {
            let next = self.columns.len();
            (*self.columns.entry((group, name)).or_insert(next), cell)
        };
        serde_json::to_writer(&mut self.rows, &Vec::from_iter(cells.map(number))).map_err(io::Error::from)?;
        Ok(self.rows.write_all(b"\n")?)
    }

    /// Each column's heading and number. A name that is taken gets its group's before it.
    fn headings(&self) -> Vec<(String, usize)> {
        let mut columns =
            Vec::from_iter(self.columns.iter().map(|((group, name), number)| (*group, *number, name)));
        columns.sort();
        let has = |group: Group, name: &String| self.columns.contains_key(&(group, name.clone()));
        let heading = |(group, number, name): (Group, usize, &String)| match (
            group,
            has(Group::Identity, name) || has(Group::Fate, name),
        ) {
            (Group::Parameter, true) => (format!("params.{name}"), number),
            (Group::Result, is_taken) if is_taken || has(Group::Parameter, name) => {
                (format!("result.{name}"), number)
            }
            _ => (name.clone(), number),
        };
        columns.into_iter().map(heading).collect()
    }

    fn print(self, csv: bool) -> Result<()> {
        let (headings, numbers): (Vec<_>, Vec<_>) = self.headings().into_iter().unzip();
        let mut file = self.rows.into_inner().map_err(io::IntoInnerError::into_error)?;
        file.rewind()?;
        let shown = Vec::from_iter(headings.iter().map(show::safe));
        let (mut table, mut lines) = (
            Table::new(&Vec::from_iter(shown.iter().map(String::as_str))),
            BufReader::new(file).lines().peekable(),
        );
        match lines.peek() {
            // Whatever reads CSV needs a header.
            None if csv => show::spreadsheet::print_rows([["task", "state", "wall_s", "cpu_s"]
                .map(String::from)
                .into()])?,
            None => show::say("no such tasks"),
            Some(_) if csv => show::spreadsheet::print_rows([headings])?,
            Some(_) => {}
        }
        while lines.peek().is_some() {
            let row = |line: io::Result<String>| {
                let mut cells: HashMap<usize, String> =
                    serde_json::from_str::<Vec<_>>(&line?)?.into_iter().collect();
                Ok(Vec::from_iter(numbers.iter().map(|number| cells.remove(number).unwrap_or_default())))
            };
            match lines.by_ref().take(PAGE_ROWS).map(row).collect::<io::Result<Vec<_>>>()? {
                rows if csv => show::spreadsheet::print_rows(rows)?,
                rows => table.print(rows.iter().map(|row| row.iter().map(show::safe).collect()).collect())?,
            }
        }
        Ok(())
    }
}
