//! The report in a terminal.

use console::style;

use super::account::Sums;
use super::fit::{self, Fit};
use super::parts::{Part, Parts, Time};
use super::spread::Spread;
use super::steps::StepSums;
use super::words::{self, Scale};
use crate::error::Result;
use crate::show::{self, Table};

/// With their requests, about a screenful.
const STEPS_SHOWN: usize = 12;
const BAR_CELLS: f64 = 20.0;

pub fn print(sums: &mut Sums) -> Result<()> {
    if let Some((percent, rest)) = words::headline(sums) {
        show::print(style(format!("{percent} {rest}")).bold())?;
    }
    show::print(words::scope(sums))?;
    if sums.unix_s().is_none() {
        return Ok(());
    }
    let wholes = words::wholes(sums);
    for (scale, whole) in &wholes {
        show::print("")?;
        print_parts(scale, whole)?;
    }
    sums.steps.keep_largest(STEPS_SHOWN);
    if !sums.steps.kept.is_empty() {
        show::print("")?;
        print_steps(sums, &wholes)?;
    }
    sums.steps.kept.iter().try_for_each(|step| print_fit(step, &wholes[0].0))
}

fn print_parts(scale: &Scale, whole: &Parts) -> Result<()> {
    let (name, total) = (scale.name().to_uppercase(), scale.amount(whole.total()));
    let line = |label: &str, [amount, percent]: [String; 2], bar: String| {
        format!("{label:18} {amount:>width$} {percent:>5}  {bar}", width = total.len()).trim_end().to_owned()
    };
    show::print(style(line(&name, [total.clone(), "100%".into()], String::new())).bold())?;
    for part in Part::ALL {
        let Some(figures) = scale.figures(whole, part) else { continue };
        let bar = style("█".repeat((whole.share(part) * BAR_CELLS).round() as usize));
        let bar = match part {
            Part::Used => bar.green(),
            Part::Idle => bar.yellow(),
            Part::Unmeasured | Part::Running => bar.cyan(),
            Part::Gambled | Part::Outgrown => bar.magenta(),
            Part::Failed | Part::CutOff | Part::Cancelled => bar.red(),
            Part::Forgotten | Part::Unassigned => bar.dim(),
        };
        show::print(line(part.label(), figures, bar.to_string()))?;
    }
    Ok(())
}

fn print_steps(sums: &Sums, wholes: &[(Scale, Parts)]) -> Result<()> {
    let names: Vec<String> = wholes.iter().map(|(scale, _)| scale.name().to_uppercase()).collect();
    let mut headings = vec!["JOB", "NAME", "ATTEMPTS"];
    headings.extend(names.iter().map(String::as_str).chain(["USED"]));
    let row = |id: String, name: String, attempts: u64, time: &Time| {
        let held =
            wholes.iter().zip([&time.cores, &time.gpus]).map(|((scale, _), held)| scale.amount(held.total()));
        [id, name, show::number(attempts)].into_iter().chain(held).chain([words::used(&time.cores)]).collect()
    };
    let of_step = |step: &StepSums| {
        row(show::safe(step.id()), show::safe(&step.sheet.job_name), step.attempts, &step.time)
    };
    let others = Some(&sums.steps.others).filter(|others| others.count > 0);
    let others =
        others.map(|others| row(String::new(), words::others(others), others.attempts, &others.time));
    Table::new(&headings).print(sums.steps.kept.iter().map(of_step).chain(others).collect())
}

fn marks(spread: &Spread, written: fn(f64) -> String) -> String {
    match spread.marks().map(|marks| marks.map(written)) {
        None => String::new(),
        Some([least, .., most]) if least == most => most,
        Some([least, median, high, most]) => format!("{least} to {most}, median {median}, 95% within {high}"),
    }
}

fn print_fit(step: &StepSums, scale: &Scale) -> Result<()> {
    let fit = Fit::of(step);
    let freed = fit::freed(&fit, scale).map(|freed| format!("  ({freed})")).unwrap_or_default();
    show::print("")?;
    show::fields(&[
        ("job", show::safe(format!("{} ({})", step.id(), step.sheet.job_name))),
        ("duration", marks(&step.wall_s, words::seconds)),
        ("memory", marks(&step.max_rss_bytes, words::size)),
        ("asked for", show::safe(fit::asked(step))),
        ("would fit", fit.flags().join(" ") + &freed),
        ("note", fit::cautions(step).join("; ")),
    ])
}
