//! A task that is a call. For its supervisor, the answer is the exit of its last process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

use berth_core::Outcome;

use super::Task;
use crate::cut_off::CutOffWatch;
use crate::interpreters::{Answer, Broken, Interpreter, Kept};
use crate::node::Node;

pub(super) struct Call {
    pub interpreter: Box<Interpreter>,
    pub answer: Option<Vec<u8>>,
    /// Whether the interpreter has ended or been told to. It is then the task's like any process.
    pub is_last: bool,
}

impl Task {
    /// Becomes readable when there is news of the answer.
    pub fn channel(&self) -> Option<BorrowedFd<'_>> {
        self.call.as_ref().map(|call| call.interpreter.channel.as_fd())
    }

    /// Tells whether the channel is to be watched any longer.
    pub fn listen(&mut self, buffer: &mut [u8], cut_offs: &CutOffWatch) -> bool {
        let Some(call) = self.call.as_mut().filter(|call| !call.is_last && call.answer.is_none()) else {
            return false;
        };
        match call.interpreter.channel.receive(buffer) {
            Ok(None) => return true,
            Ok(Some(Answer { code, bytes })) => {
                let now = Instant::now();
                let wall = now - self.presence.started;
                (self.usage, call.answer) = (call.interpreter.meter.end(wall, now), Some(bytes));
                let doubt = cut_offs.doubt_until(ExitStatus::from_raw(code << 8), wall, now);
                self.supervisor.handle_exit(Outcome::Exited(code), doubt, now);
            }
            Err(Broken) => self.give_up_interpreter(),
        }
        false
    }

    /// Even if the call survives a signal, its interpreter serves no other.
    pub(super) fn give_up_interpreter(&mut self) {
        if let Some(call) = &mut self.call {
            call.is_last = true;
            call.interpreter.channel.end();
        }
    }

    /// Whether the call is over and its interpreter, with all that it has started, is no longer part of it.
    pub(super) fn leaves_interpreter(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.answer.is_some() && !call.is_last)
    }

    /// Once it has finished. Keeps its interpreter if that can serve on, and gives its answer.
    pub fn hand_back(&mut self, pipes: [Option<OwnedFd>; 2], node: &Node) -> Option<Vec<u8>> {
        let (is_kept, Call { interpreter, answer, .. }) = (self.leaves_interpreter(), self.call.take()?);
        is_kept.then(|| node.interpreters.keep(Kept { interpreter, pidfd: self.pidfd.take(), pipes }));
        answer
    }
}
