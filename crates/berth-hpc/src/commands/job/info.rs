//! `berth job info`

use std::collections::{BTreeMap, BTreeSet};

use berth_client::{Folder, json};
use berth_core::Counts;
use berth_core::job::{Array, Bind, Job, Plan, Program, Scratch, Script, Sink, Step, Template};
use berth_host::script;
use berth_topo::Size;
use berth_wire::api::JobSummary;
use bstr::ByteSlice;
use serde_json::{Value, json};

use crate::error::Result;
use crate::options::Selection;
use crate::show::prediction::TimeLeft;
use crate::show::{self, Table};

/// As JSON, one id or `last` gives an object, and anything else an array.
pub fn info(folder: &mut Folder, selections: &[Selection], json: bool) -> Result<()> {
    let mut objects = Vec::new();
    for (position, summary) in folder.jobs(selections)?.iter().enumerate() {
        let (job, parts) = folder.steps(summary.id)?;
        let ids = ids(&parts);
        let mut steps = wholes(parts);
        steps.extend(
            job.pattern
                .as_ref()
                .filter(|_| steps.is_empty())
                .map(|pattern| (0, (pattern.step.clone(), Counts::default()))),
        );
        if json {
            objects.push(details_object(summary, &job, &steps));
        } else {
            (position > 0).then(|| show::print("")).transpose()?;
            print_details(summary, &job, &steps, ids)?;
            for tally in folder.serious_findings(&[summary.id])? {
                show::print(format_args!(
                    "\n{}\n{}",
                    show::findings::of_tally(&tally),
                    show::findings::advice(&tally.example.finding)
                ))?;
            }
        }
    }
    let names_one = match selections {
        [Selection::Ids(ranges)] => matches!(&ranges[..], [range] if range.end - range.start == 1),
        other => matches!(other, [Selection::Last | Selection::Name(_)]),
    };
    match objects.pop_if(|_| names_one) {
        Some(object) => show::print(object),
        None if json => show::print(Value::from(objects)),
        None => Ok(()),
    }
}

/// Steps as the user has given them, by the position of their first part. Each is its first part that has not been
/// dropped, with the counts of all.
pub type Wholes = BTreeMap<u32, (Step, Counts)>;

pub fn wholes(parts: Vec<(Step, Counts)>) -> Wholes {
    let mut wholes = Wholes::new();
    for ((step, counts), position) in
        parts.into_iter().zip(0..).filter(|((step, _), _)| !step.plan.is_dropped)
    {
        let head = if step.name.is_none() { 0 } else { step.plan.head.unwrap_or(position) };
        wholes.entry(head).or_insert((step, Counts::default())).1 += counts;
    }
    wholes
}

/// Of a job that is no workflow.
fn ids(parts: &[(Step, Counts)]) -> String {
    let mut arrays: Vec<Array> = Vec::new();
    for (step, _) in parts.iter().filter(|(step, _)| step.name.is_none() && !step.plan.is_dropped) {
        match arrays.last_mut().filter(|last| last.last() < Some(step.array.id(0))) {
            Some(last) => step.array.stretches(0..u64::MAX).for_each(|stretch| last.push(stretch)),
            None => arrays.push(step.array.clone()),
        }
    }
    console::truncate_str(&Vec::from_iter(arrays.iter().map(Array::to_string)).join(","), 200, "…").into()
}

fn needs<'a>(step: &Step, steps: &'a Wholes) -> Vec<&'a str> {
    step.plan.needs.iter().filter_map(|need| steps.get(need)?.0.name.as_deref()).collect()
}

/// The jobs whose tasks its own follow.
fn followed(steps: &Wholes) -> BTreeSet<u64> {
    steps.values().flat_map(|(step, _)| &step.plan.follows).filter_map(|follow| Some(follow.job?.0)).collect()
}

fn script_state(script: &Script) -> String {
    let state = match script.text {
        Some(_) => ", as it was at submission",
        None if script::has_changed(script) => {
            ", which has changed since submission; tasks run it as it is when they start"
        }
        None => "",
    };
    show::safe(&script.path[..]) + state
}

