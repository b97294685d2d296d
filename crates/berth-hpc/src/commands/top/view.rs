//! Where the user is, and where each key leads.

use berth_core::State;
use berth_core::protocol::Stream;
use berth_core::watch::{Focus, TaskUse};
use ratatui::crossterm::event::KeyCode;

use super::data::Data;
use super::dialog::Dialog;
use super::order::Order;
use super::page::{Class, Node, Page};
use super::selection::Selection;

/// The rows that Page Up and Page Down move.
const LEAP: isize = 10;
/// How many pages Esc can go back.
const MOST_STEPS: usize = 64;
/// What `s` goes through in a list of tasks.
const FILTERS: [Option<State>; 5] =
    [None, Some(State::Running), Some(State::Failed), Some(State::Waiting), Some(State::Succeeded)];

struct Place {
    page: Page,
    /// The selected row of a list, or how far a text is scrolled.
    row: usize,
    selection: Selection,
}

impl Place {
    fn new(page: Page) -> Self {
        Self { page, row: 0, selection: Selection::default() }
    }
}

pub struct View {
    pub dialog: Dialog,
    here: Place,
    way_back: Vec<Place>,
    /// In a list of tasks, where its earlier parts began.
    earlier_parts: Vec<u64>,
}

impl View {
    pub fn new(page: Page) -> Self {
        Self {
            dialog: Dialog::default(),
            here: Place::new(page),
            way_back: Vec::new(),
            earlier_parts: Vec::new(),
        }
    }

    pub fn page(&self) -> Page {
        self.here.page
    }

    /// Only drawing knows how many rows there are.
    pub fn row_among(&mut self, rows: usize) -> usize {
        self.here.row = self.here.row.min(rows.saturating_sub(1));
        self.here.row
    }

    /// A search among millions of tasks takes several fetches.
    pub fn follow(&mut self, data: &Data) {
        if let (true, Page::Tasks { from, .. }, Some(next)) =
            (data.page == self.here.page && data.tasks.is_empty(), &mut self.here.page, data.more_tasks)
        {
            *from = next;
        }
    }

    /// Before each drawing, so that keys act on what the user has seen.
    pub fn settle(&mut self, data: &Data) {
        let Place { page, row, selection } = &mut self.here;
        if page.is_like(data.page) {
            selection.settle(*page, data, row);
        }
    }

    /// Whoever carries out the order tells [`Dialog::hear`] of the outcome.
    pub fn press(&mut self, key: KeyCode, data: &Data) -> Option<Order> {
        self.dialog.forget_outcome();
        if self.dialog.question().is_some() {
            return self.dialog.answer(key);
        } else if !Dialog::is_own_key(key) {
            self.navigate(key, data);
        } else if self.here.page.is_like(data.page) {
            match self.here.selection.target() {
                Ok(target) => return self.dialog.begin(key, target),
                Err(why) => self.dialog.refuse(why),
            }
        } else {
            self.dialog.refuse("this page is not there yet, so nothing is selected".into());
        }
        None
    }

    fn start_at(&mut self, page: Page) {
        *self = Self { dialog: std::mem::take(&mut self.dialog), ..Self::new(page) };
    }

    fn navigate(&mut self, key: KeyCode, data: &Data) {
        match key {
            KeyCode::Char('1') => self.start_at(Page::Overview),
            KeyCode::Char('2') => self.start_at(Page::Jobs),
            KeyCode::Char('3') => self.start_at(Page::Workers),
            KeyCode::Tab => self.start_at([Page::Jobs, Page::Workers, Page::Overview][self.tab()]),
            KeyCode::Esc | KeyCode::Backspace => self.go_back(),
            KeyCode::Char('?') if self.here.page == Page::Help => self.go_back(),
            KeyCode::Char('?') => self.open(Page::Help),
            KeyCode::Char('a') if matches!(self.here.page, Page::Affinity { .. }) => self.go_back(),
            KeyCode::Char('a') => self.open(self.affinity()),
            // The other keys act on what is shown.
            _ if !self.here.page.is_like(data.page) => {}
            KeyCode::Up | KeyCode::Char('k') => self.step(-1, data),
            KeyCode::Down | KeyCode::Char('j') => self.step(1, data),
            KeyCode::PageUp => self.step(-LEAP, data),
            KeyCode::PageDown => self.step(LEAP, data),
            KeyCode::Home => self.step(-isize::MAX, data),
            KeyCode::End => self.step(isize::MAX, data),
            KeyCode::Enter => self.selected(data).into_iter().for_each(|page| self.open(page)),
            KeyCode::Char('w') => self.worker_of_task(data).into_iter().for_each(|page| self.open(page)),
            _ => self.adjust(key, data),
        }
    }

    /// Under which of the three headings the user is.
    pub fn tab(&self) -> usize {
        match self.way_back.first().unwrap_or(&self.here).page {
            Page::Jobs | Page::Tasks { .. } | Page::Task { .. } => 1,
            Page::Workers | Page::Worker(_) => 2,
            Page::Overview | Page::Affinity { .. } | Page::Help => 0,
        }
    }

    fn open(&mut self, page: Page) {
        self.here.selection.choose();
        self.way_back.drain(..self.way_back.len().saturating_sub(MOST_STEPS));
        self.way_back.push(std::mem::replace(&mut self.here, Place::new(page)));
        self.earlier_parts.retain(|_| !matches!(page, Page::Tasks { .. }));
    }

