//! An instance with the workers that a `run` would have, but no job of its own. It takes jobs from
//! clients until its standard input ends.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use berth_instance::{Event, OnSignal, Place, Settings, Starting, succession};
use berth_server::{Admission, Claim, Store};
use berth_worker::surroundings::Surroundings;
use clap::Args;

use crate::error::{Result, refuse};
use crate::show;

#[derive(Args, Default)]
pub struct Standing {
    #[arg(long)]
    dir: PathBuf,
    /// Remove the folder at the end.
    #[arg(long)]
    temporary: bool,
    #[command(flatten)]
    place: Place,
}

impl Standing {
    /// Calls `ready` once clients can connect, with how many workers are to come.
    pub fn serve(self, ready: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        let Self { dir, temporary, mut place } = self;
        place.time.fix_end(None);
        let (machine, surroundings) = (place.machine.machine()?, Arc::new(Surroundings::detect()));
        let workers = place.workers(place.nodes(&surroundings, show::tell)?, machine, &surroundings, &dir)?;
        let owner = succession::claim(&dir, Claim::IfFree, show::tell)?;
        let starting = Starting::begin(workers, OnSignal::StopWorkers(surroundings.clone()))?;
        crate::commands::run::end_if_reader_stalls(starting.control())?;
        let store = Store::open(owner)?;
        for (_, worker) in store.unended_workers()? {
            if !worker.profile.of_run {
                refuse!("{} is the folder of a server whose workers have not ended", dir.display());
            }
            succession::await_end(&worker.profile, &surroundings.name(), show::tell)?;
        }
        let admission = Admission::OnlyWhatFits("a local instance");
        let mut instance = starting.serve(store, Settings { admission, ..Settings::default() })?;
        let server = instance.server.handle();
        let input = std::thread::Builder::new().name("input".into()).spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            server.stop(true);
        })?;
        // If nobody hears it, our input has ended too.
        let _ = ready(instance.attendance.expected());

        // The client has had its one answer. With no worker left the server stops, so it does not wait for ever.
        while let Some(event) = instance.next_event() {
            match event {
                Event::Warning(warning) => show::warning(&warning),
                Event::WorkersGone(Err(error)) => show::error(&error.to_string()),
                _ => {}
            }
        }
        let _ = instance.server.finish(|_| Ok(())).map_err(|error| show::error(&error.to_string()));
        let _ = input.join();
        if temporary {
            std::fs::remove_dir_all(&dir)?;
        }
        Ok(())
    }
}
