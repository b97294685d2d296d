//! An attempt with `--before`, `--then` or staging: several launches, one after another, under one ticket.

use std::time::{Duration, Instant};

use berth_topo::Placement;

use super::{Action, Backlog, Launch, Ranks, Room, Worker};
use crate::job::Stage;
use crate::protocol::{Event, Ticket};
use crate::time::Outlook;
use crate::{LoanId, Outcome, Usage};

pub(super) struct Stages {
    placement: Placement,
    outlook: Outlook,
    room: Room,
    /// Until the command is launched.
    ranks: Option<Box<Ranks>>,
    /// None while it waits for the ranks on other nodes.
    current: Option<Stage>,
    /// Whether only the server knows that those have succeeded.
    awaits_others: bool,
    /// The stages that are still to come, from the last.
    rest: Vec<Stage>,
    /// By the stages that have ended.
    used: Usage,
    /// Set once it has been told to end. No further stage starts.
    verdict: Option<Outcome>,
}

impl<B: Backlog> Worker<B> {
    /// Gives what is to be launched in the place of an attempt's command.
    pub(super) fn first_stage(&mut self, mut launch: Launch) -> Launch {
        let program = &launch.batch.step.program;
        if program.stages(launch.is_on_first_node()).nth(1).is_none() {
            return launch;
        }
        let mut rest = Vec::from_iter(program.stages(launch.is_on_first_node()));
        rest.reverse();
        // A launcher's end speaks for all ranks, but only its own node sees that.
        let awaits_others = !program.nests
            && launch.ranks.as_ref().map(|ranks| &ranks.layout).is_some_and(|layout| {
                layout.members.len() > 1
                    && (!layout.lead.launcher.is_foreign() || program.staging().is_some())
            });
        launch.stage = rest.pop().expect("every attempt has its command");
        let ranks = launch.ranks.take_if(|_| launch.stage != Stage::Command);
        let (placement, outlook, current) = (launch.placement.clone(), launch.outlook, Some(launch.stage));
        let stages = Stages {
            placement,
            outlook,
            room: launch.room,
            ranks,
            current,
            awaits_others,
            rest,
            used: Usage::default(),
            verdict: None,
        };
        self.running.get_mut(&launch.ticket).expect("it has just begun").stages = Some(Box::new(stages));
        launch
    }

    fn stages(&mut self, ticket: Ticket) -> Option<&mut Stages> {
        self.running.get_mut(&ticket)?.stages.as_deref_mut()
    }

    /// None if it has only its command.
    pub(super) fn stage_of(&self, ticket: Ticket) -> Option<Stage> {
        self.running.get(&ticket)?.stages.as_ref()?.current
    }

    /// Gives the attempt's outcome and all that it has used, unless it goes on.
    pub(super) fn end_stage(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
        usage: Usage,
        now: Instant,
    ) -> Option<(Outcome, Usage)> {
        self.running.get(&ticket)?;
        if self.stages(ticket).is_none() {
            return Some((outcome, usage));
        }
        // A process that was frozen must find its lease ended before it starts the next stage.
        if self.stages(ticket)?.verdict.is_none() {
            self.handle_timeout(now);
        }
        let stages = self.stages(ticket)?;
        let gpu_busy_us =
            stages.used.gpu_busy_us.into_iter().chain(usage.gpu_busy_us).reduce(u64::saturating_add);
        stages.used = Usage {
            wall_us: stages.used.wall_us + usage.wall_us,
            gpu_busy_us,
            ..stages.used.combined(usage)
        };
        let waits = stages.current.take() == Some(Stage::Command) && stages.awaits_others;
        match (stages.rest.last().filter(|_| outcome == Outcome::Exited(0)).copied(), stages.verdict.clone())
        {
            (Some(_), None) if waits => self.report(Event::AwaitsOthers(ticket), now),
            (Some(_), None) => self.launch_next_stage(ticket),
            (next, verdict) => {
                let (used, is_seated) = (stages.used, stages.ranks.is_some());
                self.actions.extend(is_seated.then_some(Action::Unseat(ticket)));
                let verdict = next.and(verdict).map(|verdict| self.in_view_of_warning(ticket, verdict, now));
                return Some((verdict.unwrap_or(outcome), used));
            }
        }
        None
    }

    fn launch_next_stage(&mut self, ticket: Ticket) {
        let running = self.running.get_mut(&ticket).expect("it runs");
        let stages = running.stages.as_deref_mut().expect("it has stages");
        let spent = Duration::from_micros(stages.used.wall_us);
        let deadline = stages.outlook.deadline.map(|(end_ms, left)| (end_ms, left.saturating_sub(spent)));
        let stage = stages.rest.pop().expect("it has a next one");
        stages.current = Some(stage);
        self.actions.push_back(Action::Launch(Launch {
            ticket,
            batch: running.batch.clone(),
            placement: stages.placement.clone(),
            outlook: Outlook { deadline, ..stages.outlook },
            ranks: stages.ranks.take_if(|_| stage == Stage::Command),
            stage,
            time_limit: running.batch.step.plan.timing.limit.map(|limit| limit.saturating_sub(spent)),
            room: stages.room,
        }));
        self.actions.extend(self.pause.is_some().then_some(Action::Pause(ticket, true)));
    }

    /// It may come twice, after a new connection.
    pub(super) fn handle_then(&mut self, loan: LoanId, now: Instant) {
        self.handle_timeout(now);
        let ticket = self.running.keys().copied().find(|ticket| ticket.loan == loan);
        if let Some(ticket) =
            ticket.filter(|ticket| self.stages(*ticket).is_some_and(|stages| stages.current.is_none()))
        {
            self.launch_next_stage(ticket);
        }
    }

    /// Says whether it has processes that must be ended.
    pub(super) fn stop_stages(&mut self, ticket: Ticket, outcome: &Outcome, now: Instant) -> bool {
        let Some(stages) = self.stages(ticket) else { return true };
        let (verdict, has_processes) =
            (stages.verdict.get_or_insert_with(|| outcome.clone()).clone(), stages.current.is_some());
        if !has_processes {
            self.handle_end(ticket, verdict, Usage::default(), now);
        }
        has_processes
    }
}
