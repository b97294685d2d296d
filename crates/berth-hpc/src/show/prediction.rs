//! What the server expects of a task or of jobs, in words.

use std::time::Duration;

use berth_core::State;
use berth_core::learn::Prediction;
use berth_topo::Size;
use berth_wire::api::JobSummary;
use serde_json::{Value, json};

use super::{count, duration, number, safe};

/// Whole sentences, each after a space.
pub fn sentences(prediction: &Prediction, state: State) -> String {
    let Prediction { typical, range: (low, high), aspects, own, inherited, at_least, memory_bytes } =
        prediction;
    let mut text = String::new();
    if let Some(grounds) = grounds(*own, *inherited) {
        let [typical, low, high] = [typical, low, high].map(|time| duration(*time));
        let range = if low == high { String::new() } else { format!(" ({low} to {high})") };
        let aspects = match &Vec::from_iter(aspects.iter().map(safe))[..] {
            [] => String::new(),
            [only] => format!("{only} in "),
            [first @ .., last] => format!("{} and {last} in ", first.join(", ")),
        };
        text += &format!(" It should take about {typical}{range}, judging by {aspects}{grounds}.");
    }
    match state {
        _ if at_least.is_zero() => {}
        State::Running => text += &format!(" It takes at least {}.", duration(*at_least)),
        _ => text += &format!(" It takes more than {}, after which it was cut off.", duration(*at_least)),
    }
    match memory_bytes {
        None => {}
        Some(0) => text += " How much memory it needs is not known yet.",
        Some(bytes) => text += &format!(" --mem auto gives it {}.", Size(*bytes)),
    }
    text
}

fn grounds(own: u64, inherited: u64) -> Option<String> {
    Some(match (own, inherited) {
        (0, 0) => return None,
        (_, 0) => format!("{} of this job", count(own, "finished task")),
        (0, _) => format!("{} of earlier jobs with the same command", count(inherited, "finished task")),
        _ => format!("{} of this job and {} of earlier ones", count(own, "finished task"), number(inherited)),
    })
}

pub fn object(prediction: &Prediction) -> Value {
    let Prediction { typical, range: (low, high), aspects, own, inherited, at_least, memory_bytes } =
        prediction;
    let seconds = |time: &Duration| (*own > 0 || *inherited > 0).then_some(time.as_secs_f64());
    json!({
        "wall_s": seconds(typical),
        "low_s": seconds(low),
        "high_s": seconds(high),
        "at_least_s": at_least.as_secs_f64(),
        "judged_by": aspects,
        "own_tasks": own,
        "earlier_tasks": inherited,
        "memory_bytes": memory_bytes.filter(|bytes| *bytes > 0),
    })
}

/// Until several jobs have ended.
#[derive(Debug, PartialEq)]
pub enum TimeLeft {
    About(Duration),
    /// The server can tell only of some.
    AtLeast(Duration),
}

impl TimeLeft {
    /// Each job's time is for as many tasks at once as now. Those that end first leave their places to the
    /// others, which helps only a job that has tasks waiting.
    pub fn of<'a>(jobs: impl IntoIterator<Item = &'a JobSummary>) -> Option<Self> {
        let (mut busy_s, mut places, mut longest_tail_s, mut is_whole) = (0.0, 0.0, 0.0f64, true);
        for job in jobs.into_iter().filter(|job| job.counts.unfinished() > 0) {
            let Some(left_s) = job.time_to_finish.map(|left| left.as_secs_f64()) else {
                is_whole = false;
                continue;
            };
            let running = job.counts[State::Running].max(1) as f64;
            (busy_s, places) = (busy_s + left_s * running, places + running);
            if job.counts[State::Waiting] == 0 {
                longest_tail_s = longest_tail_s.max(left_s);
            }
        }
        let left_s = (places > 0.0).then(|| longest_tail_s.max(busy_s / places))?;
        let left = Duration::try_from_secs_f64(left_s.ceil()).ok()?;
        Some(if is_whole { Self::About(left) } else { Self::AtLeast(left) })
    }

    pub fn whole(self) -> Option<Duration> {
        if let Self::About(left) = self { Some(left) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use berth_core::{Counts, JobId};

    use super::*;

    #[test]
    fn a_prediction_says_what_it_rests_on() {
        let minutes = |count: u64| Duration::from_secs(count * 60);
        let full = Prediction {
            typical: minutes(12),
            range: (minutes(9), minutes(15)),
            aspects: vec!["{size}".into(), "{\x1b}".into(), "the size of its input".into()],
            own: 214,
            inherited: 40,
            at_least: minutes(5),
            memory_bytes: Some(2 << 30),
        };
        assert_eq!(
            sentences(&full, State::Waiting),
            format!(
                " It should take about 12m00s (9m00s to 15m00s), judging by {{size}}, {} and the size of its input in \
                 214 finished tasks of this job and 40 of earlier ones. It takes more than 5m00s, after which it was \
                 cut off. --mem auto gives it {}.",
                safe("{\x1b}"),
                Size(2 << 30)
            )
        );
        let only_memory = Prediction { memory_bytes: Some(0), ..Prediction::default() };
        assert_eq!(sentences(&only_memory, State::Running), " How much memory it needs is not known yet.");
        assert!(object(&only_memory)["wall_s"].is_null());
    }

    #[test]
    fn jobs_share_their_places_but_not_their_last_tasks() {
        let job = |running, waiting, left_s: Option<u64>| {
            let mut counts = Counts::waiting(waiting);
            counts[State::Running] = running;
            JobSummary {
                id: JobId(1),
                name: String::new(),
                counts,
                submitted_ms: 0,
                finished_ms: None,
                intake: Default::default(),
                is_held: false,
                time_to_finish: left_s.map(Duration::from_secs),
            }
        };
        let [short, long, tail, unknown, done] =
            [job(3, 0, Some(10)), job(1, 9, Some(90)), job(1, 0, Some(90)), job(0, 5, None), job(0, 0, None)];
        assert_eq!(TimeLeft::of([&short, &long, &done]), Some(TimeLeft::About(Duration::from_secs(30))));
        assert_eq!(TimeLeft::of([&short, &tail]), Some(TimeLeft::About(Duration::from_secs(90))));
        assert_eq!(TimeLeft::of([&short, &unknown]), Some(TimeLeft::AtLeast(Duration::from_secs(10))));
        assert_eq!(TimeLeft::of([&unknown, &done]), None);
    }
}
