//! The part of the screen that is still empty. It fills from the top, and what does not fit is dropped.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{HighlightSpacing, Row, StatefulWidget, Table, TableState, Widget};

use super::styles::{self, ACCENT, FAINT, GREY};

const ROOMY_LINES: u16 = 30;

pub struct Canvas<'a> {
    buffer: &'a mut Buffer,
    area: Rect,
}

/// A column's heading, and how it is set.
pub enum Column {
    /// As wide as its widest cell, up to this.
    Text(&'static str, usize),
    Figure(&'static str),
    /// Takes the room that the others leave.
    Rest(&'static str),
}

impl<'a> Canvas<'a> {
    pub fn new(buffer: &'a mut Buffer, area: Rect) -> Self {
        Self { buffer, area }
    }

    pub fn width(&self) -> usize {
        self.area.width.into()
    }

    pub fn height(&self) -> usize {
        self.area.height.into()
    }

    fn take(&mut self, lines: usize) -> Rect {
        let taken = Rect { height: lines.min(self.height()) as u16, ..self.area };
        (self.area.y, self.area.height) = (taken.bottom(), self.area.height - taken.height);
        taken
    }

    pub fn line<'b>(&mut self, line: impl Into<Line<'b>>) {
        let (line, area) = (line.into(), self.take(1));
        let is_cut = line.to_string().trim_end().chars().count() > area.width.into();
        line.render(area, self.buffer);
        if is_cut {
            Line::from("…").right_aligned().render(area, self.buffer);
        }
    }

    /// An empty line between two parts, on a screen that can spare it.
    pub fn gap(&mut self) {
        self.take(self.gap_lines());
    }

    pub fn gap_lines(&self) -> usize {
        usize::from(self.buffer.area.height >= ROOMY_LINES)
    }

    pub fn last_lines(&mut self, lines: Vec<Line>) {
        for line in lines.into_iter().rev() {
            let height = self.area.height.min(1);
            self.area.height -= height;
            line.render(Rect { y: self.area.bottom(), height, ..self.area }, self.buffer);
        }
        self.area.height = self.area.height.saturating_sub(self.gap_lines() as u16);
    }

    /// The right one gives way.
    pub fn ends(&mut self, left: Line, right: Line) {
        let area = self.take(1);
        if left.width() + right.width() < area.width.into() {
            right.right_aligned().render(area, self.buffer);
        }
        left.render(area, self.buffer);
    }

    pub fn field<'b>(&mut self, name: &str, value: impl Into<Line<'b>>) {
        self.line(Line::from_iter([format!("{name:<11}").fg(GREY)].into_iter().chain(value.into().spans)));
    }

    /// A rule with a title, and a remark at its other end.
    pub fn heading<'b>(&mut self, title: impl Into<Line<'b>>, remark: &str) {
        let mut line: Line = title.into();
        let remark = Line::from_iter(styles::legend(&format!(" {remark}")));
        let fits = remark.width() > 1 && line.width() + remark.width() < self.width();
        let remark = if fits { remark } else { Line::default() };
        let rule = "─".repeat(self.width().saturating_sub(line.width() + remark.width() + 1));
        line.extend([" ".into(), rule.fg(FAINT)].into_iter().chain(remark));
        self.line(line);
    }

    /// Fills the rest with the page of `items` that has the selected one. Only that page's rows are made.
    pub fn table<T>(
        &mut self,
        columns: &[Column],
        items: &[T],
        selected: Option<usize>,
        cells: impl Fn(&T) -> Vec<Line<'static>>,
    ) {
        let overflows = items.len() >= self.height();
        let room = self.height().saturating_sub(if overflows { 2 } else { 1 }).max(1);
        let first = (selected.unwrap_or(0) / room * room).min(items.len().saturating_sub(room));
        let headings = columns.iter().map(|column| {
            let (Column::Text(heading, _) | Column::Figure(heading) | Column::Rest(heading)) = column;
            Line::from(*heading).fg(GREY)
        });
        let rows: Vec<Vec<Line>> =
            [headings.collect()].into_iter().chain(items.iter().skip(first).take(room).map(cells)).collect();
        let widths = columns.iter().enumerate().map(|(position, column)| {
            let widest = rows.iter().map(|row| row[position].width()).max().unwrap_or(0);
            match column {
                Column::Text(_, most) => Constraint::Length(widest.min(*most) as u16),
                Column::Figure(_) => Constraint::Length(widest as u16),
                Column::Rest(_) => Constraint::Fill(1),
            }
        });
        let (widths, area, last) = (Vec::from_iter(widths), self.take(rows.len()), first + rows.len() - 1);
        let align = |(cell, column): (Line<'static>, &Column)| match column {
            Column::Figure(_) => cell.right_aligned(),
            _ => cell,
        };
        let rows = rows.into_iter().map(|row| Row::new(row.into_iter().zip(columns).map(align)));
        let table = Table::new(rows, widths)
            .column_spacing(2)
            .highlight_symbol("▸".fg(ACCENT))
            .highlight_spacing(HighlightSpacing::Always)
            .row_highlight_style(Style::new().bold());
        // The mark of the selected row stands in the margin.
        let area = Rect { x: area.x.saturating_sub(1), width: area.width + area.x.min(1), ..area };
        let mut state = TableState::new().with_selected(selected.map(|row| row - first + 1));
        StatefulWidget::render(table, area, self.buffer, &mut state);
        if overflows {
            let [first, last, all] =
                [first + 1, last, items.len()].map(|row| crate::show::number(row as u64));
            self.line(Line::from(format!("{first} to {last} of {all}")).fg(GREY).right_aligned());
        }
    }
}

/// Breaks a text between words.
pub fn wrapped(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word.into()),
        }
    }
    lines
}
