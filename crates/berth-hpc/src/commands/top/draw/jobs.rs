//! Jobs, the tasks of one, and one task with its output.

use std::path::Path;

use berth_client::json;
use berth_core::protocol::Stream;
use berth_core::{JobId, State};
use berth_topo::{GpuToken, Size};
use berth_wire::api::{Attempt, JobSummary, TaskSummary};
use bstr::ByteSlice;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::canvas::{Canvas, Column, wrapped};
use super::styles::{self, GREY, WARNING};
use crate::commands::top::data::Data;
use crate::commands::top::view::View;
use crate::show::task;
use crate::show::{self, findings};

/// On a narrower screen, parameters take the place of a task's CPUs and CPU time.
const WIDE_COLUMNS: usize = 110;
/// Of a task's parameters, and of its result.
const MOST_FIELD_LINES: usize = 3;

pub fn list(canvas: &mut Canvas, view: &mut View, data: &Data) {
    match &data.jobs[..] {
        [] => canvas.line("There is no job yet; `berth submit` queues one."),
        jobs => table(canvas, data, &Vec::from_iter(jobs), Some(view.row_among(jobs.len()))),
    }
}

pub fn table(canvas: &mut Canvas, data: &Data, jobs: &[&JobSummary], selected: Option<usize>) {
    let columns = [
        Column::Figure("JOB"),
        Column::Rest("NAME"),
        Column::Text("STATE", usize::MAX),
        Column::Text("", usize::MAX),
        Column::Figure("ENDED"),
        Column::Figure("RUNNING"),
        Column::Figure("FAILED"),
        Column::Figure("TIME"),
    ];
    let bar_width = canvas.width().saturating_sub(68).clamp(4, 30);
    canvas.table(&columns, jobs, selected, |job| {
        let JobSummary { id, name, counts, submitted_ms, finished_ms, .. } = job;
        let some = |state: State| {
            Some(counts[state]).filter(|count| *count > 0).map(show::number).unwrap_or_default()
        };
        vec![
            id.to_string().into(),
            show::safe(name).into(),
            styles::job_state(job),
            styles::progress(counts, bar_width),
            format!(
                "{}/{}",
                show::number(counts.total() - counts.unfinished()),
                show::number(counts.total())
            )
            .into(),
            some(State::Running).into(),
            some(State::Failed).fg(styles::BAD).into(),
            styles::time(finished_ms.unwrap_or(data.now_ms).saturating_sub(*submitted_ms)).into(),
        ]
    });
}

fn wall(attempt: &Attempt, data: &Data) -> String {
    let so_far = attempt.started_ms.filter(|_| attempt.outcome.is_none() && data.is_live);
    let so_far = so_far.map(|started_ms| styles::time(data.now_ms.saturating_sub(started_ms)));
    attempt.usage.map(|usage| show::micros(usage.wall_us)).or(so_far).unwrap_or_default()
}

pub fn tasks(canvas: &mut Canvas, view: &mut View, data: &Data, id: JobId, state: Option<State>) {
    let Some(job) = data.job(id) else { return canvas.line(format!("There is no job {id}.")) };
    let title = [format!("Job {id}").bold(), format!("  {}  ", show::safe(&job.name)).into()];
    canvas.line(Line::from_iter(title.into_iter().chain(styles::job_state(job))));
    canvas.line(styles::counts(&job.counts));
    let filter = state.map_or("All tasks".into(), |state| format!("Only {} tasks", state.name()));
    canvas.heading(filter.bold(), if data.more_tasks.is_some() { "more follow" } else { "" });
    let has_parameters = data.tasks.iter().any(|task| !task.parameters.is_empty());
    let has_cpus = !has_parameters || canvas.width() >= WIDE_COLUMNS;
    let is_shown = [true, true, has_parameters, true, true, has_cpus, true, has_cpus, true];
    let columns = [
        Column::Text("TASK", 24),
        Column::Text("STATE", usize::MAX),
        Column::Rest("PARAMS"),
        Column::Text("EXIT", usize::MAX),
        Column::Text("HOST", 16),
        if has_parameters { Column::Text("CPUS", 16) } else { Column::Rest("CPUS") },
        Column::Figure("WALL"),
        Column::Figure("CPU"),
        Column::Figure("MEMORY"),
    ];
    let row = |task: &TaskSummary| {
        let name = format!("{id}.{}", task.name.as_ref().map_or(task.number.to_string(), show::safe));
        let tried = task.last.as_ref().map(|last| {
            [
                last.outcome.as_ref().map(show::short_outcome).unwrap_or_default(),
                show::safe(&last.host),
                last.cpus.to_string(),
                wall(last, data),
                last.usage.map(|usage| show::micros(usage.cpu_us)).unwrap_or_default(),
                last.usage.map(|usage| Size(usage.max_rss_bytes).to_string()).unwrap_or_default(),
            ]
        });
        let own = [name.into(), styles::task_state(task), task::parameters(task).into()];
        only(&is_shown, own.into_iter().chain(tried.unwrap_or_default().map(Line::from)))
    };
    canvas.table(&only(&is_shown, columns), &data.tasks, Some(view.row_among(data.tasks.len())), row);
}

