//! Reading what tasks have written to Berth's log.

use berth_core::JobId;
use berth_core::protocol::Stream;
use berth_wire::api::{OutputPage, OutputQuery, Query, Response};

use crate::error::{Result, answer};
use crate::folder::Folder;

impl Folder {
    pub fn output_page(&mut self, query: OutputQuery) -> Result<OutputPage> {
        Ok(answer!(self.read(Query::Output(query))?, Response::Output(page) => page))
    }

    /// The last screens of it.
    pub fn output_tail(&mut self, job: JobId, index: u64, attempt: u32, stream: Stream) -> Result<Vec<u8>> {
        Ok(
            answer!(self.read(Query::Tail(job, index, attempt, stream))?, Response::Tail(bytes) => bytes.into()),
        )
    }
}
