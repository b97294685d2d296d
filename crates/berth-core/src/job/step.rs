//! A step, and what the server needs of it.

use std::ops::Range;

use berth_topo::{Request, Shape, Want};
use minicbor::{Decode, Encode};

use super::array::Array;
use super::calls::Calls;
use super::entries::Entries;
use super::product::Product;
use super::program::Program;
use super::template::{Piece, Value};
use crate::JobId;
use crate::launcher::Launcher;
use crate::time::Timing;

#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Limits {
    #[n(0)]
    pub max_running: Option<u64>,
    /// So many tasks may fail; one more cancels the rest.
    #[n(1)]
    pub max_fails: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Step {
    /// Only the steps of a workflow have names.
    #[n(0)]
    pub name: Option<String>,
    /// The values of `{task}`.
    #[n(1)]
    pub array: Array,
    #[n(2)]
    pub plan: Plan,
    #[n(3)]
    pub program: Program,
    /// Set unless its entries are simply stored at its own indexes.
    #[n(4)]
    pub product: Option<Product>,
}

impl Step {
    /// The value of `{task}`.
    pub fn array_id(&self, index: u64) -> u64 {
        self.array.id(index - self.plan.indexes.start)
    }

    /// The TASK of `JOB.TASK`. In a workflow two arrays may have the same ids, so there the tasks
    /// are numbered through.
    pub fn number(&self, index: u64) -> u64 {
        if self.name.is_some() { index + 1 } else { self.array_id(index) }
    }

    /// None if its tasks have none. `stored` reads those that are stored.
    pub fn entries<E>(
        &self,
        indexes: Range<u64>,
        mut stored: impl FnMut(Range<u64>) -> Result<Entries, E>,
    ) -> Result<Option<Entries>, E> {
        match &self.product {
            _ if self.plan.entry_bytes.is_none() => Ok(None),
            Some(product) => product.entries(indexes, stored).map(Some),
            None => stored(indexes).map(Some),
        }
    }

    /// Some of its tasks, as a step of their own.
    pub fn part(&self, indexes: Range<u64>) -> Self {
        let first = self.plan.indexes.start;
        Self {
            name: self.name.clone(),
            array: self.array.slice(indexes.start - first..indexes.end - first),
            plan: Plan { indexes, ..self.plan.clone() },
            program: self.program.clone(),
            product: self.product.clone(),
        }
    }

    /// The server takes no client's word for this.
    pub fn is_sound(&self) -> bool {
        let Self { plan, array, program, product, .. } = self;
        !plan.indexes.is_empty()
            && array.is_sound()
            && plan.count() == array.len()
            && !program.argv.is_empty()
            && plan.shape.is_none_or(|shape| shape.is_sound())
            && (1..=usize::from(u8::MAX)).contains(&plan.requests.len())
            && (plan.calls.is_none() || self.suits_calls())
            && product.as_ref().is_none_or(|product| product.covers(&plan.indexes))
            && plan.follows.iter().all(|follow| plan.indexes.start.checked_add_signed(follow.shift).is_some())
    }

    /// Keeps it from older servers and workers if they would misread it, or pass over a wish in silence.
    pub fn note_protocol(&mut self, keeps_script: bool) {
        let (plan, program) = (&self.plan, &self.program);
        let of_piece = |piece: &Piece| match piece {
            Piece::Text(text) if bstr::ByteSlice::contains_str(&text[..], "BERTH_RESULT") => 3,
            Piece::Each(_)
            | Piece::Value(Value::Filtered(..))
            | Piece::Integer(Value::Filtered(..))
            | Piece::Export(Value::Filtered(..)) => 3,
            Piece::Export(_) | Piece::Value(Value::Gpus | Value::Items(_)) => 2,
            _ => 1,
        };
        let needs_2 =
            program.waits_for_leftovers || program.shows_task_gpus || program.appends || keeps_script;
        let needs_3 = self.product.is_some()
            || program.swept > 0
            || program.batch.is_some()
            || program.stdin.is_some()
            || !program.copies.is_empty()
            || program.before.is_some()
            || program.then.is_some()
            || plan.head.is_some()
            || !plan.follows.is_empty()
            || !plan.tolerates.is_empty();
        let needs_4 = plan.may_continue() || plan.learns_memory();
        let needs_5 = plan.calls.is_some()
            || program.launcher.kind == Some(Launcher::Builtin)
            || program.labels
            || program.container.is_some()
            || program.setup.is_some()
            || program.scratch.is_some()
            || program.rank_files != [None, None];
        let of_options = [(needs_5, 5), (needs_4, 4), (needs_3, 3), (needs_2, 2)]
            .into_iter()
            .find(|(needs, _)| *needs)
            .map_or(1, |(_, version)| version);
        let least =
            program.templates().flat_map(|template| &template.0).map(of_piece).fold(of_options, u16::max);
        self.plan.least_protocol = Some(least).filter(|least| *least > 1);
    }
}

