//! The report as one page, with no script and nothing to fetch. Users' text passes through [`escaped`].

mod jobs;
mod plots;

use std::path::Path;

use berth_core::server::WorkerEnd;

use super::account::Sums;
use super::parts::{Part, Parts};
use super::timeline::Row;
use super::words::{self, Scale};
use crate::show;

/// Each takes about a kilobyte and a half.
const STEPS_SHOWN: usize = 50;

fn escaped(text: impl AsRef<[u8]>) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.into_iter().fold(show::safe(text), |text, (special, entity)| text.replace(special, entity))
}

pub fn page(sums: &mut Sums, folder: &Path) -> String {
    sums.steps.keep_largest(STEPS_SHOWN);
    let wholes = words::wholes(sums);
    let body = match sums.unix_s() {
        Some(_) => {
            let cards: String = wholes.iter().map(|(scale, whole)| card(scale, whole, sums)).collect();
            let headline = words::headline(sums)
                .map(|(percent, rest)| format!("<section><h2><big>{percent}</big> {rest}</h2></section>\n"));
            format!(
                "{}<div class=cards>{cards}</div>\n{}\n{}",
                headline.unwrap_or_default(),
                over_time(sums),
                jobs::table(&sums.steps, &wholes)
            )
        }
        None => String::new(),
    };
    format!(
        "<!DOCTYPE html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n\
         <title>Berth report: {name}</title>\n<style>\n{style}</style>\n\
         <header><h1>Berth report <span title=\"{path}\">{name}</span></h1><p>{scope}</p></header>\n{body}\n</html>\n",
        name = escaped(folder.file_name().unwrap_or_default().as_encoded_bytes()),
        path = escaped(folder.as_os_str().as_encoded_bytes()),
        style = include_str!("style.css"),
        scope = words::scope(sums),
    )
}

fn card(scale: &Scale, whole: &Parts, sums: &Sums) -> String {
    let row = |part: Part| {
        let [amount, percent] = scale.figures(whole, part)?;
        Some(format!(
            "<tr><th><i class={}></i>{}<td class=n><b>{percent}</b><td class=n>{amount}<td class=hint>{}",
            part.key(),
            part.label(),
            part.meaning()
        ))
    };
    format!(
        "<section><h2><big>{}</big> {} {}</h2>{}<table class=parts>{}</table></section>",
        scale.amount(whole.total()),
        scale.name(),
        if sums.is_narrowed { "held by these jobs" } else { "on the workers" },
        plots::bar(whole),
        Part::ALL.into_iter().filter_map(row).collect::<String>()
    )
}

fn over_time(sums: &Sums) -> String {
    let timeline = &sums.timeline;
    if timeline.rows.is_empty() {
        return String::new();
    }
    let plot = |name: &str, columns: &[Parts], class: &str| {
        let peak = plots::peak(columns) / timeline.axis.column_s();
        format!(
            "<div class=\"lane {class}\"><div><b>{name}</b><small>up to {}</small></div>{}<span></span></div>\n",
            show::number(peak.round().max(1.0) as u64),
            plots::stack(columns, &timeline.axis)
        )
    };
    let gpus = sums.has_gpus().then(|| plot("GPUs", &timeline.gpus, "medium"));
    let hints = [
        sums.is_narrowed.then_some("Grey is unassigned, or held by other jobs."),
        timeline.axis.cuts().next().map(|_| "At a dashed line, time with no worker is left out."),
    ];
    let class = if timeline.rows.len() > 16 { "thin" } else { "" };
    format!(
        "<section><h2>Over time <small>{}</small></h2>\n{}{}{}\
         <div class=\"lane heading\"><b>Workers</b><span></span><span>used</span></div>\n{}</section>",
        hints.into_iter().flatten().collect::<Vec<_>>().join(" "),
        plot("Cores", &timeline.cores(), "tall"),
        gpus.unwrap_or_default(),
        plots::ticks(&timeline.axis),
        timeline.rows.iter().map(|row| lane(row, sums, class)).collect::<String>(),
    )
}

fn lane(row: &Row, sums: &Sums, class: &str) -> String {
    let workers: Vec<_> = row.stays.iter().map(|stay| &sums.workers[*stay]).collect();
    let mut cores = Parts::default();
    workers.iter().for_each(|worker| cores.add_scaled(&worker.time.cores, 1.0));
    let lost =
        workers.iter().filter(|worker| worker.stay.end.is_some_and(|end| end != WorkerEnd::Left)).count();
    let (ids, hosts, lost) = match &workers[..] {
        [first, .., last] => (
            format!("{}–{}", first.stay.worker, last.stay.worker),
            format!("{} …", first.stay.host),
            (lost > 0).then(|| format!("<em>{lost} lost</em>")),
        ),
        _ => (
            workers[0].stay.worker.to_string(),
            workers[0].stay.host.clone(),
            (lost > 0).then(|| "<em>lost</em>".into()),
        ),
    };
    format!(
        "<div class=\"lane {class}\"><p title=\"{hosts}\"><small>{ids}</small><span>{hosts}</span>{}</p>{}<span>{}</span></div>\n",
        lost.unwrap_or_default(),
        plots::stack(&row.cores, &sums.timeline.axis),
        words::used(&cores),
        hosts = escaped(hosts),
    )
}
