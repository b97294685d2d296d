//! The list of workers.

use berth_core::watch::Totals;
use berth_wire::api::WorkerSummary;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::canvas::{Canvas, Column};
use super::styles::{self, ACCENT, BAD, FAINT, GOOD, GREY, WARNING};
use crate::commands::top::data::Data;
use crate::commands::top::view::View;
use crate::show;
use crate::show::amount;
use crate::show::cpus::percent;

pub fn state(worker: &WorkerSummary) -> Span<'static> {
    let state = worker.state();
    state.fg(match state {
        "running" => GOOD,
        "stopped" => GREY,
        "lost" | "disconnected" => BAD,
        _ => WARNING,
    })
}

/// As in "998 running, 2 lost".
pub fn summary(workers: &[WorkerSummary]) -> Line<'static> {
    let mut kinds: Vec<(Span, u64)> = Vec::new();
    for state in workers.iter().map(state) {
        match kinds.iter_mut().find(|(known, _)| *known == state) {
            Some((_, count)) => *count += 1,
            None => kinds.push((state, 1)),
        }
    }
    let parts = kinds.into_iter().flat_map(|(state, count)| {
        [", ".into(), Span::styled(format!("{} {state}", show::number(count)), state.style)]
    });
    if workers.is_empty() { "none; `berth worker start` starts one".into() } else { parts.skip(1).collect() }
}

pub fn time_left_ms(worker: &WorkerSummary, data: &Data) -> Option<u64> {
    worker.record.budget.end_ms.filter(|_| worker.connected).map(|end_ms| end_ms.saturating_sub(data.now_ms))
}

pub fn draw(canvas: &mut Canvas, view: &mut View, data: &Data) {
    canvas.heading(summary(&data.workers), "█ busy  ░ held but idle  · free");
    let columns = [
        Column::Figure("ID"),
        Column::Rest("HOST"),
        Column::Text("STATE", usize::MAX),
        Column::Figure("TASKS"),
        Column::Figure("CORES"),
        Column::Text("", usize::MAX),
        Column::Figure("BUSY"),
        Column::Figure("GPUS"),
        Column::Figure("LEFT"),
    ];
    let bar_width = canvas.width().saturating_sub(66).clamp(4, 40);
    let bar = |Totals { assigned, managed, .. }: Totals| {
        let [busy, held] = [assigned.used, assigned.held].map(|cores| cores / managed.held.max(1.0));
        let parts = [(busy, "█", ACCENT), (held, "░", styles::SHADE), (1.0, "·", FAINT)];
        let mut bar = styles::bar(&parts, bar_width);
        bar[1].style = styles::held().style;
        bar
    };
    let row = |worker: &WorkerSummary| {
        let (totals, cores) = (worker.totals, worker.record.profile.capacity.cores.whole());
        vec![
            worker.id.to_string().into(),
            show::safe(&worker.record.profile.host).into(),
            state(worker).into(),
            show::number(worker.running).into(),
            totals
                .map_or(cores.to_string(), |totals| format!("{}/{cores}", amount(totals.assigned.held)))
                .into(),
            totals.map(bar).unwrap_or_default().into(),
            percent(totals.and_then(|totals| totals.assigned.ratio())).into(),
            percent(totals.and_then(|totals| totals.gpus.ratio())).into(),
            time_left_ms(worker, data).map(styles::time).unwrap_or_default().into(),
        ]
    };
    canvas.table(&columns, &data.workers, Some(view.row_among(data.workers.len())), row);
}
