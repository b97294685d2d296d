//! `--label`: the parent of a rank passes its output on, with the rank's number before each line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use berth_core::supervisor::LAST_OUTPUT;

/// A longer line is broken.
const LINE_BYTES: u64 = 1 << 20;

/// Each thread that passes output on holds it. It counts the lines that wait for room.
#[derive(Default)]
pub(super) struct Labels(Arc<AtomicUsize>);

impl Labels {
    pub fn prepare(&self, command: &mut Command) {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }

    pub fn pass_on(&self, child: &mut Child, rank: u32) -> io::Result<()> {
        child.stdout.take().map_or(Ok(()), |pipe| self.relay(pipe, rank, io::stdout()))?;
        child.stderr.take().map_or(Ok(()), |pipe| self.relay(pipe, rank, io::stderr()))
    }

    fn relay(
        &self,
        pipe: impl Read + Send + 'static,
        rank: u32,
        mut to: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let unwritten = self.0.clone();
        let relay = move || -> io::Result<()> {
            let mut pipe = BufReader::new(pipe);
            loop {
                let mut line = format!("{rank}: ").into_bytes();
                if (&mut pipe).take(LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                    return Ok(());
                }
                line.extend((line.last() != Some(&b'\n')).then_some(b'\n'));
                unwritten.fetch_add(1, Ordering::SeqCst);
                let written = to.write_all(&line);
                unwritten.fetch_sub(1, Ordering::SeqCst);
                written?;
            }
        };
        std::thread::Builder::new().spawn(relay).map(drop)
    }

    /// Once the ranks have ended. What they have left behind may hold their pipes open for ever.
    pub fn finish(self) {
        let mut last_busy = Instant::now();
        while Arc::strong_count(&self.0) > 1 && last_busy.elapsed() < LAST_OUTPUT {
            if self.0.load(Ordering::SeqCst) > 0 {
                last_busy = Instant::now();
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
