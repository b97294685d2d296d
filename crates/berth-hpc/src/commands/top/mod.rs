//! `berth top`
//!
//! A [`view::View`] is where the user is, and keys change it. [`data`] fetches what its page needs,
//! and [`draw`] makes a screen of the two. Only [`terminal`] knows that there is one. Keys that change a job
//! go through a [`dialog`] and become an [`order`].

mod data;
mod dialog;
mod draw;
mod order;
mod pace;
mod page;
mod selection;
mod terminal;
#[cfg(test)]
mod tests;
mod view;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use berth_core::protocol::Stream;
use berth_core::watch::Focus;
use berth_server::Store;
use clap::Args;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use self::data::Source;
use self::page::{Class, Node, Page};
use self::view::View;
use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::{Selection, TaskRef};
use crate::show;
use berth_client::Folder;
use berth_client::runs;

/// Columns and lines of a frame that goes to no terminal.
const USUAL_SIZE: (u16, u16) = (80, 24);
/// A frame is held in memory, at some 40 bytes a cell.
const LARGEST_SIZE: (u16, u16) = (500, 5000);

#[derive(Args)]
pub struct Top {
    /// Start at this job's tasks or this task's output; with --worker, show only their CPUs
    #[arg(value_name = "JOB[.TASK]")]
    what: Option<TaskRef>,
    /// Start at this worker's CPUs: an id, or `last`
    #[arg(long, value_name = "ID")]
    worker: Option<Selection>,
    /// Which of the worker's CPUs to show
    #[arg(long, value_enum, default_value_t, requires = "worker")]
    cpus: Class,
    /// Print one frame as text, as large as the terminal or as $COLUMNS and $LINES say
    #[arg(long)]
    once: bool,
}

impl Top {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if global.json {
            refuse!("`top` has no JSON form; `berth worker info ID --json` has its figures");
        } else if !(self.once || io::stdout().is_terminal()) {
            refuse!("`top` needs a terminal; --once prints one frame as text");
        }
        let path = find_folder(global)?;
        let mut view = View::new(self.first_page(&mut Folder::glance(path.clone())?)?);
        let mut source = Source::new(path);
        if !self.once {
            return terminal::run(view, source);
        }
        let (data, (columns, lines)) = (source.fetch(view.page())?, frame_size());
        let mut buffer = Buffer::empty(Rect::new(0, 0, columns, lines));
        draw::frame(&mut buffer, &mut view, &data, None);
        // Lines are left empty only to keep the keys at the bottom.
        let mut lines = draw::text(&buffer);
        lines.dedup_by(|line, before| line.is_empty() && before.is_empty());
        show::print(lines.join("\n")).map(|()| SUCCESS)
    }

    fn first_page(&self, folder: &mut Folder) -> Result<Page> {
        let tasks = self.what.as_ref().map(|what| folder.resolve(what)).transpose()?;
        let is_task = self.what.as_ref().is_some_and(|what| what.task.is_some());
        let focus = tasks
            .as_ref()
            .map(|(job, indexes)| Focus(job.id, indexes.first().filter(|_| is_task && indexes.len() == 1)));
        let workers = self.worker.as_ref().map(|which| folder.workers(std::slice::from_ref(which)));
        Ok(match (workers.transpose()?.as_deref(), focus) {
            (Some([worker]), _) => {
                Page::Worker(Node { worker: worker.id, class: self.cpus, focus, at_ms: None })
            }
            (Some(workers), _) => {
                refuse!("--worker names {}; name one", show::count(workers.len() as u64, "worker"))
            }
            (None, Some(Focus(job, Some(index)))) => Page::Task { job, index, stream: Stream::Stdout },
            (None, Some(Focus(job, None))) => {
                Page::Tasks { job, state: None, from: tasks.map_or(0, |(_, indexes)| indexes.span().start) }
            }
            (None, None) => Page::Overview,
        })
    }
}

/// For someone who has only ever used `berth run`, the last run is better than an error.
fn find_folder(global: &Global) -> Result<PathBuf> {
    let path = global.path_in_use()?;
    let is_unused = global.dir.is_none() && path == berth_client::location::home()? && !Store::exists(&path);
    Ok(is_unused.then(|| runs::newest().ok()).flatten().unwrap_or(path))
}

fn frame_size() -> (u16, u16) {
    let variable = |name| std::env::var(name).ok()?.parse::<u16>().ok().filter(|size| *size > 0);
    let (lines, columns) = console::Term::stdout().size_checked().unzip();
    (
        variable("COLUMNS").or(columns).unwrap_or(USUAL_SIZE.0).min(LARGEST_SIZE.0),
        variable("LINES").or(lines).unwrap_or(USUAL_SIZE.1).min(LARGEST_SIZE.1),
    )
}
