//! An instance with the workers that a `run` would have, but no job of its own. It takes jobs from
//! clients until its standard input ends.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use berth_server::{Claim, Config, Instance, Store};
use berth_worker::surroundings::Surroundings;
use clap::Args;

use super::crew::{Crew, Pending};
use super::supervise::{Event, listen};
use super::{Place, setup};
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
        let workers = place.workers(place.nodes(&surroundings)?, machine, &surroundings, &dir)?;
        let owner = setup::claim(&dir, Claim::IfFree)?;
        let (sender, events) = mpsc::channel();
        let (crew, pending) = Crew::gather(workers, surroundings.clone(), &sender)?;
        let store = Store::open(owner)?;
        for (_, worker) in store.unended_workers()? {
            if !worker.profile.of_run {
                refuse!("{} is the folder of a server whose workers have not ended", dir.display());
            }
            setup::await_end(&worker.profile, &surroundings.name())?;
        }
        let (config, count, launchers) = match pending {
            Pending::Link(link) => (Config { worker: Some(link), ..Config::default() }, 1, Vec::new()),
            Pending::Launch(count, launchers) => {
                (Config { listen: Some(listen()?), ..Config::default() }, count, launchers)
            }
        };
        let instance = Instance::start(store, config)?;
        crew.join(instance.handle(), launchers, &sender)?;

        let server = instance.handle();
        let input = std::thread::Builder::new().name("input".into()).spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            server.stop(true);
        })?;
        // With no worker left, the server stops, and so its clients do not wait for ever.
        let ours = crew.clone();
        let watcher = std::thread::Builder::new().name("crew".into()).spawn(move || {
            if let Some(Event::WorkersGone(trouble)) =
                events.iter().find(|event| matches!(event, Event::WorkersGone(_)))
            {
                trouble.inspect(|trouble| show::error(trouble));
                ours.workers_gone();
            }
        })?;
        // If nobody hears it, our input has ended too.
        let _ = ready(count);

        // The client has had its one answer.
        let _ = instance.finish(|_| Ok(())).map_err(|error| show::error(&error.to_string()));
        crew.server_stopped();
        let _ = (watcher.join(), input.join());
        if temporary {
            std::fs::remove_dir_all(&dir)?;
        }
        Ok(())
    }
}
