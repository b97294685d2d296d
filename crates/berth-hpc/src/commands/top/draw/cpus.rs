//! A node's CPUs, class by class, each as large as the room allows.

use berth_core::watch::TaskUse;
use berth_topo::{Cpu, CpuSet};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::canvas::Canvas;
use super::styles::{self, FAINT, GREY, HEIGHTS, WARNING};
use crate::commands::top::page::Class;
use crate::show::count;
use crate::show::cpus::{Classes, percent};

/// The least that a CPU's number, bar, load and task need.
const BAR_COLUMNS: usize = 38;
const NAME_COLUMNS: usize = 16;
/// Single characters stand in groups, so that they can be counted.
const GROUP: usize = 8;
/// A CPU that is not assigned is named as busy from this load on.
const BUSY_PERCENT: u8 = 50;

#[derive(Clone, Copy, PartialEq)]
enum Size {
    /// A bar for each CPU.
    Bars,
    /// A character for each, after its task.
    ByTask,
    /// Only the characters.
    Dense,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Assigned,
    Free,
    Unmanaged,
}

impl Kind {
    fn glyph(self, load: f32, colour: Color) -> Span<'static> {
        let grades: [&[&'static str]; 3] = [&HEIGHTS, &["░", "▒", "▓"], &["·", "+", "#"]];
        styles::graded(grades[self as usize], load).fg(colour)
    }

    fn bar(self, load: f32, colour: Color, width: usize) -> Vec<Span<'static>> {
        let (full, empty) = [("■", "─"), ("▓", "░"), ("#", "·")][self as usize];
        styles::bar(&[(load, full, colour), (1.0, empty, FAINT)], width)
    }
}

pub struct Grid<'a> {
    pub classes: &'a Classes<'a>,
    pub class: Class,
    pub name: &'a dyn Fn(&TaskUse) -> String,
}