    fn go_back(&mut self) {
        let above = match self.here.page {
            Page::Task { job, .. } => Page::Tasks { job, state: None, from: 0 },
            Page::Tasks { .. } => Page::Jobs,
            Page::Worker(_) => Page::Workers,
            _ => Page::Overview,
        };
        self.here = self.way_back.pop().unwrap_or(Place::new(above));
    }

    fn step(&mut self, rows: isize, data: &Data) {
        let Place { page, row, selection } = &mut self.here;
        *selection = Selection::chosen();
        match page {
            Page::Tasks { from, .. } if rows < 0 && *row == 0 && *from > 0 => {
                let earlier = self.earlier_parts.pop();
                (*from, *row) = earlier.map_or((0, 0), |from| (from, usize::MAX));
            }
            Page::Tasks { from, .. } if rows > 0 && *row >= data.tasks.len().saturating_sub(1) => {
                if let Some(next) = data.more_tasks {
                    self.earlier_parts.push(std::mem::replace(from, next));
                    *row = 0;
                }
            }
            // Output is scrolled back from its end.
            Page::Task { .. } => *row = row.saturating_add_signed(-rows),
            _ => *row = row.saturating_add_signed(rows),
        }
    }

    fn task_on_node<'a>(&self, node: Node, data: &'a Data) -> Option<&'a TaskUse> {
        data.classes(node)?.tasks.get(self.here.row).copied()
    }

    fn selected(&self, data: &Data) -> Option<Page> {
        let (row, task) = (self.here.row, |job, index| Page::Task { job, index, stream: Stream::Stdout });
        match self.here.page {
            Page::Overview => data.tallies.get(row).map(|tally| task(tally.job, tally.example.index)),
            Page::Jobs => data.jobs.get(row).map(|job| Page::Tasks { job: job.id, state: None, from: 0 }),
            Page::Tasks { job, .. } => data.tasks.get(row).map(|found| task(job, found.index)),
            Page::Workers => data.workers.get(row).map(|worker| {
                Page::Worker(Node { worker: worker.id, class: Class::default(), focus: None, at_ms: None })
            }),
            Page::Worker(node) => self.task_on_node(node, data).map(|found| task(found.job, found.index)),
            Page::Task { .. } | Page::Affinity { .. } | Page::Help => None,
        }
    }

    /// For a task that has ended, as it was half-way through.
    fn worker_of_task(&self, data: &Data) -> Option<Page> {
        let (job, task) = match self.here.page {
            Page::Tasks { job, .. } => (job, data.tasks.get(self.here.row)?),
            Page::Task { job, .. } => (job, &data.task.as_ref()?.summary),
            _ => return None,
        };
        let last = task.last.as_ref()?;
        let at_ms =
            last.started_ms.zip(last.usage).map(|(started_ms, usage)| started_ms + usage.wall_us / 2000);
        let focus = Some(Focus(job, Some(task.index)));
        Some(Page::Worker(Node { worker: last.worker, class: Class::default(), focus, at_ms }))
    }

    fn affinity(&self) -> Page {
        let (worker, focus) = match self.here.page {
            Page::Worker(node) => (Some(node.worker), node.focus),
            Page::Tasks { job, .. } => (None, Some(Focus(job, None))),
            Page::Task { job, index, .. } => (None, Some(Focus(job, Some(index)))),
            _ => (None, None),
        };
        Page::Affinity { worker, focus }
    }

    /// The keys that change how one page looks.
    fn adjust(&mut self, key: KeyCode, data: &Data) {
        match (key, &mut self.here.page) {
            (KeyCode::Char('s'), Page::Tasks { state, from, .. }) => {
                let position = FILTERS.iter().position(|filter| filter == state).unwrap_or(0);
                (*state, *from, self.here.row) = (FILTERS[(position + 1) % FILTERS.len()], 0, 0);
                self.earlier_parts.clear();
                self.here.selection = Selection::default();
            }
            (KeyCode::Char('e'), Page::Task { stream, .. }) => *stream = Stream::BOTH[1 - *stream as usize],
            (KeyCode::Char('c'), Page::Worker(node)) => {
                node.class = Class::ALL[(node.class as usize + 1) % Class::ALL.len()]
            }
            (KeyCode::Char('f'), &mut Page::Worker(node)) => self.narrow(node, data),
            (KeyCode::Left | KeyCode::Right, Page::Worker(node)) => {
                let points = &data.history.points;
                let later = |at_ms| points.partition_point(|point| point.end_ms < at_ms);
                let position = node.at_ms.map_or(usize::MAX, later).min(points.len().saturating_sub(1));
                let next = position.saturating_add_signed(if key == KeyCode::Left { -1 } else { 1 });
                node.at_ms = points.get(next).filter(|_| next + 1 < points.len()).map(|point| point.end_ms);
            }
            _ => {}
        }
    }

    /// From all tasks to the selected one's job, to itself, and back. It stays selected.
    fn narrow(&mut self, mut node: Node, data: &Data) {
        let task = self.task_on_node(node, data);
        node.focus = match node.focus {
            None => task.map(|task| Focus(task.job, None)),
            Some(Focus(_, None)) => task.map(|task| Focus(task.job, Some(task.index))),
            Some(_) => None,
        };
        let row = data
            .classes(node)
            .and_then(|classes| classes.tasks.iter().position(|other| Some(*other) == task));
        self.here = Place { row: row.unwrap_or(0), ..Place::new(Page::Worker(node)) };
    }
}
