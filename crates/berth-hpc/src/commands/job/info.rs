//! `berth job info`

use berth_client::json;
use berth_core::Counts;
use berth_core::job::{Bind, Job, Plan, Program, Script, Sink, Step, Template};
use berth_host::script;
use berth_topo::Size;
use berth_wire::api::JobSummary;
use bstr::ByteSlice;
use serde_json::{Value, json};

use crate::error::Result;
use crate::options::Selection;
use crate::show::{self, Table};
use berth_client::Folder;

/// As JSON, one id or `last` gives an object, and anything else an array.
pub fn info(folder: &mut Folder, selections: &[Selection], json: bool) -> Result<()> {
    let mut objects = Vec::new();
    for (position, summary) in folder.jobs(selections)?.iter().enumerate() {
        let (job, steps) = folder.steps(summary.id)?;
        if json {
            objects.push(details_object(summary, &job, &steps));
        } else {
            (position > 0).then(|| show::print("")).transpose()?;
            print_details(summary, &job, &steps)?;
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
        other => other == [Selection::Last],
    };
    match objects.pop_if(|_| names_one) {
        Some(object) => show::print(object),
        None if json => show::print(Value::from(objects)),
        None => Ok(()),
    }
}

fn needs<'a>(step: &Step, steps: &'a [(Step, Counts)]) -> Vec<&'a str> {
    step.plan.needs.iter().filter_map(|need| steps.get(*need as usize)?.0.name.as_deref()).collect()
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
fn options(step @ Step { plan, program, .. }: &Step) -> Vec<String> {
    let text = |template: &Template| show::template(template, step).to_str_lossy().into_owned();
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
        ("cwd", program.cwd.as_ref().map(text)),
        ("stdout", sink(&program.stdout)),
        ("stderr", sink(&program.stderr)),
    ];
    // Values may be secrets, and some variables only carry a placeholder.
    let variables = program
        .environment
        .iter()
        .filter(|(name, _)| !name.starts_with(b"BERTH_FIELD_"))
        .map(|(name, _)| ("env", Some(name.to_str_lossy().into())));
    let valued =
        valued.into_iter().chain(variables).filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    valued.chain(program.nests.then(|| "--nest".into())).collect()
}

fn details_object(summary: &JobSummary, job: &Job, steps: &[(Step, Counts)]) -> Value {
    let step = |(step, counts): &(Step, Counts)| {
        json!({
            "name": step.name,
            "command": Value::from_iter(show::command(step).iter().map(|word| word.to_str_lossy())),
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
    object["steps"] = steps.iter().map(step).collect();
    object
}

fn print_details(summary: &JobSummary, job: &Job, steps: &[(Step, Counts)]) -> Result<()> {
    let plain = steps.first().map(|(step, _)| step).filter(|step| step.name.is_none());
    let of_plain = |text: &dyn Fn(&Step) -> Option<String>| plain.and_then(text).unwrap_or_default();
    let positive = |number: i64| Some(number).filter(|number| *number != 0).map(|number| number.to_string());
    show::fields(&[
        ("job", format!("{} ({})", summary.id, show::safe(&summary.name))),
        ("state", show::state(summary.counts.state())),
        ("tasks", show::counts(&summary.counts)),
        ("ids", of_plain(&|step| Some(console::truncate_str(&step.array.to_string(), 200, "…").into()))),
        ("command", of_plain(&|step| Some(show::shell_line(&show::command(step))))),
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
            show::shell_line(&show::command(step)),
        ]
    };
    show::print("")?;
    Table::new(&["NAME", "TASKS", "NEEDS", "REQUEST", "COMMAND"]).print(steps.iter().map(row).collect())
}