impl Grid<'_> {
    /// In about `room` lines. The assigned CPUs come first, and keep their size longest.
    pub fn draw(&self, canvas: &mut Canvas, room: usize) {
        let Classes { assigned, of_others, free, unmanaged, .. } = self.classes;
        let cpus = |cpus: &CpuSet, kind: &str| count(cpus.len() as u64, &format!("{kind}CPU"));
        let others = [
            (Class::Managed, Kind::Assigned, of_others, cpus(of_others, "") + " of other tasks"),
            (Class::Managed, Kind::Free, free, cpus(free, "free ")),
            (Class::All, Kind::Unmanaged, unmanaged, cpus(unmanaged, "more ") + " on this node"),
        ];
        let (shown, hidden): (Vec<_>, Vec<_>) = others
            .into_iter()
            .filter(|(.., cpus, _)| !cpus.is_empty())
            .partition(|(class, ..)| *class <= self.class);
        let first = (Class::Assigned, Kind::Assigned, assigned, cpus(assigned, "assigned "));
        let sections: Vec<_> = [first].into_iter().chain(shown).collect();

        let lay_out = |sizes: [Size; 2]| -> Vec<Vec<Line>> {
            let lines = |(position, (_, kind, cpus, _)): (usize, &(Class, Kind, &CpuSet, String))| {
                self.lines(*kind, cpus, sizes[position.min(1)], canvas.width())
            };
            sections.iter().enumerate().map(lines).collect()
        };
        let room = room.saturating_sub(sections.len() + hidden.len().min(1));
        let bodies = [[Size::Bars; 2], [Size::Bars, Size::Dense], [Size::ByTask, Size::Dense]]
            .into_iter()
            .map(lay_out)
            .find(|bodies| bodies.iter().map(Vec::len).sum::<usize>() <= room)
            .unwrap_or_else(|| lay_out([Size::Dense; 2]));

        for ((_, kind, cpus, title), body) in sections.into_iter().zip(bodies) {
            let title = if kind == Kind::Assigned { title.bold() } else { title.fg(GREY) };
            canvas.heading(title, &self.remark(kind, cpus));
            body.into_iter().for_each(|line| canvas.line(line));
        }
        // The loads are left out where the line would not hold them.
        let sums = |has_loads: bool| {
            let sum = |(_, kind, cpus, title): &(Class, Kind, &CpuSet, String)| {
                let load = self.classes.load(cpus).filter(|_| has_loads);
                let load = load.map(|load| format!(" at {}", percent(Some(load)))).unwrap_or_default();
                [
                    "   ".into(),
                    format!("{title}{load}").fg(if *kind == Kind::Unmanaged { FAINT } else { GREY }),
                ]
            };
            Line::from_iter(hidden.iter().flat_map(sum).skip(1))
        };
        if !hidden.is_empty() {
            canvas.line(sums(sums(true).width() <= canvas.width()));
        }
    }

    /// Load where there should be none shows where a program really runs.
    fn remark(&self, kind: Kind, cpus: &CpuSet) -> String {
        let is_busy = |cpu: &Cpu| kind != Kind::Assigned && self.classes.percent(*cpu) >= Some(BUSY_PERCENT);
        let busy: CpuSet = cpus.iter().filter(is_busy).collect();
        let short = |cpus: &CpuSet| console::truncate_str(&cpus.to_string(), 18, "…").into_owned();
        let unbound = kind == Kind::Assigned && self.classes.tasks.iter().any(|task| !task.is_bound);
        let parts = [
            Some(short(cpus)),
            self.classes.load(cpus).map(|load| format!("load {}", percent(Some(load)))),
            (!busy.is_empty()).then(|| format!("busy: {}", short(&busy))),
            unbound.then(|| "unbound tasks show their own use".into()),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("  ")
    }

    fn holders(&self, cpu: Cpu) -> Vec<&TaskUse> {
        self.classes.sample.tasks.iter().filter(|task| !task.is_over && task.cpus.contains(cpu)).collect()
    }

    /// A task that may be what keeps a CPU busy which no task holds.
    fn suspect(&self, kind: Kind, cpu: Cpu) -> Option<&TaskUse> {
        let is_busy = kind != Kind::Assigned && self.classes.percent(cpu) >= Some(BUSY_PERCENT);
        self.classes.tasks.iter().copied().find(|task| is_busy && task.strays.contains(cpu))
    }

    fn colour(&self, kind: Kind, cpu: Cpu, load: f32) -> Color {
        self.suspect(kind, cpu).map_or([styles::heat(load), GREY, FAINT][kind as usize], |_| WARNING)
    }

    /// What runs on the CPUs of a task that is not bound says nothing of it, so its own use stands in.
    fn load(&self, cpu: Cpu, holders: &[&TaskUse]) -> Option<f32> {
        let of_task = |task: &&TaskUse| task.cores.used / task.cores.held.max(1.0);
        match holders.iter().any(|task| !task.is_bound) {
            true => Some(holders.iter().map(of_task).sum::<f32>().min(1.0)),
            false => self.classes.percent(cpu).map(|percent| f32::from(percent) / 100.0),
        }
    }

    fn lines(&self, kind: Kind, cpus: &CpuSet, size: Size, width: usize) -> Vec<Line<'static>> {
        let mut cells: Vec<(Cpu, Vec<&TaskUse>)> = cpus.iter().map(|cpu| (cpu, self.holders(cpu))).collect();
        let digits = self.classes.sample.node.iter().last().map_or(1, |cpu| cpu.to_string().len());
        let glyph = |(cpu, holders): &(Cpu, Vec<&TaskUse>)| {
            let load = self.load(*cpu, holders).unwrap_or(0.0);
            kind.glyph(load, self.colour(kind, *cpu, load))
        };
        let owner = |(_, holders): &(Cpu, Vec<&TaskUse>)| {
            holders.first().map(|task| (task.cpus.first(), task.job, task.index))
        };
        if size == Size::Dense {
            let groups = (width.saturating_sub(digits) / (GROUP + 1)).max(1);
            let line = |cells: &[(Cpu, Vec<&TaskUse>)]| {
                let glyphs = cells
                    .chunks(GROUP)
                    .flat_map(|group| [" ".into()].into_iter().chain(group.iter().map(glyph)));
                Line::from_iter([format!("{:>digits$}", cells[0].0.0).fg(GREY)].into_iter().chain(glyphs))
            };
            return cells.chunks(groups * GROUP).map(line).collect();
        }
        // A task's CPUs stand together, although the threads of its cores have numbers far apart.
        cells.sort_by_key(owner);
        if size == Size::ByTask {
            let groups = cells.chunk_by(|a, b| owner(a) == owner(b));
            return flow(
                groups.map(|group| (label(&group[0].1), group.iter().map(glyph).collect())).collect(),
                width,
            );
        }
        let across = (width / BAR_COLUMNS).max(1);
        let bar_width = ((width + 2) / across).saturating_sub(digits + NAME_COLUMNS + 9);
        let bar = |(cpu, holders): &(Cpu, Vec<&TaskUse>)| {
            let (load, suspect) = (self.load(*cpu, holders), self.suspect(kind, *cpu));
            let colour = self.colour(kind, *cpu, load.unwrap_or(0.0));
            let label =
                suspect.map_or(label(holders), |task| format!("{}.{}?", task.job, task.number).fg(colour));
            let name = suspect.or(holders.first().copied()).map(self.name).unwrap_or_default();
            let text = format!("{label} {name}");
            let text = console::pad_str(&text, NAME_COLUMNS, console::Alignment::Left, Some("…"));
            let mut cell = vec![format!("{:>digits$} ", cpu.0).fg(GREY)];
            cell.extend(kind.bar(load.unwrap_or(0.0), colour, bar_width));
            cell.push(format!(" {:>4} ", percent(load)).fg(colour));
            cell.push(Span::styled(format!("{text}  "), label.style));
            cell
        };
        cells.chunks(across).map(|cells| cells.iter().flat_map(bar).collect()).collect()
    }
}

/// As in `3.17`, with `!` for a finding and `+2` for others that share the CPU.
fn label(holders: &[&TaskUse]) -> Span<'static> {
    let Some((first, others)) = holders.split_first() else { return Span::default() };
    let others = if others.is_empty() { String::new() } else { format!("+{}", others.len()) };
    let text = format!("{}.{}{others}", first.job, first.number);
    if holders.iter().all(|task| task.findings.is_empty()) { text.into() } else { (text + "!").fg(WARNING) }
}

/// Fills lines with labelled groups. Labels are equally wide, so groups of one size form columns.
fn flow(groups: Vec<(Span<'static>, Vec<Span<'static>>)>, width: usize) -> Vec<Line<'static>> {
    let label_width = groups.iter().map(|(label, _)| label.width()).max().unwrap_or(0);
    let mut lines: Vec<Line> = Vec::new();
    for (label, glyphs) in groups {
        for part in glyphs.chunks(width.saturating_sub(label_width + 1).max(1)) {
            if lines.last().is_none_or(|line| line.width() + label_width + 1 + part.len() > width) {
                lines.push(Line::default());
            }
            let label = Span::styled(format!("{:>label_width$} ", label.content), label.style);
            let spans = [label].into_iter().chain(part.iter().cloned()).chain(["  ".into()]);
            lines.last_mut().into_iter().zip([spans]).for_each(|(line, spans)| line.extend(spans));
        }
    }
    lines
}
