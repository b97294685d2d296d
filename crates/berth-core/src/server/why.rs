//! Why a task has not started.

use std::collections::BTreeMap;

use berth_topo::{Request, Resource, Shape, Shortfall};
use minicbor::{Decode, Encode};

use super::Server;
use super::choice::Task;
use super::peer::Peer;
use super::records::Progress;
use super::steps::StepState;
use crate::time::Short;
use crate::{JobId, State, StepId, WorkerId};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Obstacle {
    #[n(0)]
    Job(#[n(0)] JobId),
    /// The position of a step that it needs.
    #[n(1)]
    Step(#[n(0)] u32),
    #[n(2)]
    NoWorker,
    /// No worker could ever hold it; the text says what is short.
    #[n(3)]
    TooLarge(#[n(0)] String),
    #[n(4)]
    MaxRunning(#[n(0)] u64),
    /// The resource that it waits for, in words.
    #[n(5)]
    Busy(#[n(0)] String),
    /// It is on loan to a worker that has fallen silent, and goes elsewhere in so many seconds.
    #[n(6)]
    SilentWorker(#[n(0)] WorkerId, #[n(1)] u64),
    /// There is room, but tasks of higher rank get it.
    #[n(7)]
    Queued,
    /// No worker has enough time left: what it needs, and whether that is CPU time and not wall time.
    #[n(8)]
    NoTime(#[n(0)] std::time::Duration, #[n(1)] bool),
    /// It has reserved room on so many nodes, and is expected to get it in so many seconds.
    #[n(9)]
    Reserved(#[n(0)] u32, #[n(1)] u64),
    /// The room that it could have is kept for a task of this job that has ranks.
    #[n(10)]
    KeptFor(#[n(0)] JobId),
    /// With whether its whole job is.
    #[n(11)]
    Held(#[n(0)] bool),
    /// The job and the index of a task that it follows.
    #[n(12)]
    Leader(#[n(0)] JobId, #[n(1)] u64),
    /// This worker has failed many of its job's tasks in a row, and it is not known yet whether it is sick.
    #[n(13)]
    Suspect(#[n(0)] WorkerId),
}

impl Server {
    /// Says what is short if there are workers and they could never hold such a task.
    pub fn too_large(&self, requests: &[Request], shape: Option<Shape>) -> Option<String> {
        let staying = || self.peers.values().filter(|peer| peer.record.leaving.is_none());
        let misfit = |request: &Request| {
            let (shape, mut allocations) = (shape?, BTreeMap::<_, Vec<u32>>::new());
            for peer in staying() {
                let room = request.resolve(peer.capacity()).map_or(0, |need| peer.capacity().room_for(&need));
                allocations.entry(&peer.record.profile.allocation).or_default().push(room);
            }
            let within = if allocations.len() > 1 { " in any one allocation" } else { "" };
            Some(shape.misfit(request, allocations.into_values())? + within)
        };
        staying().next()?;
        self.too_large_for_one(requests)
            .or_else(|| requests.iter().map(misfit).collect::<Option<Vec<_>>>()?.into_iter().next())
    }

    fn too_large_for_one(&self, requests: &[Request]) -> Option<String> {
        let mut best: Option<(Shortfall, &Peer)> = None;
        for peer in self.peers.values().filter(|peer| peer.record.leaving.is_none()) {
            let shortfalls: Option<Vec<Shortfall>> =
                requests.iter().map(|request| request.resolve(peer.capacity()).err()).collect();
            let shortfall = shortfalls?.into_iter().next()?;
            match &best {
                Some((other, _)) if other.resource != shortfall.resource => {
                    return self.none_has_all(requests);
                }
                Some((other, _)) if other.available >= shortfall.available => {}
                _ => best = Some((shortfall, peer)),
            }
        }
        let (shortfall, peer) = best?;
        let offer = match shortfall.available {
            0 => "no worker has any".to_owned(),
            _ => format!("the largest worker has {} ({})", shortfall.offered(), peer.record.profile.host),
        };
        let alternatives = if requests.len() > 1 { ", and no alternative fits either" } else { "" };
        Some(format!("{}, but {offer}{alternatives}", shortfall.wanted()))
    }

    fn none_has_all(&self, requests: &[Request]) -> Option<String> {
        let fits = |peer: &Peer| {
            peer.record.leaving.is_none()
                && requests.iter().any(|request| request.resolve(peer.capacity()).is_ok())
        };
        (!self.peers.values().any(fits)).then(|| format!("{}, but no worker has all of that", requests[0]))
    }

    /// What holds up a waiting task; without an index, the job's waiting task that is nearest to starting.
    pub fn obstacle(&self, id: JobId, index: Option<u64>, now: std::time::Instant) -> Option<Obstacle> {
        let job = self.jobs.get(id)?;
        if job.standing.is_held {
            return Some(Obstacle::Held(true));
        } else if let Some(earlier) = job.after.first() {
            return Some(Obstacle::Job(*earlier));
        }
        let waiting = job.steps.iter().zip(0..).filter(|(step, _)| {
            step.counts()[State::Waiting] > 0 && index.is_none_or(|index| step.indexes.contains(&index))
        });
        let parked = |step: &StepState| {
            let (progress, sets) = (step.progress(), |progress: &Progress| {
                progress.parked.iter().map(|(_, set)| set.len()).sum::<u64>()
            });
            let first = progress
                .parked
                .iter()
                .filter_map(|(_, set)| {
                    index.map_or(set.first(), |index| set.contains(index).then_some(index))
                })
                .min();
            first.filter(|_| index.is_some() || sets(&progress) == progress.counts[State::Waiting])
        };
        let (step, position) = waiting.min_by_key(|(step, _)| (step.blockers > 0, parked(step).is_some()))?;
        let blocks = |need: &u32| {
            job.counts_of(*need).unfinished() > 0 && job.dependents.get(*need).contains(&position)
        };
        if step.blockers > 0 {
            return (0..job.steps.len() as u32).find(blocks).map(Obstacle::Step);
        }

        let step_id = StepId { job: id, position };
        if let Some(index) = parked(step) {
            let leader = self.jobs.awaited_by(step_id, index).filter(|_| !job.standing.held.contains(index));
            return Some(leader.map_or(Obstacle::Held(false), |(job, index)| Obstacle::Leader(job, index)));
        }

        let progress = step.progress();
        let past =
            progress.unlent.iter().find(|(_, indexes)| index.is_none_or(|index| indexes.contains(index)));
        let lent = || {
            let mut loans = self.peers.values().flat_map(|peer| peer.loans.values());
            loans.find(|loan| {
                loan.record.step == step_id
                    && index.map_or(!loan.record.unstarted.is_empty(), |index| {
                        loan.record.unstarted.contains(&index)
                    })
            })
        };
        let class = past.map(|(tries, _)| self.jobs.class(step_id, *tries)).or_else(|| Some(lent()?.class));
        let class = &self.jobs.classes[class.unwrap_or(step.class)];
        if let Some(reserved) = self.reservation(StepId { job: id, position }, index, now) {
            return Some(reserved);
        }
        let silent = class.holders.iter().map(|holder| (*holder, &self.peers[holder])).find(|(_, peer)| {
            let holds_it = peer.loans.values().any(|loan| {
                let wanted = index.map_or(step.progress().unlent.is_empty(), |index| {
                    loan.record.unstarted.contains(&index)
                });
                loan.record.step == StepId { job: id, position } && wanted
            });
            peer.session.is_none() && holds_it
        });
        if let Some((worker, peer)) = silent {
            return Some(Obstacle::SilentWorker(
                worker,
                peer.presumed_dead()?.saturating_duration_since(now).as_secs(),
            ));
        }
        if let Some(text) = self.too_large(&class.key.requests, class.key.shape) {
            return Some(Obstacle::TooLarge(text));
        }
        if let Some((throttle, limit)) = class.key.throttle {
            let counts = throttle.step.map_or(job.counts, |head| job.counts_of(head));
            if counts[State::Running] >= limit {
                return Some(Obstacle::MaxRunning(limit));
            }
        }
        let able = self
            .peers
            .values()
            .filter(|peer| peer.takes_work() && !class.rank_needs(peer.capacity()).is_empty());
        let newest = able.clone().map(|peer| peer.record.profile.protocol).max();
        if newest.is_some_and(|newest| newest < step.terms.least_protocol) {
            return Some(Obstacle::TooLarge("a newer Berth than the workers run".into()));
        }
        let task = past.and_then(|(tries, indexes)| {
            Some(Task { step: step_id, tries: *tries, index: index.or(indexes.first())?, is_ranked: false })
        });
        if let Some(suspect) = able.clone().find_map(|peer| self.case_against(peer, task?)) {
            return Some(Obstacle::Suspect(suspect));
        }
        let shorts = task.and_then(|task| {
            able.clone().map(|peer| self.odds(peer, task, now).err()).collect::<Option<Vec<_>>>()
        });
        match shorts.unwrap_or_default().first() {
            Some(Short::Wall(needed)) => return Some(Obstacle::NoTime(*needed, false)),
            Some(Short::Cpu(needed)) => return Some(Obstacle::NoTime(*needed, true)),
            None => {}
        }
        let Some(peer) = able.into_iter().next() else { return Some(Obstacle::NoWorker) };
        let need = class.rank_needs(peer.capacity()).first()?.scaled(class.ranks());
        let in_use = peer.free_but_for(&self.jobs.classes, |seat| seat.started_ms.is_some());
        let waiting = peer.seated_for().find(|(.., started_ms)| started_ms.is_none());
        Some(match (in_use.lacks(&need), waiting) {
            (None, Some((step, ..))) => Obstacle::KeptFor(step.job),
            (None, None) => Obstacle::Queued,
            (Some(Resource::Cores), _) => Obstacle::Busy("cores".into()),
            (Some(Resource::Gpus), _) => Obstacle::Busy("GPUs".into()),
            (Some(Resource::Memory), _) => Obstacle::Busy("memory".into()),
            (Some(Resource::Custom(name)), _) => Obstacle::Busy(format!("`{name}`")),
        })
    }
}
