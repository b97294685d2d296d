//! Who held what and for how long, in pages, for `berth report`.

use std::collections::{BTreeMap, BTreeSet};

use berth_core::gang::Layout;
use berth_core::job::{Amendments, Plan, Step};
use berth_core::server::{WorkerEnd, WorkerRecord};
use berth_core::{JobId, WorkerId};
use berth_topo::Placement;
use berth_wire::ledger::{Cursor, Ending, Entry, Forgotten, Share, Sheet, Stay};
use rusqlite::{Row, params};

use super::{Store, clamped, decoded};
use crate::Error;

/// Attempts in one answer: a few milliseconds, for which a commit may have to wait.
const PAGE: usize = 5_000;
/// Looking up a step takes as long as reading about this many attempts.
const STEP_EFFORT: usize = 10;
/// Decoding this much of a step or a layout takes as long as reading one attempt.
const BYTES_PER_EFFORT: usize = 200;
/// A worker's record is far larger than an attempt's.
const STAYS_PAGE: u64 = 1_000;

const ENTRIES: &str = "SELECT job, idx, attempt, worker, started_ms, outcome, exit_code, wall_us, cpu_us, max_rss_bytes, \
    cores_held, gpus_held, nodes, gpu_busy_us, coalesce(is_excused, 0), \
    CASE outcome WHEN 'continued' THEN (SELECT state != 'failed' FROM attempts AS last \
        WHERE last.job = attempts.job AND last.idx = attempts.idx ORDER BY last.attempt DESC LIMIT 1) ELSE 0 END \
    FROM attempts LEFT JOIN guesses USING (job, idx, attempt) \
    WHERE (job, idx, attempt) >= (?, ?, ?) AND job < ? ORDER BY job, idx, attempt";

impl Store {
    pub(crate) fn note_sightings(&self, sightings: &[(WorkerId, u64)]) -> Result<(), Error> {
        self.transaction(|| {
            sightings.iter().try_for_each(|(worker, seen_ms)| {
                self.db.run("REPLACE INTO sightings VALUES (?, ?)", [worker.0, *seen_ms]).map(drop)
            })
        })
    }

    pub(super) fn stays(&self, from: WorkerId, most: Option<u64>) -> Result<Vec<Stay>, Error> {
        let sql = "SELECT worker, record, started_ms, ended_ms, seen_ms, from_ms, until_ms, core_s, gpu_s FROM workers \
                   LEFT JOIN sightings USING (worker) LEFT JOIN forgotten USING (worker) WHERE worker >= ? ORDER BY worker LIMIT ?";
        self.db.rows(sql, [clamped(from.0), most.unwrap_or(STAYS_PAGE)], |row| {
            let (WorkerRecord { profile, end, .. }, started_ms) = (decoded(row, 1)?, row.get(2)?);
            let until_ms: Option<u64> = row.get(if end == Some(WorkerEnd::Left) { 3 } else { 4 })?;
            let forgotten = match row.get(5)? {
                Some(from_ms) => {
                    Some(Forgotten { unix_ms: from_ms..row.get(6)?, core_s: row.get(7)?, gpu_s: row.get(8)? })
                }
                None => None,
            };
            Ok(Stay {
                worker: WorkerId(row.get(0)?),
                host: profile.host,
                cores: profile.capacity.cores.as_f64(),
                gpus: profile.capacity.gpus.as_f64(),
                unix_ms: started_ms..until_ms.unwrap_or(0).max(started_ms),
                end,
                forgotten,
            })
        })
    }

    pub(super) fn ledger(&self, cursor: &Cursor) -> Result<(Vec<Sheet>, Option<Cursor>), Error> {
        let (Cursor { jobs, from }, is_dead_run) = (cursor, self.is_dead_run()?);
        let mut statement = self.db.0.prepare_cached(ENTRIES)?;
        let mut rows =
            statement.query(params![clamped(jobs.start), clamped(from.0), from.1, clamped(jobs.end)])?;
        let (mut sheets, mut effort) = (Vec::<Sheet>::new(), 0);
        while let Some(row) = rows.next()? {
            let (job, index) = (JobId(row.get(0)?), row.get(1)?);
            if effort >= PAGE {
                return Ok((sheets, Some(Cursor { jobs: job.0..jobs.end, from: (index, row.get(2)?) })));
            }
            effort += 1;
            let Some(started_ms) = row.get(4)? else { continue };
            if !sheets.last().is_some_and(|last| last.job == job && last.plan.indexes.contains(&index)) {
                sheets.extend(self.sheet(job, index, &mut effort)?);
            }
            let Some(sheet) = sheets.last_mut() else { continue };
            let whole = Share { worker: WorkerId(row.get(3)?), cores: row.get(10)?, gpus: row.get(11)? };
            sheet.entries.push(Entry {
                ending: ending(row, &sheet.plan, is_dead_run)?,
                started_ms,
                wall_us: row.get(7)?,
                cpu_us: row.get::<_, Option<u64>>(8)?.unwrap_or(0),
                max_rss_bytes: row.get::<_, Option<u64>>(9)?.unwrap_or(0),
                shares: match row.get::<_, u32>(12)? {
                    1 => vec![whole],
                    _ => self.shares(whole, (job.0, index, row.get(2)?), &mut effort)?,
                },
                gpu_busy_us: row.get(13)?,
                is_excused: row.get(14)?,
                is_continued: row.get(15)?,
            });
        }
        Ok((sheets, None))
    }

