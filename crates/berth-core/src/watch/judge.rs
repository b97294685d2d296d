//! From the readings of one task to its findings. No single reading makes one.
//!
//! A finding about waste is withdrawn when later readings speak against it. So a program that reads
//! its input on one core and then computes on all ends with none.

use berth_topo::{CpuSet, GpuToken};

use super::{Fault, Finding, Kind};

/// Evidence must last this long, which outlasts the start of most programs.
const LASTING_S: f32 = 4.5;
/// Masks and memory are read, not estimated, so two readings this far apart will do. Libraries that
/// probe the machine widen their mask for some milliseconds.
const CONFIRMED_S: f32 = 0.8;
/// A rank with a single core is idle only after this long. Many such tasks wait for a while, and
/// little is lost by it.
const LASTING_ALONE_S: f32 = 60.0;
/// What is over stays a finding if it took this share of the task's time.
const TELLING_SHARE: f32 = 0.25;
/// Cores are idle when at most this share of them has been busy, over the task's life.
const IDLE_SHARE: f32 = 0.6;
const IDLE_SHARE_ALONE: f32 = 0.1;
/// Once found idle, a task must pass the bound by this much, so that one near it does not flicker.
const IDLE_SLACK: f32 = 1.15;
/// NVIDIA's idle GPUs sometimes show a percent or two.
const IDLE_GPU_PERCENT: u8 = 2;
/// The load of others that counts: this much of a core, and this share of the task's cores. The
/// kernel and the worker itself cause less.
const FOREIGN_CORES: f32 = 0.3;
const FOREIGN_SHARE: f32 = 0.03;
/// A task that wants less than this of a core loses nothing to others.
const WORKING_CORES: f32 = 0.5;
/// Figures are reported anew each time that the task's age has grown by this factor.
const REFRESH: f32 = 3.0;

/// What a task holds on one node.
#[derive(Clone, Debug, Default)]
pub struct Given {
    pub cores: f32,
    pub cpus: CpuSet,
    pub threads_per_core: u32,
    pub gpus: Vec<GpuToken>,
    /// Zero if it asked for none.
    pub memory_bytes: u64,
    pub ranks: Option<u32>,
    /// Whether its cores exist. Those of a described machine do not.
    pub is_real: bool,
}

/// What it did since the last reading.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub span_s: f32,
    /// The cores that it would have kept busy, had it never had to wait for one.
    pub wanted_cores: f32,
    /// Those that ran, or waited to, for most of the time.
    pub busy_threads: u32,
    /// On how many of its cores these may run, if that is not all of them.
    pub room: Option<u32>,
    /// The CPUs in its masks that are not its own.
    pub strays: CpuSet,
    /// What other processes used of cores that are its alone.
    pub foreign_cores: f32,
    pub memory_bytes: u64,
    /// For each of its GPUs.
    pub gpu_percents: Vec<Option<u8>>,
}

/// How long something has been so, and its mean figure meanwhile.
#[derive(Default)]
struct Evidence {
    total_s: f32,
    readings: u32,
    streak_s: f32,
    streak: u32,
    sum: f32,
}

impl Evidence {
    fn add(&mut self, figure: Option<f32>, span_s: f32) {
        let Some(figure) = figure else { return (self.streak_s, self.streak) = (0.0, 0) };
        // Of the time before the first reading of a streak, nothing is sure.
        self.streak_s += if self.streak > 0 { span_s } else { 0.0 };
        (self.total_s, self.sum) = (self.total_s + span_s, self.sum + figure * span_s);
        (self.readings, self.streak) = (self.readings + 1, self.streak + 1);
    }

    fn is_confirmed(&self) -> bool {
        self.streak_s >= CONFIRMED_S
    }

    fn lasting(&self, age_s: f32) -> Option<f32> {
        let is_telling = self.readings > 1 && self.total_s >= LASTING_S.max(age_s * TELLING_SHARE);
        (is_telling || self.streak_s >= LASTING_S).then(|| self.sum / self.total_s)
    }
}

#[derive(Default)]
pub struct Judge {
    given: Given,
    age_s: f32,
    readings: u32,
    wanted_core_s: f32,
    straying: Evidence,
    strays: CpuSet,
    crowding: Evidence,
    room: u32,
    foreign: Evidence,
    excess: Evidence,
    most_memory_bytes: u64,
    /// For each GPU, the highest use seen.
    gpu_peaks: Vec<Option<u8>>,
    reported: Vec<Finding>,
    reported_at_s: f32,
    reported_memory_bytes: u64,
}

impl Judge {
    pub fn new(given: Given) -> Self {
        Self { gpu_peaks: vec![None; given.gpus.len()], given, ..Self::default() }
    }

    pub fn given(&self) -> &Given {
        &self.given
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.reported.iter().map(Finding::kind).collect()
    }

