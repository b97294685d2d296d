//! Reading tasks' output back.

use berth_core::AttemptId;
use berth_core::protocol::Stream;
use berth_wire::api::{OutputOrder, OutputPage, OutputQuery};
use rusqlite::params;

use super::{Store, clamped};
use crate::Error;

const PAGE_ROWS: usize = 2_000;
const PAGE_BYTES: usize = 1 << 20;

impl Store {
    pub(super) fn output(
        &mut self,
        OutputQuery { job, indexes, stream, order, cursor }: &OutputQuery,
    ) -> Result<OutputPage, Error> {
        self.summary(*job)?;
        // Rows that are not wanted are passed over here and not in SQL, so that a page ends after
        // a bounded search.
        let read = |row: &rusqlite::Row| <(u64, u64, usize, bool)>::try_from(row);
        let (start, end, stream) = (clamped(indexes.start), clamped(indexes.end), *stream as u8);
        let rows = match order {
            OutputOrder::ByTask(attempt) => {
                let own = "FROM attempts WHERE job = ?1 AND idx = output.idx";
                let last = format!("(SELECT max(attempt) {own})");
                // With the attempts that the last one goes on from. A task that had succeeded has begun anew.
                let begun = format!(
                    "(SELECT coalesce(max(attempt), 0) {own} AND exit_code = 0 AND attempt < {last})"
                );
                let first_part =
                    format!("(SELECT min(attempt) {own} AND outcome = 'continued' AND attempt > {begun})");
                let wanted = format!(
                    "CASE WHEN stream != ?5 THEN 0 WHEN attempt = coalesce(?6, {last}) THEN 1 WHEN ?6 IS NULL THEN attempt >= {first_part} END"
                );
                let select =
                    format!("SELECT idx, position, length, coalesce({wanted}, 0) FROM output WHERE job = ?1");
                let sql = format!(
                    "{select} AND idx = ?2 AND position >= ?3 AND idx < ?4 UNION ALL {select} AND idx > ?2 AND idx < ?4 ORDER BY 1, 2 LIMIT ?7"
                );
                self.db.rows(
                    &sql,
                    params![
                        job.0,
                        clamped(cursor.0).max(start),
                        clamped(cursor.1),
                        end,
                        stream,
                        attempt,
                        PAGE_ROWS
                    ],
                    read,
                )?
            }
            OutputOrder::ByArrival => {
                let sql = "SELECT idx, position, length, job = ?1 AND idx >= ?2 AND idx < ?4 AND stream = ?5 FROM output \
                           WHERE position >= max(?3, (SELECT log_start FROM jobs WHERE job = ?1)) ORDER BY position LIMIT ?6";
                self.db.rows(sql, params![job.0, start, clamped(cursor.1), end, stream, PAGE_ROWS], read)?
            }
        };
        let mut page = OutputPage { chunks: Vec::new(), cursor: *cursor, has_more: rows.len() == PAGE_ROWS };
        let mut bytes = 0;
        for (index, position, length, wanted) in rows {
            if bytes >= PAGE_BYTES {
                page.has_more = true;
                break;
            }
            if wanted {
                page.chunks.push((index, self.log.read(position, length)?.into()));
                bytes += length;
            }
            page.cursor = (index, position + 1);
        }
        Ok(page)
    }

    pub(super) fn tail(
        &mut self,
        AttemptId { job, index, attempt }: AttemptId,
        stream: Stream,
        most_bytes: usize,
    ) -> Result<Vec<u8>, Error> {
        let sql = "SELECT position, length FROM output WHERE job = ? AND idx = ? AND attempt = ? AND stream = ? ORDER BY position DESC LIMIT ?";
        let pieces = self.db.rows(sql, params![job.0, index, attempt, stream as u8, most_bytes], |row| {
            <(u64, usize)>::try_from(row)
        })?;
        let mut tail = Vec::new();
        for (position, length) in pieces {
            let wanted = length.min(most_bytes - tail.len());
            if wanted == 0 {
                break;
            }
            tail.splice(..0, self.log.read(position + (length - wanted) as u64, wanted)?);
        }
        Ok(tail)
    }
}
