//! The lines at the bottom: a question in place of the keys, and above it what came of an order.

use ratatui::style::Stylize;
use ratatui::text::Line;

use super::canvas::{Canvas, wrapped};
use super::styles::{ACCENT, BAD, GOOD, GREY, WARNING};
use crate::commands::top::data::Data;
use crate::commands::top::dialog::{Question, Status};
use crate::show;

/// An error may name many workers or values.
const MOST_STATUS_LINES: usize = 4;

pub fn question(question: &Question, data: &Data, width: usize) -> Line<'static> {
    match question {
        Question::Cancel(target) => {
            let job = data.job(target.job).filter(|_| target.task.is_none());
            let name =
                job.map(|job| format!(" ({})", console::truncate_str(&show::safe(&job.name), 30, "…")));
            let text = format!("Cancel {target}{}? ", name.unwrap_or_default());
            Line::from(vec![
                text.fg(WARNING).bold(),
                "y".fg(ACCENT).bold(),
                " yes, any other key no".fg(GREY),
            ])
        }
        Question::Options { target, is_retry, typed } => {
            let label = if *is_retry {
                format!("Retry {target} with: ")
            } else {
                format!("Set for all of {target}: ")
            };
            let hint = if typed.is_empty() { "such as --priority 5 --mem 8G; esc goes back" } else { "" };
            // The end is where the user types.
            let (typed, room) = (show::safe(typed), width.saturating_sub(label.chars().count() + 1));
            let end = String::from_iter(typed.chars().skip(typed.chars().count().saturating_sub(room)));
            Line::from(vec![label.fg(ACCENT).bold(), end.into(), " ".reversed(), hint.fg(GREY)])
        }
    }
}

pub fn status(canvas: &mut Canvas, status: Status) {
    let (text, colour) = match status {
        Status::Busy(text) => (text, WARNING),
        Status::Done(text) => (text, GOOD),
        Status::Failed(text) => (format!("! {text}"), BAD),
    };
    let lines = wrapped(&show::safe(text), canvas.width());
    canvas.last_lines(lines.into_iter().take(MOST_STATUS_LINES).map(|line| line.fg(colour).into()).collect());
}
