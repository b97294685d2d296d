//! The load of each CPU, from `/proc/stat`.

use berth_topo::{Cpu, CpuSet};

/// By CPU number: its ticks in processes, and all its ticks.
pub struct CpuClock(Vec<[u64; 2]>);

/// By CPU number, from 0 to 1.
pub struct Loads(Vec<f32>);

impl CpuClock {
    pub fn start() -> Self {
        Self::parse(&berth_host::procfs::cpu_times())
    }

    /// Interrupts and what a hypervisor takes are nobody's load. CPUs that are offline have no line.
    fn parse(text: &str) -> Self {
        let mut ticks = Vec::new();
        for line in text.lines().skip(1).map_while(|line| line.strip_prefix("cpu")) {
            let mut numbers = line.split(' ').map(|number| number.parse::<u64>().unwrap_or(0));
            let cpu = numbers.next().unwrap_or(0) as u16 as usize;
            ticks.resize(ticks.len().max(cpu + 1), [0; 2]);
            // User, nice and system; then idle, I/O wait, two kinds of interrupts, and stolen.
            let busy: u64 = numbers.by_ref().take(3).sum();
            ticks[cpu] = [busy, busy + numbers.take(5).sum::<u64>()];
        }
        Self(ticks)
    }

    /// The loads since the last call.
    pub fn lap(&mut self) -> Loads {
        let before = std::mem::replace(self, Self::start());
        self.since(&before)
    }

    fn since(&self, before: &Self) -> Loads {
        let load = |(now, before): (&[u64; 2], &[u64; 2])| {
            let [busy, all] = [0, 1].map(|which| now[which].saturating_sub(before[which]));
            (busy as f32 / all.max(1) as f32).min(1.0)
        };
        Loads(self.0.iter().zip(&before.0).map(load).collect())
    }
}

impl Loads {
    fn of(&self, cpu: Cpu) -> f32 {
        self.0.get(usize::from(cpu.0)).copied().unwrap_or(0.0)
    }

    pub fn percents(&self, cpus: &CpuSet) -> Vec<u8> {
        cpus.iter().map(|cpu| (self.of(cpu) * 100.0).round() as u8).collect()
    }

    pub fn sum(&self, cpus: &CpuSet) -> f32 {
        cpus.iter().map(|cpu| self.of(cpu)).sum()
    }

    /// One thread keeps a core busy, between whichever of its CPUs it moves.
    pub fn busy_cores<'a>(&self, cores: impl Iterator<Item = &'a CpuSet>) -> f32 {
        cores.map(|cpus| self.sum(cpus).min(1.0)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_go_by_number_and_a_core_counts_once() {
        let stat = |cpus: &str| CpuClock::parse(&format!("cpu  9 9 9 9\n{cpus}intr 1 2\n"));
        let before = stat("cpu0 5 0 5 90 0 0 0 0 0 0\ncpu2 0 0 0 0\ncpu3 0 0 0 0\n");
        let after = stat("cpu0 25 5 5 145 5 5 5 5 20 0\ncpu2 80 0 0 20\ncpu3 0 0 70 30\n");
        let loads = after.since(&before);
        assert_eq!(loads.percents(&"0-4".parse().unwrap()), [25, 0, 80, 70, 0]);
        assert_eq!(loads.busy_cores(["0-1", "2-3"].map(|core| core.parse().unwrap()).iter()), 1.25);
    }
}
