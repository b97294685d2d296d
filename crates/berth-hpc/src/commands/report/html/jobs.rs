//! The page's table of jobs.

use super::super::fit::{self, Fit};
use super::super::parts::{Parts, Time};
use super::super::spread::Spread;
use super::super::steps::{StepSums, Steps};
use super::super::words::{self, Scale};
use super::{escaped, plots};
use crate::show;

pub fn table(steps: &Steps, wholes: &[(Scale, Parts)]) -> String {
    if steps.kept.is_empty() {
        return String::new();
    }
    let others = Some(&steps.others).filter(|others| others.count > 0).map(|others| {
        format!(
            "<tr><td><b>{}</b><small>{}</small><td>{}<td colspan=3>",
            words::others(others),
            show::count(others.attempts, "attempt"),
            held(&others.time, wholes)
        )
    });
    format!(
        "<section class=wide><h2>Jobs <small>Durations and memory are those of the attempts that succeeded.</small></h2>\
         <table class=jobs><tr><th>Job<th>Held<th>Duration<th>Memory<th>Request that would have fitted\n{}{}</table></section>",
        steps.kept.iter().map(|step| row(step, wholes)).collect::<String>(),
        others.unwrap_or_default()
    )
}

fn held(time: &Time, wholes: &[(Scale, Parts)]) -> String {
    let kinds = wholes.iter().zip([&time.cores, &time.gpus]).filter(|(_, held)| held.total() > 0.0);
    let kinds = kinds.map(|((scale, _), held)| {
        let used =
            Some(words::used(held)).filter(|used| !used.is_empty()).map(|used| format!(", {used} used"));
        let (amount, name) = (scale.amount(held.total()), scale.name());
        format!("{}<small>{amount} {name}{}</small>", plots::bar(held), used.unwrap_or_default())
    });
    kinds.collect()
}

fn spread(spread: &Spread, written: fn(f64) -> String) -> String {
    match spread.marks().map(|marks| marks.map(written)) {
        None => String::new(),
        Some([least, .., most]) if least == most => most,
        Some([least, median, high, most]) => format!(
            "<div title=\"95% within {high}\">{}<small class=ends><span>{least}</span><span>{most}</span></small>\
             <small>median {median}</small></div>",
            plots::histogram(spread)
        ),
    }
}

fn row(step: &StepSums, wholes: &[(Scale, Parts)]) -> String {
    let (fit, sheet) = (Fit::of(step), &step.sheet);
    let of_job = if sheet.step_name.is_some() { format!(" ({})", sheet.job_name) } else { String::new() };
    let cautions = fit::cautions(step).into_iter().map(|caution| format!("<em>{caution}</em>"));
    format!(
        "<tr><td><b>{}</b><small>job {}{}</small><small>{}</small><td>{}<td>{}<td>{}<td>{}<small>asked for {}</small>{}{}\n",
        escaped(sheet.step_name.as_ref().unwrap_or(&sheet.job_name)),
        sheet.job,
        escaped(of_job),
        show::count(step.attempts, "attempt"),
        held(&step.time, wholes),
        spread(&step.wall_s, words::seconds),
        spread(&step.max_rss_bytes, words::size),
        Some(fit.flags().join(" "))
            .filter(|flags| !flags.is_empty())
            .map_or(String::new(), |flags| format!("<code>{flags}</code>")),
        escaped(fit::asked(step)),
        fit::freed(&fit, &wholes[0].0).map(|freed| format!("<strong>{freed}</strong>")).unwrap_or_default(),
        cautions.collect::<String>()
    )
}