/// Those that are not at their defaults, apart from the request, times and retries.
fn options(Step { plan, program, .. }: &Step) -> Vec<String> {
    let text = |template: &Template| template.spelled(&program.columns).to_str_lossy().into_owned();
    let sink = |sink: &Sink| sink.file().map(text).or((*sink == Sink::Discard).then(|| "none".into()));
    let valued = [
        ("mem-limit", program.memory_limit_bytes.map(|bytes| Size(bytes).to_string().replace(' ', ""))),
        ("bind", (program.bind != Bind::Cores).then(|| format!("{:?}", program.bind).to_lowercase())),
        ("threads-per-core", (program.threads_per_core != 1).then(|| program.threads_per_core.to_string())),
        ("launcher", program.launcher.kind.map(|kind| kind.name().into())),
        ("visible-gpus", program.shows_task_gpus.then(|| "task".into())),
        (
            "warn",
            plan.timing
                .warning
                .map(|(signal, ahead)| format!("{}@{}", show::signal_name(signal), show::duration(ahead))),
        ),
        ("grace", (program.grace != Program::DEFAULT_GRACE).then(|| show::duration(program.grace))),
        ("leftovers", program.waits_for_leftovers.then(|| "wait".into())),
        (
            "max-requeues",
            (plan.max_requeues != Plan::DEFAULT_MAX_REQUEUES).then(|| plan.max_requeues.to_string()),
        ),
        ("batch", program.batch.map(|count| count.to_string())),
        ("before", program.before.as_ref().map(|hook| hook.written.to_str_lossy().into())),
        ("then", program.then.as_ref().map(|hook| hook.written.to_str_lossy().into())),
        ("stdin", program.stdin.as_ref().map(text)),
        ("cwd", program.cwd.as_ref().map(text)),
        ("stdout", sink(&program.stdout).or(program.rank_files[0].as_ref().map(text))),
        ("stderr", sink(&program.stderr).or(program.rank_files[1].as_ref().map(text))),
        ("setup", program.setup.as_ref().map(|setup| setup.to_str_lossy().into())),
        ("container", program.container.as_ref().map(|container| text(&container.image))),
    ];
    // Values may be secrets, and some variables only carry a placeholder.
    let variables = program
        .environment
        .iter()
        .filter(|(name, value)| !name.starts_with(b"BERTH_") || value.as_literal().is_some())
        .map(|(name, _)| ("env", Some(name.to_str_lossy().into())));
    let Scratch { inputs, outputs } = program.scratch.as_deref().cloned().unwrap_or_default();
    let output = |(pattern, folder): &(Template, Template)| {
        format!("{}:{}", text(pattern), text(folder)).trim_end_matches(':').into()
    };
    let switches =
        [("--nest", program.nests), ("--label", program.labels), ("--scratch", program.scratch.is_some())];
    let valued = valued
        .into_iter()
        .chain(inputs.iter().map(|(path, _)| ("stage-in", Some(text(path)))))
        .chain(outputs.iter().map(|pair| ("stage-out", Some(output(pair)))))
        .chain(program.copies.iter().map(|copy| ("template", Some(text(&copy.name)))))
        .chain(variables)
        .filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    valued.chain(switches.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.into())).collect()
}

fn details_object(summary: &JobSummary, job: &Job, steps: &Wholes) -> Value {
    let step = |(step, counts): &(Step, Counts)| {
        json!({
            "name": step.name,
            "command": Value::from_iter(step.program.spelled().iter().map(|word| word.to_str_lossy())),
            "request": show::requests(&step.plan),
            "priority": step.plan.priority,
            "options": options(step),
            "needs": needs(step, steps),
            "counts": json::CountsByState(*counts),
        })
    };
    let mut object = json!(json::Job::from(summary));
    object["folder"] = job.folder.to_str_lossy().into();
    object["script_changed"] = job.script.as_ref().map(script::has_changed).into();
    object["after"] = job.after.iter().map(|earlier| earlier.0).collect();
    object["after_any"] = job.tolerates.iter().map(|earlier| earlier.0).collect();
    object["after_each"] = followed(steps).into_iter().collect();
    object["steps"] = steps.values().map(step).collect();
    object
}