    fn sheet(&self, job: JobId, index: u64, effort: &mut usize) -> Result<Vec<Sheet>, Error> {
        let sql = "SELECT spec, length(spec), jobs.name FROM steps JOIN jobs USING (job) WHERE job = ? AND idx <= ? ORDER BY idx DESC LIMIT 1";
        let standing = self.standing(job)?;
        self.db.rows(sql, [job.0, index], |row| {
            let Step { name, plan, program, .. } = decoded(row, 0)?;
            *effort += STEP_EFFORT + row.get::<_, usize>(1)? / BYTES_PER_EFFORT;
            Ok(Sheet {
                job,
                is_amended: is_amended(&plan, &standing.amendments),
                job_name: row.get(2)?,
                step_name: name,
                plan: Plan { needs: Vec::new(), ..plan },
                threads_per_core: program.threads_per_core,
                entries: Vec::new(),
            })
        })
    }

    /// Divides what an attempt held among its nodes, as its ranks were.
    fn shares(&self, whole: Share, id: (u64, u64, u32), effort: &mut usize) -> Result<Vec<Share>, Error> {
        let sql = "SELECT layout, length(layout) FROM layouts WHERE job = ? AND idx = ? AND attempt = ?";
        let found = self.db.rows(sql, id, |row| Ok((decoded::<Layout>(row, 0)?, row.get::<_, usize>(1)?)))?;
        let Some((layout, bytes)) = found.first() else { return Ok(vec![whole]) };
        *effort += layout.members.len() + bytes / BYTES_PER_EFFORT;
        let divide = |held: f64, count: fn(&Placement) -> usize| {
            let all = layout.ranks().map(|(_, rank)| count(rank)).sum::<usize>().max(1);
            let each = layout.members.iter().map(move |member| member.placements.iter().map(count).sum());
            each.map(move |own: usize| held * own as f64 / all as f64)
        };
        let parts =
            divide(whole.cores, |rank| rank.cores.len()).zip(divide(whole.gpus, |rank| rank.gpus.len()));
        let members = layout.members.iter().zip(parts);
        Ok(members.map(|(member, (cores, gpus))| Share { worker: member.worker, cores, gpus }).collect())
    }

    /// Keeps the sums of a job that is about to be forgotten, or its time would count as unassigned.
    pub(super) fn write_off(&self, job: JobId) -> Result<(), Error> {
        let mut sums: BTreeMap<WorkerId, (u64, Forgotten)> = BTreeMap::new();
        let mut cursor = Some(Cursor::from(job.0..job.0 + 1));
        while let Some(from) = &cursor {
            let sheets;
            (sheets, cursor) = self.ledger(from)?;
            for entry in sheets.iter().flat_map(|sheet| &sheet.entries) {
                for share in &entry.shares {
                    let (seen_ms, sum) = match sums.get_mut(&share.worker) {
                        Some(known) => known,
                        None => {
                            let stay = self.stays(share.worker, Some(1))?.pop().unwrap_or_default();
                            let unix_ms = entry.started_ms..entry.started_ms;
                            let nothing = Forgotten { unix_ms, core_s: 0.0, gpu_s: 0.0 };
                            sums.entry(share.worker).or_insert((stay.unix_ms.end, nothing))
                        }
                    };
                    let held_s = entry.held_s(*seen_ms);
                    let ended_ms = entry.started_ms + (held_s * 1e3).ceil() as u64;
                    sum.unix_ms = sum.unix_ms.start.min(entry.started_ms)..sum.unix_ms.end.max(ended_ms);
                    sum.core_s += share.cores * held_s;
                    sum.gpu_s += share.gpus * held_s;
                }
            }
        }
        let sql = "INSERT INTO forgotten VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET \
                   from_ms = min(from_ms, ?2), until_ms = max(until_ms, ?3), core_s = core_s + ?4, gpu_s = gpu_s + ?5";
        sums.into_iter().try_for_each(|(worker, (_, Forgotten { unix_ms, core_s, gpu_s }))| {
            self.db.run(sql, params![worker.0, unix_ms.start, unix_ms.end, core_s, gpu_s]).map(drop)
        })
    }
}

fn is_amended(plan: &Plan, amendments: &Amendments) -> bool {
    let numbers =
        BTreeSet::from_iter(amendments.split(plan.indexes.clone()).into_iter().map(|(number, _)| number));
    numbers.into_iter().filter_map(|number| amendments.get(number)).any(|amendment| {
        let mut new = plan.clone();
        amendment.apply_to_plan(&mut new);
        (new.timing.is_strict, new.timing.keeps_order) = (plan.timing.is_strict, plan.timing.keeps_order);
        (&new.requests, new.shape, &new.timing, new.learns_memory())
            != (&plan.requests, plan.shape, &plan.timing, plan.learns_memory())
    })
}

fn ending(row: &Row, plan: &Plan, is_dead_run: bool) -> rusqlite::Result<Ending> {
    Ok(match row.get_ref(5)?.as_str_or_null()? {
        None if is_dead_run => Ending::Lost,
        None => Ending::Running,
        Some("exited") if row.get::<_, Option<i32>>(6)? == Some(0) => Ending::Succeeded,
        Some("timed_out") => Ending::TimedOut,
        Some("out_of_memory") => Ending::OutOfMemory,
        Some("cancelled") => Ending::Cancelled,
        Some("continued") if row.get(15)? => Ending::Checkpointed,
        // Had a resumable task stopped at its warning, it would have been continued.
        Some("cut_off") if plan.timing.warning.is_some() && !plan.timing.is_resumable => Ending::Checkpointed,
        Some("cut_off" | "interrupted") => Ending::CutOff,
        Some("lost") => Ending::Lost,
        Some(_) => Ending::Failed,
    })
}
