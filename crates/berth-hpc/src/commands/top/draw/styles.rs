//! Colours and bars. The colours are among the 256 that terminals have over SSH and in tmux, and can
//! be read on dark and on light. None carries a meaning that the characters do not.

use std::time::Duration;

use berth_core::job::Intake;
use berth_core::{Counts, State};
use berth_wire::api::{JobSummary, TaskSummary};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use crate::show;

pub const ACCENT: Color = Color::Indexed(38);
pub const GOOD: Color = Color::Indexed(71);
pub const WARNING: Color = Color::Indexed(178);
pub const BAD: Color = Color::Indexed(167);
pub const GREY: Color = Color::Indexed(246);
pub const FAINT: Color = Color::Indexed(240);

/// Behind cores that are held but idle.
pub const SHADE: Color = Color::Indexed(238);

/// From green to red.
const HEAT: [u8; 7] = [71, 107, 143, 179, 215, 209, 203];
pub const HEIGHTS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

/// The one of these that stands for a ratio from 0 to 1.
pub fn graded<T: Copy>(grades: &[T], ratio: f32) -> T {
    grades[((ratio * grades.len() as f32) as usize).min(grades.len() - 1)]
}

/// A plain area where there is colour, which the top of a bar can join without a gap.
pub fn held() -> Span<'static> {
    "░".fg(SHADE).bg(SHADE)
}

/// A key to a chart, with its characters as they are drawn there.
pub fn legend(text: &str) -> impl Iterator<Item = Span<'static>> {
    text.chars().map(|symbol| match symbol {
        '█' => "█".fg(ACCENT),
        '░' => held(),
        other => other.to_string().fg(GREY),
    })
}

pub fn heat(load: f32) -> Color {
    Color::Indexed(graded(&HEAT, load))
}

/// Each part reaches up to its ratio of the whole width.
pub fn bar(parts: &[(f32, &str, Color)], width: usize) -> Vec<Span<'static>> {
    let mut filled = 0;
    let part = |(ratio, symbol, colour): &(f32, &str, Color)| {
        let end = ((ratio * width as f32).round() as usize).clamp(filled, width);
        symbol.repeat(end - std::mem::replace(&mut filled, end)).fg(*colour)
    };
    parts.iter().map(part).collect()
}

pub fn progress(counts: &Counts, width: usize) -> Line<'static> {
    let share = |count: u64| count as f32 / counts.total().max(1) as f32;
    let ended = counts.total() - counts.unfinished();
    let parts = [
        (share(counts[State::Succeeded]), "━", GOOD),
        (share(ended), "╳", BAD),
        (share(ended + counts[State::Running]), "╍", ACCENT),
        (1.0, "─", FAINT),
    ];
    bar(&parts, width).into()
}

fn colour(state: State) -> Color {
    match state {
        State::Waiting => Color::Reset,
        State::Running => ACCENT,
        State::Succeeded => GOOD,
        State::Failed => BAD,
        State::Cancelled | State::Skipped => WARNING,
    }
}

pub fn job_state(job: &JobSummary) -> Line<'static> {
    let open = (job.intake == Intake::Open).then(|| ",open".fg(ACCENT));
    let held = (job.is_held && !job.is_finished()).then(|| ",held".fg(WARNING));
    [state(job.state())].into_iter().chain(open).chain(held).collect()
}

pub fn task_state(task: &TaskSummary) -> Line<'static> {
    [state(task.state)].into_iter().chain(task.is_held.then(|| ",held".fg(WARNING))).collect()
}

pub fn state(state: State) -> Span<'static> {
    state.name().fg(colour(state))
}

/// As in "7 succeeded, 1 failed".
pub fn counts(counts: &Counts) -> Line<'static> {
    let order =
        [State::Succeeded, State::Failed, State::Cancelled, State::Skipped, State::Running, State::Waiting];
    let parts = order.into_iter().filter(|state| counts[*state] > 0).flat_map(|state| {
        [", ".into(), format!("{} {}", show::number(counts[state]), state.name()).fg(colour(state))]
    });
    parts.skip(1).collect()
}

/// In whole seconds, which do not flicker.
pub fn time(ms: u64) -> String {
    show::duration(Duration::from_secs(ms.saturating_add(500) / 1000))
}