fn only<T>(is_shown: &[bool], all: impl IntoIterator<Item = T>) -> Vec<T> {
    all.into_iter().zip(is_shown).filter_map(|(item, is_shown)| is_shown.then_some(item)).collect()
}

/// Nothing for an empty text.
fn long_field(canvas: &mut Canvas, name: &str, text: &str) {
    let lines = wrapped(text, canvas.width().saturating_sub(13));
    for (position, line) in lines.iter().enumerate().take(if text.is_empty() { 0 } else { MOST_FIELD_LINES })
    {
        let more =
            if position + 1 == MOST_FIELD_LINES && lines.len() > MOST_FIELD_LINES { " …" } else { "" };
        canvas.field(if position == 0 { name } else { "" }, format!("{line}{more}"));
    }
}

pub fn task(canvas: &mut Canvas, view: &mut View, data: &Data, id: JobId, stream: Stream) {
    let Some(task) = &data.task else { return };
    let title = format!("Task {id}.{}  ", task::label(task)).bold();
    let fate = format!("  {}", task::fate(task)).into();
    canvas.line(Line::from_iter([title].into_iter().chain(styles::task_state(&task.summary)).chain([fate])));
    if !task.step.program.columns.is_empty() {
        long_field(canvas, "Params", &task::parameters(&task.summary));
    }
    let row = json::Row::of(id, &task.summary);
    let values = Vec::from_iter(row.result.0.iter().map(|(name, value)| format!("{name}={value}")));
    long_field(canvas, "Result", &show::safe(values.join(" ")));
    canvas.field(
        "Command",
        show::shell_line(&crate::commands::task::invocation(id, task, Path::new(&data.folder)).0),
    );
    canvas.field("Request", show::requests(&task.step.plan));
    if let Some(last) = &task.summary.last {
        let place = [
            Some(format!("{} (worker {}), CPUs {}", show::safe(&last.host), last.worker, last.cpus)),
            (!last.gpus.is_empty()).then(|| format!("GPUs {}", show::safe(GpuToken::comma_list(&last.gpus)))),
            (last.nodes > 1).then(|| format!("and {}", show::count(u64::from(last.nodes) - 1, "more node"))),
        ];
        canvas.field("Place", place.into_iter().flatten().collect::<Vec<_>>().join(", "));
        canvas.field("Time", wall(last, data));
    }
    // Half of the page is left for the output.
    let (width, most) = (canvas.width().saturating_sub(2), canvas.height() / 2);
    let lines = task.findings.iter().flat_map(|found| {
        let texts =
            [(findings::of_task(task, found), "! ", WARNING), (findings::advice(&found.finding), "  ", GREY)];
        texts.into_iter().flat_map(move |(text, mark, colour)| {
            let marks = [mark].into_iter().chain(std::iter::repeat("  "));
            wrapped(&text, width)
                .into_iter()
                .zip(marks)
                .map(move |(line, mark)| format!("{mark}{line}").fg(colour))
        })
    });
    lines.take(most).for_each(|line| canvas.line(line));

    let name = if stream == Stream::Stdout { "Stdout" } else { "Stderr" };
    let option = if stream == Stream::Stdout { "" } else { " --stderr" };
    canvas.heading(name.bold(), &format!("all of it: berth log {id}.{}{option}", task.summary.number));
    if data.output.is_empty() {
        canvas.line("None so far, or none kept: a `run` without --dir keeps only failed tasks'.".fg(GREY));
    }
    let lines: Vec<&[u8]> = data.output.lines().collect();
    let above = lines.len().saturating_sub(canvas.height());
    for line in &lines[above - view.row_among(above + 1)..] {
        canvas.line(show::output_line(line));
    }
}