/// Each task of a step waits for one other task: its *leader*.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Follow {
    /// None for its own.
    #[n(0)]
    pub job: Option<JobId>,
    /// From a task's index to its leader's.
    #[n(1)]
    pub shift: i64,
}

impl Follow {
    pub fn leaders(&self, followers: Range<u64>) -> Range<u64> {
        followers.start.wrapping_add_signed(self.shift)..followers.end.wrapping_add_signed(self.shift)
    }

    pub fn followers(&self, leaders: Range<u64>) -> Range<u64> {
        leaders.start.wrapping_sub_signed(self.shift)..leaders.end.wrapping_sub_signed(self.shift)
    }
}

/// The part of a step that the server needs in memory to schedule it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub indexes: Range<u64>,
    /// The positions of the steps that must succeed first; of one in parts, that of its head.
    #[n(1)]
    pub needs: Vec<u32>,
    /// Alternatives: a task gets the first that a worker has room for.
    #[n(2)]
    pub requests: Vec<Request>,
    #[n(3)]
    pub priority: i32,
    #[n(4)]
    pub retries: u32,
    #[n(5)]
    pub max_requeues: u32,
    /// A step's own `max_running` takes the place of the job's; its `max_fails` comes on top.
    #[n(6)]
    pub limits: Limits,
    /// The length of its longest entry, if its tasks have entries.
    #[n(7)]
    pub entry_bytes: Option<u64>,
    #[n(8)]
    #[cbor(default)]
    pub timing: Timing,
    /// Set for tasks that have ranks. The requests are then those of each rank.
    #[n(9)]
    pub shape: Option<Shape>,
    /// Set if only a worker that speaks this protocol can run it as it is meant.
    #[n(10)]
    pub least_protocol: Option<u16>,
    /// Set if a workflow's step is in several parts, as with different requests or after it has grown: the position
    /// of the first. They share their limits, and count as one to those that need them.
    #[n(11)]
    pub head: Option<u32>,
    /// Those of its needs that only have to end, whatever the outcome.
    #[n(12)]
    #[cbor(default)]
    pub tolerates: Vec<u32>,
    #[n(13)]
    #[cbor(default)]
    pub follows: Vec<Follow>,
    /// Whether its tasks have left the job. They keep their numbers and results, in case they come back.
    #[n(14)]
    #[cbor(default)]
    pub is_dropped: bool,
    /// The exit code by which a task asks to be continued.
    #[n(15)]
    pub continue_code: Option<i32>,
    #[n(16)]
    pub max_continues: Option<u32>,
    /// Set with `--mem auto`, to the `--mem-limit` or else the highest number. The requests' memory is then the server's to choose.
    #[n(17)]
    pub learns_memory_up_to: Option<u64>,
    /// Set if its tasks are calls.
    #[n(18)]
    pub calls: Option<Calls>,
}

impl Plan {
    pub const DEFAULT_MAX_REQUEUES: u32 = 5;
    pub const DEFAULT_MAX_CONTINUES: u32 = 100;

    pub fn new(indexes: Range<u64>) -> Self {
        Self {
            indexes,
            needs: Vec::new(),
            requests: vec![Request::default()],
            priority: 0,
            retries: 0,
            max_requeues: Self::DEFAULT_MAX_REQUEUES,
            limits: Limits::default(),
            entry_bytes: None,
            timing: Timing::default(),
            shape: None,
            least_protocol: None,
            head: None,
            tolerates: Vec::new(),
            follows: Vec::new(),
            is_dropped: false,
            continue_code: None,
            max_continues: None,
            learns_memory_up_to: None,
            calls: None,
        }
    }

    /// Whether an attempt may end as [`crate::Outcome::Continued`].
    pub fn may_continue(&self) -> bool {
        self.timing.is_resumable || self.continue_code.is_some()
    }

    pub fn learns_memory(&self) -> bool {
        self.learns_memory_up_to.is_some()
    }

    /// What its options rule out together, also if an amendment has brought them together.
    pub fn conflict(&self) -> Option<&'static str> {
        match self.shape {
            Some(_) if self.learns_memory() => Some(
                "--mem auto is only for tasks without ranks; give the memory of one rank, as in --mem 2G",
            ),
            Some(_) if self.calls.is_some() => Some("the calls of a kept interpreter cannot have ranks"),
            _ => None,
        }
    }

    /// For an attempt to which the server has given so much.
    pub fn set_memory(&mut self, bytes: u64) {
        self.requests.iter_mut().for_each(|request| request.memory_bytes = Want::Exactly(bytes));
    }

    /// What it may have in common with other steps.
    pub fn terms(&self) -> Self {
        let (requests, tolerates, follows) =
            (self.requests.clone(), self.tolerates.clone(), self.follows.clone());
        Self { indexes: 0..0, needs: Vec::new(), requests, tolerates, follows, ..*self }
    }

    /// Whether none of its tasks waits for another.
    pub fn is_free(&self) -> bool {
        self.needs.is_empty() && self.follows.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.indexes.end - self.indexes.start
    }
}
