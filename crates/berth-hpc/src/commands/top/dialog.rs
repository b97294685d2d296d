//! From keys to orders: the questions on the way, and the line that tells what came of them.

use std::collections::VecDeque;
use std::ffi::OsString;

use berth_core::job::Amendment;
use ratatui::crossterm::event::KeyCode;

use super::order::{Action, Order, Target};
use crate::error::{Error, Result, refuse};
use crate::options::{self, TermOptions};

/// Far more than all options take, so that only a stray paste is cut.
const MOST_TYPED_BYTES: usize = 2000;

/// Its target is fixed when it is asked, whatever becomes of the list.
pub enum Question {
    Cancel(Target),
    Options { target: Target, is_retry: bool, typed: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    Busy(String),
    Done(String),
    Failed(String),
}

#[derive(Default)]
pub struct Dialog {
    question: Option<Question>,
    /// It stays until the next key.
    outcome: Option<Status>,
    /// The orders that have not been answered, in words, oldest first.
    under_way: VecDeque<String>,
    has_warned_of_leaving: bool,
}

impl Dialog {
    pub fn question(&self) -> Option<&Question> {
        self.question.as_ref()
    }

    pub fn status(&self) -> Option<Status> {
        match (&self.outcome, self.under_way.front()) {
            (Some(Status::Failed(_)), _) | (_, None) => self.outcome.clone(),
            (_, Some(order)) => Some(Status::Busy(format!("waiting for the server to {order} …"))),
        }
    }

    pub fn is_own_key(key: KeyCode) -> bool {
        matches!(key, KeyCode::Char('x' | 'h' | 'u' | 'r' | 'R' | 'm'))
    }

    pub fn forget_outcome(&mut self) {
        (self.outcome, self.has_warned_of_leaving) = (None, false);
    }

    pub fn refuse(&mut self, why: String) {
        self.outcome = Some(Status::Failed(why));
    }

    /// For one of its own keys.
    pub fn begin(&mut self, key: KeyCode, target: Target) -> Option<Order> {
        let options = |target, is_retry| Question::Options { target, is_retry, typed: String::new() };
        self.question = Some(match key {
            KeyCode::Char('h') => return self.give(Action::Hold, target),
            KeyCode::Char('u') => return self.give(Action::Release, target),
            KeyCode::Char('r') => return self.give(Action::Retry(Box::default()), target),
            KeyCode::Char('R') => options(target, true),
            KeyCode::Char('m') => options(Target::job(target.job), false),
            KeyCode::Char('x') => Question::Cancel(target),
            _ => return None,
        });
        None
    }

    /// For any key while there is a question.
    pub fn answer(&mut self, key: KeyCode) -> Option<Order> {
        let (target, is_retry, mut typed) = match (self.question.take()?, key) {
            (Question::Cancel(target), KeyCode::Char('y' | 'Y')) => return self.give(Action::Cancel, target),
            (Question::Cancel(_), _) | (_, KeyCode::Esc) => return None,
            (Question::Options { target, is_retry, typed }, _) => (target, is_retry, typed),
        };
        match key {
            KeyCode::Enter => match amendment(&typed) {
                Ok(amendment) if is_retry => return self.give(Action::Retry(amendment), target),
                Ok(amendment) => return self.give(Action::Set(amendment), target),
                Err(error) => self.refuse(in_words(error)),
            },
            KeyCode::Backspace => _ = typed.pop(),
            KeyCode::Char(letter) if typed.len() < MOST_TYPED_BYTES => typed.push(letter),
            _ => {}
        }
        self.question = Some(Question::Options { target, is_retry, typed });
        None
    }

    pub fn clear_typed(&mut self) {
        if let Some(Question::Options { typed, .. }) = &mut self.question {
            typed.clear();
        }
    }

    fn give(&mut self, action: Action, target: Target) -> Option<Order> {
        let order = Order { action, target };
        self.under_way.push_back(order.to_string());
        Some(order)
    }

    /// Orders are answered in turn. A later success does not hide a failure.
    pub fn hear(&mut self, outcome: Result<String>) {
        let order = self.under_way.pop_front().unwrap_or_default();
        match outcome {
            Err(error) => self.refuse(format!("{order}: {}", in_words(error))),
            Ok(_) if matches!(self.outcome, Some(Status::Failed(_))) => {}
            Ok(done) => self.outcome = Some(Status::Done(done)),
        }
    }

    /// An order that is under way may be lost by leaving, so that takes a second `q`.
    pub fn lets_leave(&mut self) -> bool {
        let Some(order) = self.under_way.front().filter(|_| !self.has_warned_of_leaving) else { return true };
        self.refuse(format!("the order to {order} had no answer yet; another q quits without it"));
        self.has_warned_of_leaving = true;
        false
    }
}

fn amendment(typed: &str) -> Result<Box<Amendment>> {
    let Some(words) = shlex::split(typed) else { refuse!("a quote is never closed") };
    let words = Vec::from_iter(words.into_iter().map(OsString::from));
    match options::from_words::<TermOptions>(&words)?.amendment()? {
        nothing if nothing.is_empty() => refuse!("give what is to change, such as --priority 5 or --mem 8G"),
        amendment => Ok(Box::new(amendment)),
    }
}

fn in_words(error: Error) -> String {
    match error {
        Error::Usage(why) | Error::System(why) => why,
        Error::ClosedPipe => "the server has gone".into(),
    }
}