fn print_details(summary: &JobSummary, job: &Job, steps: &Wholes, ids: String) -> Result<()> {
    let plain = steps.values().next().map(|(step, _)| step).filter(|step| step.name.is_none());
    let of_plain = |text: &dyn Fn(&Step) -> Option<String>| plain.and_then(text).unwrap_or_default();
    let positive = |number: i64| Some(number).filter(|number| *number != 0).map(|number| number.to_string());
    show::fields(&[
        ("job", format!("{} ({})", summary.id, show::safe(&summary.name))),
        ("state", show::job_state(summary)),
        ("tasks", show::counts(&summary.counts)),
        (
            "time left",
            TimeLeft::of([summary])
                .and_then(TimeLeft::whole)
                .map(|left| format!("about {}", show::duration(left)))
                .unwrap_or_default(),
        ),
        ("ids", ids),
        ("command", of_plain(&|step| Some(show::shell_line(&step.program.spelled())))),
        ("request", of_plain(&|step| Some(show::requests(&step.plan)))),
        (
            "memory limit",
            of_plain(&|step| step.program.memory_limit_bytes.map(|bytes| Size(bytes).to_string())),
        ),
        ("time request", of_plain(&|step| step.plan.timing.request.map(show::duration))),
        ("work", of_plain(&|step| step.plan.timing.work.map(|work| work.0.to_string()))),
        ("time limit", of_plain(&|step| step.plan.timing.limit.map(show::duration))),
        ("retries", of_plain(&|step| positive(step.plan.retries.into()))),
        ("priority", of_plain(&|step| positive(step.plan.priority.into()))),
        ("max running", job.limits.max_running.map(show::number).unwrap_or_default()),
        ("max fails", job.limits.max_fails.map(show::number).unwrap_or_default()),
        ("after", job.after.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")),
        ("after each", Vec::from_iter(followed(steps).iter().map(u64::to_string)).join(",")),
        (
            "options",
            of_plain(&|step| {
                Some(show::shell_line(&Vec::from_iter(
                    options(step)
                        .into_iter()
                        .filter(|option| !option.starts_with("--mem-limit"))
                        .map(Vec::from),
                )))
            }),
        ),
        ("on finish", job.on_finish.as_ref().map(|text| show::safe(&text[..])).unwrap_or_default()),
        ("script", job.script.as_ref().map(script_state).unwrap_or_default()),
        ("umask", job.umask.map(|umask| format!("{umask:04o}")).unwrap_or_default()),
        (
            "ulimit",
            job.ulimits
                .iter()
                .filter(|limit| limit.is_chosen)
                .map(|limit| limit.kind.as_option(limit.soft))
                .collect::<Vec<_>>()
                .join(" "),
        ),
        ("folder", show::safe(&job.folder[..])),
        ("submitted", show::time(summary.submitted_ms)),
        (
            "finished",
            summary
                .finished_ms
                .map(|ms| {
                    format!("{}, after {}", show::time(ms), show::since(summary.submitted_ms, Some(ms)))
                })
                .unwrap_or_default(),
        ),
    ])?;
    if plain.is_some() {
        return Ok(());
    }
    let row = |(step, counts): &(Step, Counts)| {
        let name = show::safe(step.name.as_deref().unwrap_or_default());
        vec![
            name,
            show::counts(counts),
            show::safe(needs(step, steps).join(",")),
            show::requests(&step.plan),
            show::shell_line(&step.program.spelled()),
        ]
    };
    show::print("")?;
    Table::new(&["NAME", "TASKS", "NEEDS", "REQUEST", "COMMAND"]).print(steps.values().map(row).collect())
}
