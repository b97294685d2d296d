//! Events: they are written in the transaction that makes them true.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};

use berth_core::server::{AttemptRecord, Verdict};
use berth_core::{AttemptId, Bytes, IndexSet, JobId, State, encode};
use berth_wire::events::{Cursor, Event, Filter, News, Page, Query};
use rusqlite::params;
use tokio::sync::watch;

use super::{Db, Store, clamped, decoded};
use crate::{Error, unix_ms};

/// Rows looked at for one answer, and how large they may be together.
const PAGE_ROWS: usize = 1_000;
const PAGE_BYTES: usize = 1 << 20;
/// A subscriber that keeps up is a commit or two behind.
const RECENT_EVENTS: usize = 1_000;
/// All of them must fit into one frame.
const RECENT_BYTES: usize = 8 << 20;

/// The newest events, from which a subscriber that keeps up is answered without the store's lock.
#[derive(Default)]
pub struct Recent {
    events: VecDeque<Event>,
    bytes: usize,
    /// The last one that is not here.
    before: Cursor,
}

impl Recent {
    pub fn latest(&self) -> Cursor {
        self.events.back().map_or(self.before, |event| event.cursor)
    }

    /// `None` if they do not reach back so far.
    pub fn page(&self, after: Cursor, filter: &Filter) -> Option<Page> {
        let later = self.events.range(self.events.partition_point(|event| event.cursor <= after)..);
        let page = || Page {
            events: later.filter(|event| filter.admits(event)).cloned().collect(),
            cursor: self.latest(),
            has_more: false,
        };
        (self.before..=self.latest()).contains(&after).then(page)
    }
}

pub(super) struct Journal {
    /// Of the transaction that is under way.
    pending: RefCell<BTreeMap<JobId, Vec<News>>>,
    latest: Cell<Cursor>,
    recent: watch::Sender<Recent>,
}

impl Journal {
    pub fn open(db: &Db) -> Result<Self, Error> {
        let latest = Cursor(db.value("SELECT coalesce(max(cursor), 0) FROM events", ())?);
        let recent = watch::Sender::new(Recent { before: latest, ..Recent::default() });
        Ok(Self { pending: RefCell::default(), latest: Cell::new(latest), recent })
    }

    /// For a store that replaces one whose last cursor is not known. It still fits a JSON number.
    pub fn leap(&self) {
        self.latest.set(Cursor(unix_ms() * 1_000));
    }

    pub fn record(&self, job: Option<JobId>, news: News) {
        self.pending.borrow_mut().entry(job.unwrap_or_default()).or_default().push(news);
    }

    /// Only a task's last state counts.
    pub fn record_attempts(&self, attempts: &[AttemptRecord]) {
        let states = BTreeMap::from_iter(
            attempts.iter().map(|attempt| ((attempt.id.job, attempt.id.index), attempt.state)),
        );
        let mut sets: BTreeMap<(JobId, usize), (State, IndexSet)> = BTreeMap::new();
        for ((job, index), state) in states {
            sets.entry((job, state as usize))
                .or_insert((state, IndexSet::default()))
                .1
                .insert(index..index + 1);
        }
        sets.into_iter()
            .for_each(|((job, _), (state, indexes))| self.record(Some(job), News::Tasks(state, indexes)));
    }

    pub fn record_answers(&self, answers: &[(AttemptId, Bytes)]) {
        for alike in answers.chunk_by(|(one, _), (other, _)| one.job == other.job) {
            let answers = alike.iter().map(|(id, bytes)| (id.index, bytes.clone())).collect();
            self.record(Some(alike[0].0.job), News::Answers(answers));
        }
    }

    pub fn record_verdicts(&self, verdicts: &[(JobId, Verdict)]) {
        for alike in
            verdicts.chunk_by(|(job, one), (other_job, other)| (job, one.state) == (other_job, other.state))
        {
            let (job, first) = &alike[0];
            self.record(
                Some(*job),
                News::Tasks(first.state, alike.iter().map(|(_, verdict)| verdict.indexes.clone()).collect()),
            );
        }
    }

    pub fn begin(&self) {
        self.pending.take();
    }

    /// Gives what is to be published once the transaction is on disk.
    pub fn write(&self, db: &Db) -> Result<Vec<Event>, Error> {
        let (mut events, mut cursor, unix_ms) = (Vec::new(), self.latest.get().0, unix_ms());
        for (job, news) in self.pending.take() {
            cursor += news.len() as u64;
            db.run("INSERT INTO events VALUES (?, ?, ?, ?)", params![cursor, job.0, unix_ms, encode(&news)])?;
            events.extend(numbered(cursor, job, unix_ms, news));
        }
        Ok(events)
    }

    pub fn publish(&self, events: Vec<Event>) {
        let Some(last) = events.last() else { return };
        self.latest.set(last.cursor);
        self.recent.send_modify(|recent| {
            recent.bytes += events.iter().map(|event| event.news.size_bytes()).sum::<usize>();
            recent.events.extend(events);
            while (recent.events.len() > RECENT_EVENTS || recent.bytes > RECENT_BYTES)
                && let Some(dropped) = recent.events.pop_front()
            {
                (recent.bytes, recent.before) = (recent.bytes - dropped.news.size_bytes(), dropped.cursor);
            }
        });
    }
}

fn numbered(last: u64, job: JobId, unix_ms: u64, news: Vec<News>) -> impl Iterator<Item = Event> {
    let (first, job) = ((last + 1).saturating_sub(news.len() as u64), Some(job).filter(|job| job.0 > 0));
    news.into_iter().zip(first..).map(move |(news, cursor)| Event {
        cursor: Cursor(cursor),
        unix_ms,
        job,
        news,
    })
}

impl Store {
    pub(crate) fn recent_events(&self) -> watch::Receiver<Recent> {
        self.journal.recent.subscribe()
    }

    pub(super) fn events(&self, Query { after, filter, .. }: &Query) -> Result<Page, Error> {
        let latest = self.journal.latest.get();
        let (after, mut page) = (after.unwrap_or(latest), Page { cursor: latest, ..Page::default() });
        if after > latest {
            return Err(Error::Refused(format!(
                "the cursor {} is not of this state folder, whose last event is {}",
                after.0, latest.0
            )));
        } else if after == latest {
            return Ok(page);
        }
        let of_job = if let [job] = filter.jobs[..] { Some(clamped(job.0)) } else { None };
        let condition = if of_job.is_some() { "job = ?2" } else { "?2 IS NULL" };
        let sql = format!(
            "SELECT cursor, job, unix_ms, news, length(news) FROM events WHERE cursor > ?1 AND {condition} ORDER BY cursor"
        );
        let mut statement = self.db.0.prepare_cached(&sql)?;
        let (mut rows, mut count, mut bytes) = (statement.query(params![after.0, of_job])?, 0, 0);
        while let Some(row) = rows.next()? {
            let events = numbered(row.get(0)?, JobId(row.get(1)?), row.get(2)?, decoded(row, 3)?);
            page.events.extend(events.filter(|event| event.cursor > after && filter.admits(event)));
            (count, bytes) = (count + 1, bytes + row.get::<_, usize>(4)?);
            if count == PAGE_ROWS || bytes >= PAGE_BYTES {
                return Ok(Page { cursor: Cursor(row.get(0)?), has_more: true, ..page });
            }
        }
        Ok(page)
    }
}
