//! From a view and its data to a screen: the frame here, and a module for each kind of page.

mod canvas;
mod chart;
mod cpus;
mod dialog;
mod jobs;
mod overview;
mod styles;
mod worker;
mod workers;

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use self::canvas::Canvas;
use self::styles::{ACCENT, BAD, GOOD, GREY, WARNING};
use super::data::Data;
use super::page::Page;
use super::view::View;
use crate::commands::affinity;
use crate::show;

const TABS: [&str; 3] = ["Overview", "Jobs", "Workers"];

const HELP: &str = "\
1 2 3, Tab     the overview, jobs, workers
↑ ↓, k j       select; also Page Up, Page Down, Home and End
Enter, Esc     open what is selected; go back
a              the affinity map of what is shown
q              quit

To change the selected job or task
x              cancel it, after a y
h, u           hold it; release it
r, R           retry it; with options, such as --mem 8G
m              modify its job, with the options of `berth job set`

In a job or a task
s              only running, failed, waiting or succeeded tasks
e              stderr or stdout
w              the task's CPUs on its worker

In a worker
c              assigned, managed or all CPUs
f              only the selected task's job, then only that task
← →            back and forth in time

CPUs
▁▃▅█           assigned to a task, by load
░▒▓            managed by the worker, but free
·+#            on the node, but not managed by this worker";

/// `trouble` is why the data is old.
pub fn frame(buffer: &mut Buffer, view: &mut View, data: &Data, trouble: Option<&str>) {
    let area = buffer.area.inner(Margin::new(1, 0));
    let mut canvas = Canvas::new(buffer, area);
    header(&mut canvas, view, data);
    canvas.line(trouble.map(|why| Line::from(show::safe(why)).fg(BAD).bold()).unwrap_or_default());
    view.settle(data);
    let question = view.dialog.question().map(|question| dialog::question(question, data, canvas.width()));
    canvas.last_lines(question.map_or_else(|| keys(view.page()), |question| vec![question]));
    view.dialog.status().into_iter().for_each(|status| dialog::status(&mut canvas, status));
    match view.page() {
        page if !page.is_like(data.page) || data.now_ms == 0 => canvas.line("…"),
        Page::Overview => overview::draw(&mut canvas, view, data),
        Page::Jobs => jobs::list(&mut canvas, view, data),
        Page::Tasks { job, state, .. } => jobs::tasks(&mut canvas, view, data, job, state),
        Page::Task { job, stream, .. } => jobs::task(&mut canvas, view, data, job, stream),
        Page::Workers => workers::draw(&mut canvas, view, data),
        Page::Worker(node) => worker::draw(&mut canvas, view, data, node),
        Page::Affinity { .. } if data.hosts.is_empty() => canvas.line("No such task is running."),
        Page::Affinity { .. } => scrolled(&mut canvas, view, &affinity::page(&data.hosts, area.width.into())),
        Page::Help => scrolled(&mut canvas, view, HELP),
    }
}

fn header(canvas: &mut Canvas, view: &View, data: &Data) {
    let mut left = Line::from("berth ".fg(ACCENT).bold());
    for (position, name) in TABS.into_iter().enumerate() {
        let tab = Span::from(format!(" {} {name} ", position + 1));
        left.extend([
            " ".into(),
            if position == view.tab() { tab.fg(ACCENT).reversed().bold() } else { tab },
        ]);
    }
    let state = match data.is_live {
        _ if data.now_ms == 0 => Span::default(),
        true => " ● live".fg(GOOD),
        false => " ○ no server".fg(WARNING),
    };
    // The end of a path tells more than its start.
    let room = canvas.width().saturating_sub(left.width() + state.width() + 3);
    let skipped = data.folder.chars().count().saturating_sub(room);
    let folder = format!(
        "{}{}",
        if skipped > 0 { "…" } else { "" },
        String::from_iter(data.folder.chars().skip(skipped))
    );
    canvas.ends(left, Line::from(vec![folder.fg(GREY), state]));
}

fn keys(page: Page) -> Vec<Line<'static>> {
    let own: &[(&str, &str)] = match page {
        Page::Overview => &[("↑↓", "findings"), ("enter", "open"), ("tab", "next page")],
        Page::Jobs | Page::Workers => &[("↑↓", "select"), ("enter", "open"), ("tab", "next page")],
        Page::Tasks { .. } => {
            &[("enter", "output"), ("s", "state"), ("w", "worker"), ("a", "affinity"), ("esc", "back")]
        }
        Page::Task { .. } => &[("e", "stderr/stdout"), ("w", "worker"), ("a", "affinity"), ("esc", "back")],
        Page::Worker(_) => &[
            ("c", "CPUs"),
            ("f", "narrow"),
            ("a", "affinity"),
            ("←→", "time"),
            ("enter", "task"),
            ("esc", "back"),
        ],
        Page::Affinity { .. } | Page::Help => &[("↑↓", "scroll"), ("esc", "back")],
    };
    let line = |keys: &[(&'static str, &str)]| {
        Line::from_iter(
            keys.iter().flat_map(|(key, what)| [key.fg(ACCENT).bold(), format!(" {what}  ").fg(GREY)]),
        )
    };
    let changes = [
        ("x", "cancel"),
        ("h", "hold"),
        ("u", "release"),
        ("r", "retry"),
        ("R", "retry with"),
        ("m", "modify job"),
    ];
    let changes = matches!(page, Page::Jobs | Page::Tasks { .. } | Page::Task { .. }).then(|| line(&changes));
    changes.into_iter().chain([line(&[own, &[("?", "help"), ("q", "quit")]].concat())]).collect()
}

fn scrolled(canvas: &mut Canvas, view: &mut View, text: &str) {
    let first = view.row_among(text.lines().count().saturating_sub(canvas.height()) + 1);
    text.lines().skip(first).for_each(|line| canvas.line(line));
}

/// The lines of a screen, without their styles.
pub fn text(buffer: &Buffer) -> Vec<String> {
    let line = |row: Rect| {
        let (mut line, mut x) = (String::new(), 0);
        while x < row.width {
            let symbol = buffer[(x, row.y)].symbol();
            line += symbol;
            x += Span::raw(symbol).width().max(1) as u16;
        }
        line.trim_end().to_owned()
    };
    buffer.area.rows().map(line).collect()
}