    /// Gives all the task's findings, if there is news among them.
    pub fn hear(&mut self, reading: &Reading) -> Option<Vec<Finding>> {
        self.note(reading);
        let ranks = self.given.ranks;
        let findings: Vec<Finding> = self.faults().map(|fault| Finding { fault, ranks }).collect();
        let is_news = !findings.iter().map(Finding::kind).eq(self.reported.iter().map(Finding::kind))
            || self.most_memory_bytes > self.reported_memory_bytes + self.reported_memory_bytes / 10
            || (findings != self.reported && self.age_s >= self.reported_at_s * REFRESH);
        is_news.then(|| {
            (self.reported_at_s, self.reported_memory_bytes) = (self.age_s, self.most_memory_bytes);
            self.reported.clone_from(&findings);
            findings
        })
    }

    fn cores(&self) -> u32 {
        self.given.cores.ceil() as u32
    }

    fn note(&mut self, reading: &Reading) {
        let (given, span_s) = (&self.given, reading.span_s);
        (self.age_s, self.readings) = (self.age_s + span_s, self.readings + 1);
        self.wanted_core_s += reading.wanted_cores * span_s;

        self.straying.add((!reading.strays.is_empty()).then_some(0.0), span_s);
        if self.straying.is_confirmed() {
            self.strays.extend(reading.strays.iter());
        }
        let is_over = (1..reading.memory_bytes).contains(&given.memory_bytes);
        self.excess.add(is_over.then_some(0.0), span_s);
        if self.excess.is_confirmed() {
            self.most_memory_bytes = self.most_memory_bytes.max(reading.memory_bytes);
        }
        // Ranks that share cores by request have a thread each.
        let room = reading.room.unwrap_or(self.cores());
        let is_crowded = reading.busy_threads > (room * given.threads_per_core).max(self.sharing_ranks());
        self.crowding.add(is_crowded.then_some(reading.busy_threads as f32), span_s);
        self.room = if is_crowded { room } else { self.room };

        let is_disturbed = reading.wanted_cores >= WORKING_CORES
            && reading.foreign_cores >= FOREIGN_CORES.max(given.cores * FOREIGN_SHARE);
        self.foreign.add(is_disturbed.then_some(reading.foreign_cores), span_s);
        for (peak, percent) in self.gpu_peaks.iter_mut().zip(&reading.gpu_percents) {
            *peak = (*peak).max(*percent);
        }
    }

    fn sharing_ranks(&self) -> u32 {
        self.given.ranks.filter(|ranks| *ranks > self.cores()).unwrap_or(0)
    }

    /// In the order of their kinds.
    fn faults(&self) -> impl Iterator<Item = Fault> {
        let Given { cpus, memory_bytes, is_real, .. } = &self.given;
        let outside = (!self.strays.is_empty())
            .then(|| Fault::Outside { given: cpus.clone(), strays: self.strays.clone() });
        let memory = (self.most_memory_bytes > 0)
            .then_some(Fault::Memory { asked_bytes: *memory_bytes, used_bytes: self.most_memory_bytes });
        let crowded = self.crowding.lasting(self.age_s).map(|threads| Fault::Crowded {
            threads: threads.round() as u32,
            room: self.room,
            cores: self.cores(),
        });
        let foreign =
            self.foreign.lasting(self.age_s).map(|cores| Fault::ForeignLoad { cpus: cpus.clone(), cores });
        let of_hardware = [crowded, self.idle_gpus(), self.idle_cores(), foreign];
        [outside, memory].into_iter().chain(of_hardware.into_iter().filter(|_| *is_real)).flatten()
    }

    fn has_lasted(&self, least_s: f32) -> bool {
        self.readings > 1 && self.age_s >= least_s
    }

    fn idle_cores(&self) -> Option<Fault> {
        let (held, busy) = (self.given.cores, self.wanted_core_s / self.age_s);
        let (share, least_s) = match held / self.given.ranks.unwrap_or(1) as f32 {
            2.0.. => (IDLE_SHARE, LASTING_S),
            // A GPU needs a core to feed it, however seldom.
            1.0.. if self.given.gpus.is_empty() => (IDLE_SHARE_ALONE, LASTING_ALONE_S),
            _ => return None,
        };
        let was_idle = self.reported.iter().any(|finding| finding.kind() == Kind::IdleCores);
        let most = held * share * if was_idle { IDLE_SLACK } else { 1.0 };
        (self.has_lasted(least_s) && busy <= most).then_some(Fault::IdleCores { held, busy })
    }

    fn idle_gpus(&self) -> Option<Fault> {
        let peaks = self.given.gpus.iter().zip(&self.gpu_peaks);
        let idle: Vec<GpuToken> = peaks
            .filter(|(_, peak)| peak.is_some_and(|peak| peak <= IDLE_GPU_PERCENT))
            .map(|(token, _)| token.clone())
            .collect();
        (self.has_lasted(LASTING_S) && !idle.is_empty())
            .then_some(Fault::IdleGpus { idle, held: self.given.gpus.len() as u32 })
    }
}
