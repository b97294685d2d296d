//! Requests and limits: the options that may differ from row to row, and that may be changed later.

use std::time::Duration;

use berth_core::job::{Amendment, Limits};
use berth_core::time::Work;
use berth_topo::{Amount, Place, Shape, Want};
use clap::{Args, value_parser};

use super::duration::duration;
use super::values::{
    Memory, Parsed, amount, choice, cores, count, memory, memory_limit, priority, resource, time_limit,
};
use crate::error::{Error, Result, refuse};
use crate::overlay;

type IsStrict = bool;
type KeepsOrder = bool;

#[derive(Clone, PartialEq)]
pub enum Varying<T> {
    Fixed(T),
    /// Text with placeholders, which is read anew for each task.
    Written(String),
}

fn varying<T>(parse: fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Varying<T>> + Clone {
    move |text| {
        if text.contains('{') { Ok(Varying::Written(text.into())) } else { parse(text).map(Varying::Fixed) }
    }
}

impl<T: Clone> Varying<T> {
    fn fixed(&self) -> Option<T> {
        if let Self::Fixed(value) = self { Some(value.clone()) } else { None }
    }

    fn written(&self) -> Option<String> {
        if let Self::Written(text) = self { Some(text.clone()) } else { None }
    }
}

fn fixed<T: Clone>(option: &Option<Varying<T>>) -> Option<T> {
    option.as_ref()?.fixed()
}

fn written<T: Clone>(option: &Option<Varying<T>>) -> Option<String> {
    option.as_ref()?.written()
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct RequestOptions {
    /// Cores for each task; 0.25 shares one [default: 1]
    #[arg(long, visible_alias = "cpus", value_name = "N|all", value_parser = varying(cores), help_heading = "Each task's place")]
    cores: Option<Varying<Want<Amount>>>,
    /// GPUs for each task; 0.5 shares one. Its cores will be beside them
    #[arg(long, value_name = "N|all", value_parser = varying(amount), help_heading = "Each task's place")]
    gpus: Option<Varying<Want<Amount>>>,
    /// Memory to set aside for each task, such as 4G; auto learns it from the job's finished tasks
    #[arg(long, value_name = "SIZE|all|auto", value_parser = varying(memory), help_heading = "Each task's place")]
    mem: Option<Varying<Memory>>,
    /// A custom resource that workers offer with --provide
    #[arg(long, value_name = "NAME=N", value_parser = varying(resource), help_heading = "Each task's place")]
    resource: Vec<Varying<(String, Want<Amount>)>>,
    /// Fewest NUMA nodes now; wait for the fewest possible and bind memory; or most nodes [default: compact]
    #[arg(long, value_name = "compact|numa|spread", value_parser = choice(&[("compact", Place::Compact), ("numa", Place::Numa), ("spread", Place::Spread)]), hide_possible_values = true, help_heading = "Each task's place")]
    place: Option<Place>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct TermOptions {
    #[command(flatten)]
    pub request: RequestOptions,

    /// Run an MPI task of N ranks in all. --cores, --gpus and --mem are then for each rank
    #[arg(long, value_name = "N", value_parser = varying(count), help_heading = "MPI")]
    ranks: Option<Varying<u32>>,
    /// So many ranks on each node
    #[arg(long, value_name = "N", value_parser = varying(count), help_heading = "MPI")]
    ranks_per_node: Option<Varying<u32>>,
    /// On so many nodes [default: the fewest that have room]
    #[arg(long, value_name = "K", value_parser = varying(count), help_heading = "MPI")]
    nodes: Option<Varying<u32>>,

    /// The wall time that a task needs; it starts only where that much is left
    #[arg(long, value_name = "D", value_parser = varying(duration), help_heading = "Limits")]
    time_request: Option<Varying<Duration>>,
    /// The CPU work that a task needs, in power x seconds; it starts only where that fits
    #[arg(long, value_name = "W", value_parser = varying(str::parse::<Amount>), help_heading = "Limits")]
    work: Option<Varying<Amount>>,
    /// End a task after this long, such as 90s, 1h30m or 1:30:00
    #[arg(long, value_name = "D", value_parser = varying(time_limit), help_heading = "Limits")]
    time_limit: Option<Varying<Duration>>,
    /// Time from TERM to KILL [default: 10s]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Limits")]
    grace: Option<Duration>,
    /// Kill a task whose processes use more memory than this
    #[arg(long, value_name = "SIZE", value_parser = varying(memory_limit), help_heading = "Limits")]
    mem_limit: Option<Varying<u64>>,
    /// Run a failed task again, up to N times [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000), help_heading = "Limits")]
    retries: Option<u32>,
    /// Cancel the rest once more than N tasks have failed
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_fails: Option<u64>,
    /// Run at most N tasks at once
    #[arg(long, short = 'j', alias = "jobs", value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000), help_heading = "Limits")]
    max_running: Option<u64>,
    /// Times a task may lose its worker or allocation before it fails; these spend no retry [default: 5]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000), help_heading = "Limits")]
    max_requeues: Option<u32>,
    /// Times a task may be continued before it fails [default: 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000), help_heading = "Limits")]
    max_continues: Option<u32>,
    /// Near a deadline, start a task that has any real chance, or only one whose learned duration fits [default: fill]
    #[arg(long, value_name = "fill|strict", value_parser = choice(&[("fill", false), ("strict", true)]), hide_possible_values = true, help_heading = "Limits")]
    fit: Option<IsStrict>,
    /// Start the tasks that are predicted to be long first, or go by task number [default: best]
    #[arg(long, value_name = "best|given", value_parser = choice(&[("best", false), ("given", true)]), hide_possible_values = true, help_heading = "Job")]
    pub order: Option<KeepsOrder>,
    /// Higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = varying(priority), help_heading = "Job")]
    priority: Option<Varying<i32>>,
}

impl From<RequestOptions> for TermOptions {
    fn from(request: RequestOptions) -> Self {
        Self { request, ..Self::default() }
    }
}

impl RequestOptions {
    fn over(self, base: &Self) -> Self {
        overlay!(self, base; cores, gpus, mem, place; resource: [&base.resource[..], &self.resource].concat())
    }
}

impl TermOptions {
    pub(super) fn over(self, base: &Self) -> Self {
        overlay!(
            self, base;
            ranks, ranks_per_node, nodes, time_request, work, time_limit, grace, mem_limit, retries, max_fails, max_running,
            max_requeues, max_continues, fit, order, priority;
            request: self.request.over(&base.request)
        )
    }

    pub fn limits(&self) -> Limits {
        Limits { max_running: self.max_running, max_fails: self.max_fails }
    }

    pub(crate) fn has_ranks(&self) -> bool {
        self.shape_options().iter().any(|(_, option)| option.is_some())
    }

    fn shape_options(&self) -> [(&'static str, &Option<Varying<u32>>); 3] {
        [("ranks", &self.ranks), ("ranks-per-node", &self.ranks_per_node), ("nodes", &self.nodes)]
    }

    fn shape_varies(&self) -> bool {
        self.shape_options().iter().any(|(_, option)| written(option).is_some())
    }

    /// What is the same for all tasks.
    pub(crate) fn fixed(&self) -> Result<Amendment> {
        let RequestOptions { cores, gpus, mem, resource, place } = &self.request;
        let [ranks, per_node, nodes] =
            self.shape_options().map(|(_, option)| fixed(option).filter(|_| !self.shape_varies()));
        Ok(Amendment {
            cores: fixed(cores),
            gpus: fixed(gpus),
            memory_bytes: fixed(mem)
                .map(|memory| if let Memory::Stated(want) = memory { want } else { Want::Exactly(0) }),
            learns_memory: fixed(mem) == Some(Memory::Auto),
            max_continues: self.max_continues,
            is_strict: self.fit,
            // One at a time, no order ends sooner than the one that was given.
            keeps_order: self.order.or((self.max_running == Some(1)).then_some(true)),
            custom: resource.iter().filter_map(Varying::fixed).collect(),
            place: *place,
            shape: Shape::new(ranks, per_node, nodes).map_err(Error::Refused)?,
            priority: fixed(&self.priority),
            retries: self.retries,
            max_requeues: self.max_requeues,
            time_request: fixed(&self.time_request),
            work: fixed(&self.work).map(Work),
            time_limit: fixed(&self.time_limit),
            memory_limit_bytes: fixed(&self.mem_limit),
            grace: self.grace,
            limits: self.limits(),
        })
    }

    /// For changing a job, whose entries are not at hand.
    pub fn amendment(&self) -> Result<Amendment> {
        match self.varying().into_iter().find(|(_, text)| text.contains('{')) {
            Some((name, text)) => {
                refuse!("--{name} {text}: placeholders count only when a job is submitted; give a value")
            }
            None => self.fixed(),
        }
    }

    /// The rest, by name. The options of the shape are only ever read together.
    pub(crate) fn varying(&self) -> Vec<(&'static str, String)> {
        let own = [
            ("cores", written(&self.request.cores)),
            ("gpus", written(&self.request.gpus)),
            ("mem", written(&self.request.mem)),
            ("time-request", written(&self.time_request)),
            ("work", written(&self.work)),
            ("time-limit", written(&self.time_limit)),
            ("mem-limit", written(&self.mem_limit)),
            ("priority", written(&self.priority)),
        ];
        let resources = self.request.resource.iter().map(|resource| ("resource", resource.written()));
        let shape = self.shape_options().into_iter().filter(|_| self.shape_varies());
        let shape = shape
            .map(|(name, option)| (name, written(option).or(fixed(option).map(|count| count.to_string()))));
        own.into_iter().chain(resources).chain(shape).filter_map(|(name, text)| Some((name, text?))).collect()
    }

    /// Reads one of those, now that its placeholders are filled in. The parser of flags would take a hundred times as long.
    pub(crate) fn set(&mut self, name: &str, text: &str) -> Parsed<()> {
        fn read<T>(option: &mut Option<Varying<T>>, value: Parsed<T>) -> Parsed<()> {
            value.map(|value| *option = Some(Varying::Fixed(value)))
        }
        match name {
            "cores" => read(&mut self.request.cores, cores(text)),
            "gpus" => read(&mut self.request.gpus, amount(text)),
            "mem" => read(&mut self.request.mem, memory(text)),
            "resource" => resource(text).map(|resource| self.request.resource.push(Varying::Fixed(resource))),
            "ranks" => read(&mut self.ranks, count(text)),
            "ranks-per-node" => read(&mut self.ranks_per_node, count(text)),
            "nodes" => read(&mut self.nodes, count(text)),
            "time-request" => read(&mut self.time_request, duration(text)),
            "work" => read(&mut self.work, text.parse()),
            "time-limit" => read(&mut self.time_limit, time_limit(text)),
            "mem-limit" => read(&mut self.mem_limit, memory_limit(text)),
            "priority" => read(&mut self.priority, priority(text)),
            _ => Err("this Berth does not know that option".into()),
        }
    }
}
