//! The first page: how far the work has come, what it runs on, and what is wrong.

use berth_core::watch::{Share, Totals};
use berth_core::{Counts, State};
use berth_wire::api::{JobSummary, WorkerSummary};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::canvas::{Canvas, wrapped};
use super::chart::Chart;
use super::styles::{self, ACCENT, GREY, WARNING};
use super::{jobs, workers};
use crate::commands::top::data::Data;
use crate::commands::top::pace;
use crate::commands::top::view::View;
use crate::show::amount;
use crate::show::cpus::percent;
use crate::show::{self, count, findings};

/// With its axis. It gets a third of the room, within these bounds.
const CHART_LINES: [usize; 2] = [4, 11];
const MOST_QUEUES: usize = 3;

pub fn draw(canvas: &mut Canvas, view: &mut View, data: &Data) {
    let current = data.current_jobs();
    let counts: Counts = current.iter().map(|job| job.counts).sum();
    let present: Vec<_> = data.workers.iter().filter(|worker| worker.record.end.is_none()).collect();
    if current.is_empty() {
        canvas.line("There is no job yet; `berth submit` queues one.");
    } else {
        progress(canvas, data, &current, &counts);
    }
    if counts[State::Waiting] > 0 {
        canvas.field("Waiting", waiting(&current, &counts, &present));
    }
    for queue in data.queues.iter().take(MOST_QUEUES) {
        canvas.field("Queue", show::safe(queue));
    }
    if data.queues.len() > MOST_QUEUES {
        canvas.field("", format!("and {} more; see `berth alloc list`", data.queues.len() - MOST_QUEUES));
    }
    if data.is_live {
        canvas.field("Workers", workers::summary(&data.workers));
        resources(canvas, data, &present);
    }

    // Unlike the worker's, this chart shows only what tasks use.
    let of_tasks = |totals: &Totals| Share { held: totals.managed.held, used: totals.assigned.used };
    let chart = Chart::new(&data.history.points, &of_tasks);
    if !chart.is_empty() && canvas.height() > 2 * CHART_LINES[0] {
        canvas.line("");
        canvas.heading("Cores".bold(), &format!("█ busy  ░ held but idle  mean {}", percent(chart.mean())));
        let height = (canvas.height() / 3).clamp(CHART_LINES[0], CHART_LINES[1]);
        chart.draw(canvas, height, None, if data.is_live { "now" } else { "end" });
    }
    canvas.gap();
    found(canvas, view, data);
    canvas.gap();
    if !current.is_empty() && canvas.height() > 2 {
        canvas.heading("Jobs".bold(), "");
        jobs::table(canvas, data, &current, None);
    }
}

fn progress(canvas: &mut Canvas, data: &Data, current: &[&JobSummary], counts: &Counts) {
    let ended = counts.total() - counts.unfinished();
    let figures = format!(
        "  {}%  {} of {}",
        u128::from(ended) * 100 / u128::from(counts.total().max(1)),
        show::number(ended),
        show::number(counts.total())
    );
    let mut bar = styles::progress(counts, canvas.width().saturating_sub(figures.len()));
    bar.push_span(figures.bold());
    canvas.line(bar);
    canvas.field("Tasks", styles::counts(counts));

    let start_ms = current.iter().map(|job| job.submitted_ms).min().unwrap_or(0);
    let end_ms = current.iter().filter_map(|job| job.finished_ms).max().unwrap_or(start_ms);
    let words = match counts.unfinished() {
        0 => format!("finished in {}", styles::time(end_ms.saturating_sub(start_ms))),
        _ if !data.is_live => "unknown without a server".into(),
        _ => pace::outlook(&data.jobs, &data.history.points, start_ms, |since_ms| {
            styles::time(data.now_ms.saturating_sub(since_ms))
        }),
    };
    canvas.field("Rate", words);
}

fn waiting(current: &[&JobSummary], counts: &Counts, present: &[&WorkerSummary]) -> String {
    let jobs = current.iter().filter(|job| job.counts[State::Waiting] > 0).count() as u64;
    let lent = match present.iter().map(|worker| worker.queued).sum::<u64>().min(counts[State::Waiting]) {
        0 => String::new(),
        lent => format!(", {} of them next in line at workers", show::number(lent)),
    };
    format!("{} of {}{lent}", count(counts[State::Waiting], "task"), count(jobs, "job"))
}

fn resources(canvas: &mut Canvas, data: &Data, present: &[&WorkerSummary]) {
    let [mut cores, mut gpus] = [Share::default(); 2];
    for totals in present.iter().filter_map(|worker| worker.totals) {
        cores += totals.assigned;
        gpus += totals.gpus;
    }
    let offers = || present.iter().map(|worker| &worker.record.profile.capacity);
    let all = [
        offers().map(|offer| offer.cores.whole()).sum::<u64>(),
        offers().map(|offer| offer.gpus.whole()).sum(),
    ];
    let words = |Share { held, used }, all: u64| {
        format!("{} of {} assigned, {} busy", amount(held), show::number(all), amount(used))
    };
    if all[0] > 0 {
        canvas.field("Cores", words(cores, all[0]));
    }
    if gpus.held > 0.0 {
        canvas.field("GPUs", words(gpus, all[1]));
    }
    let left = || present.iter().filter_map(|worker| workers::time_left_ms(worker, data));
    if let Some((least, most)) = left().min().map(styles::time).zip(left().max().map(styles::time)) {
        let some = if left().count() < present.len() { "; some workers have no deadline" } else { "" };
        let range = if least == most { least } else { format!("{least} to {most}") };
        canvas.field("Time left", format!("{range}{some}"));
    }
}

/// As many as fit, from the page that has the selected one.
fn found(canvas: &mut Canvas, view: &mut View, data: &Data) {
    let (selected, width) = (view.row_among(data.tallies.len()), canvas.width().saturating_sub(2));
    let entry = |(row, tally)| {
        let what = wrapped(&findings::of_tally(tally), width).into_iter().enumerate().map(|(line, text)| {
            let mark = if line > 0 {
                "  ".into()
            } else if row == selected {
                "▸ ".fg(ACCENT)
            } else {
                "! ".fg(WARNING)
            };
            Line::from(vec![mark, text.fg(WARNING)])
        });
        let advice = wrapped(&findings::advice(&tally.example.finding), width).into_iter();
        what.chain(advice.map(|text| Line::from(format!("  {text}")).fg(GREY))).collect::<Vec<_>>()
    };
    let entries: Vec<Vec<Line>> = data.tallies.iter().enumerate().map(entry).collect();
    let (room, mut shown) = (canvas.height().saturating_sub(1), 0..0);
    for next in 0..entries.len() {
        match entries[shown.start..=next].iter().map(Vec::len).sum::<usize>() {
            lines if lines <= room || shown.is_empty() => shown.end = next + 1,
            _ if next <= selected => shown = next..next + 1,
            _ => break,
        }
    }
    let remark = match entries.len() {
        0 => "none".into(),
        all if all > shown.len() => format!("{} to {} of {all}", shown.start + 1, shown.end),
        _ => String::new(),
    };
    if !data.jobs.is_empty() {
        canvas.heading("Findings".bold(), &remark);
    }
    entries[shown].iter().flatten().for_each(|line| canvas.line(line.clone()));
}
