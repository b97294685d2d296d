//! An attempt with `--before` or `--then`: up to three launches, one after another, under one ticket.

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
    /// Without a launcher, only the server knows when those have ended.
    awaits_others: bool,
    /// By the stages that have ended.
    used: Usage,
    /// Set once it has been told to end. No further stage starts.
    verdict: Option<Outcome>,
}

impl<B: Backlog> Worker<B> {
    /// Gives what is to be launched in the place of an attempt's command.
    pub(super) fn first_stage(&mut self, mut launch: Launch) -> Launch {
        let program = &launch.batch.step.program;
        if !launch.is_on_first_node() || (program.before.is_none() && program.then.is_none()) {
            return launch;
        }
        let layout = launch.ranks.as_ref().map(|ranks| &ranks.layout);
        let awaits_others = !program.nests
            && layout.is_some_and(|layout| layout.members.len() > 1 && !layout.lead.launcher.is_foreign());
        launch.stage = program.before.as_ref().map_or(Stage::Command, |_| Stage::Before);
        let ranks = launch.ranks.take_if(|_| launch.stage == Stage::Before);
        let (placement, outlook, current) = (launch.placement.clone(), launch.outlook, Some(launch.stage));
        let stages = Stages {
            placement,
            outlook,
            room: launch.room,
            ranks,
            current,
            awaits_others,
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
        let has_then = self.running.get(&ticket)?.batch.step.program.then.is_some();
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
        let next = match stages.current.take() {
            Some(Stage::Before) => Some(Stage::Command),
            Some(Stage::Command) if has_then => Some(Stage::Then),
            _ => None,
        };
        match (next.filter(|_| outcome == Outcome::Exited(0)), stages.verdict.clone()) {
            (Some(Stage::Then), None) if stages.awaits_others => {
                self.report(Event::AwaitsOthers(ticket), now)
            }
            (Some(stage), None) => self.launch_stage(ticket, stage),
            (next, verdict) => {
                let (used, is_seated) = (stages.used, stages.ranks.is_some());
                self.actions.extend(is_seated.then_some(Action::Unseat(ticket)));
                let verdict = next.and(verdict).map(|verdict| self.in_view_of_warning(ticket, verdict, now));
                return Some((verdict.unwrap_or(outcome), used));
            }
        }
        None
    }

    fn launch_stage(&mut self, ticket: Ticket, stage: Stage) {
        let running = self.running.get_mut(&ticket).expect("it runs");
        let stages = running.stages.as_deref_mut().expect("it has stages");
        let spent = Duration::from_micros(stages.used.wall_us);
        let deadline = stages.outlook.deadline.map(|(end_ms, left)| (end_ms, left.saturating_sub(spent)));
        stages.current = Some(stage);
        self.actions.push_back(Action::Launch(Launch {
            ticket,
            batch: running.batch.clone(),
            placement: stages.placement.clone(),
            outlook: Outlook { deadline, ..stages.outlook },
            ranks: stages.ranks.take(),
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
            self.launch_stage(ticket, Stage::Then);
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
