//! One worker: its CPUs, its GPUs, their history, and its tasks.

use berth_core::watch::{Focus, GpuUse, TaskUse, Totals};
use berth_topo::Size;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::canvas::{Canvas, Column};
use super::chart::Chart;
use super::cpus::Grid;
use super::styles::{self, ACCENT, FAINT, GREY, WARNING};
use super::workers;
use crate::commands::top::data::Data;
use crate::commands::top::page::{Class, Node};
use crate::commands::top::view::View;
use crate::show;
use crate::show::cpus::{Classes, gpu_memory, percent, remarks, share};

/// With its axis.
const CHART_LINES: [usize; 2] = [3, 11];
/// The chart and a few tasks, which the CPUs leave room for.
const LINES_BELOW: usize = 8;
/// One GPU's name, bar, load, memory and task.
const GPU_COLUMNS: usize = 58;

pub fn draw(canvas: &mut Canvas, view: &mut View, data: &Data, node: Node) {
    let Some(worker) = data.worker(node.worker) else { return canvas.line("There is no such worker.") };
    let profile = &worker.record.profile;
    let title = format!("Worker {} on {}  ", worker.id, show::safe(&profile.host)).bold();
    let left = workers::time_left_ms(worker, data).map(|ms| format!(", {} left", styles::time(ms)));
    let offer =
        format!("  {}{}", show::safe(crate::show::capacity(&profile.capacity)), left.unwrap_or_default());
    canvas.line(vec![title, workers::state(worker), offer.fg(GREY)]);
    let classes = data.classes(node);
    let past = classes.as_ref().filter(|_| node.at_ms.is_some() || !worker.connected).map(|classes| {
        format!("{} ago", styles::time(data.now_ms.saturating_sub(classes.sample.end_ms))).fg(WARNING).bold()
    });
    canvas.ends(choices(node, classes.as_ref()), past.unwrap_or_default().into());
    let Some(classes) = classes else { return canvas.line("It has taken no sample.".fg(GREY)) };

    let name = |task: &TaskUse| {
        let name = task.name.as_deref().or(data.job(task.job).map(|job| job.name.as_str()));
        show::safe(name.unwrap_or_default())
    };
    let gpus = gpu_lines(&classes, node, canvas.width());
    canvas.gap();
    let room = canvas.height().saturating_sub(LINES_BELOW + gpus.len() + 2 * canvas.gap_lines());
    Grid { classes: &classes, class: node.class, name: &name }.draw(canvas, room);
    gpus.into_iter().for_each(|line| canvas.line(line));

    let of_class = |totals: &Totals| [totals.assigned, totals.managed, totals.all][node.class as usize];
    let chart = Chart::new(&data.history.points, &of_class);
    if !chart.is_empty() && canvas.height() > CHART_LINES[0] {
        let now = of_class(&classes.totals);
        let title =
            format!("{} {}cores busy", share(now), ["assigned ", "managed ", ""][node.class as usize]);
        let when = if node.at_ms.is_none() && worker.connected { "now" } else { "then" };
        let (ratio, mean) = (percent(now.ratio().or(Some(0.0))), percent(chart.mean()));
        canvas.gap();
        canvas.heading(title.bold(), &format!("░ held but idle  {when} {ratio}, mean {mean}"));
        let spare = canvas
            .height()
            .saturating_sub(classes.tasks.len() + 1 + canvas.gap_lines())
            .max(canvas.height() / 3);
        chart.draw(
            canvas,
            spare.clamp(CHART_LINES[0], CHART_LINES[1]),
            node.at_ms,
            if worker.connected { "now" } else { "end" },
        );
    }
    if !classes.tasks.is_empty() {
        canvas.gap();
        tasks(canvas, view.row_among(classes.tasks.len()), &classes.tasks, &name);
    }
}

/// The brackets show the choice where there is no colour.
fn choices(node: Node, classes: Option<&Classes>) -> Line<'static> {
    let chosen = |name: &str| format!("[{name}]").fg(ACCENT).bold();
    let mut line = Line::from(vec!["c".fg(ACCENT).bold(), " CPUs: ".fg(GREY)]);
    line.extend(Class::ALL.map(|class| match class == node.class {
        true => chosen(class.name()),
        false => format!(" {} ", class.name()).fg(GREY),
    }));
    let focus = match (node.focus, classes.and_then(|classes| classes.tasks.first())) {
        (None, _) => "all".into(),
        (Some(Focus(job, None)), _) => format!("job {job}"),
        (Some(_), Some(task)) => format!("task {}.{}", task.job, task.number),
        (Some(Focus(job, _)), None) => format!("one of job {job}"),
    };
    line.extend(["   f".fg(ACCENT).bold(), " Tasks: ".fg(GREY), chosen(&focus)]);
    line
}

/// Free GPUs are shown where free CPUs are.
fn gpu_lines(classes: &Classes, node: Node, width: usize) -> Vec<Line<'static>> {
    let is_shown = |gpu: &&GpuUse| {
        node.class > Class::Assigned || classes.tasks.iter().any(|task| task.gpus.contains(&gpu.token))
    };
    let cell = |gpu: &GpuUse| {
        let (load, holder) =
            (gpu.percent.map(|percent| f32::from(percent) / 100.0), classes.holders(gpu).next());
        let (symbol, colour) =
            if holder.is_some() { ("█", styles::heat(load.unwrap_or(0.0))) } else { ("▒", GREY) };
        let holder = holder.map_or("free".into(), |task| format!("{}.{}", task.job, task.number));
        let mut cell =
            vec![format!("GPU {:<8.8} ", show::safe(gpu.token.0.trim_start_matches("GPU-"))).fg(GREY)];
        cell.extend(styles::bar(&[(load.unwrap_or(0.0), symbol, colour), (1.0, "·", FAINT)], 8));
        cell.push(Span::from(format!(" {:>4} {:>20} {holder:<10}", percent(load), gpu_memory(gpu))));
        cell
    };
    let cells: Vec<_> = classes.sample.gpus.iter().filter(is_shown).map(cell).collect();
    cells.chunks((width / GPU_COLUMNS).max(1)).map(|cells| cells.concat().into()).collect()
}

fn tasks(canvas: &mut Canvas, selected: usize, tasks: &[&TaskUse], name: &dyn Fn(&TaskUse) -> String) {
    let columns = [
        Column::Text("TASK", usize::MAX),
        Column::Text("NAME", canvas.width() / 7),
        Column::Text("CPUS", canvas.width() / 6),
        Column::Figure("CORES BUSY"),
        Column::Figure("THREADS"),
        Column::Figure("MEMORY"),
        Column::Rest("FINDINGS"),
    ];
    canvas.table(&columns, tasks, Some(selected), |task| {
        // A task that has only just begun has not been looked into.
        let known = |figure: String| if task.threads > 0 { figure.into() } else { Line::default() };
        let strays =
            if task.strays.is_empty() { String::new() } else { format!(" (may use {})", task.strays) };
        vec![
            format!("{}.{}", task.job, task.number).into(),
            name(task).into(),
            task.cpus.to_string().into(),
            share(task.cores).into(),
            known(task.threads.to_string()),
            known(Size(task.memory_bytes).to_string()),
            (remarks(task) + &strays).trim().to_owned().fg(WARNING).into(),
        ]
    });
}
