//! The connection to the server, and finding the server again when it is lost.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_core::protocol::ToWorker;
use berth_core::worker::Exit;
use berth_host::identity;
use berth_wire::api::Role;
use berth_wire::{Access, Connection, Error, Sender};

use crate::config::News;
use crate::hub::{Hub, Wish, Work};

/// The pause between tries grows from the first to the second.
const REDIAL: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];

pub struct Uplink {
    pub hub: Arc<Hub>,
    pub guardian: Sender,
    pub silence_limit: Option<Duration>,
}

impl Uplink {
    pub fn run(mut self, pair: Option<Connection>) {
        if let Some(pair) = pair {
            self.converse(pair);
            return self.hub.update(|worker, now| worker.abandon(Exit::Unreachable, Duration::ZERO, now));
        }
        let folder = Path::new(OsStr::from_bytes(&self.hub.node.context.state_folder)).to_owned();
        let longest_pause = REDIAL[1].min(self.silence_limit.unwrap_or(Duration::MAX) / 4);
        let (mut access, mut pause) = (None::<Access>, REDIAL[0]);
        loop {
            // A server that restarts elsewhere writes its new addresses to the folder. But the
            // folder may hang just when the network fails, so the old ones are tried first.
            let dial = |access: &Option<Access>| Connection::dial(access.as_ref()?, Role::Worker).ok();
            let connection = dial(&access).or_else(|| {
                let new = Access::read(&folder)
                    .ok()
                    .filter(|new| access.as_ref().is_none_or(|old| old.socket != new.socket))?;
                access = Some(new);
                dial(&access)
            });
            if let Some(connection) = connection {
                let (welcomed, error) = self.converse(connection);
                if welcomed && !self.hub.update(|worker, _| worker.has_said_left()) {
                    tracing::warn!("lost the server ({error}); tasks go on");
                    pause = REDIAL[0];
                }
            }
            // Unequal pauses, so that thousands of workers do not all come back in the same instant.
            std::thread::sleep(
                pause.mul_f64(0.5 + identity::token().map_or(0.0, |random| (random % 512) as f64 / 1024.0)),
            );
            pause = (pause * 2).min(longest_pause);
        }
    }

    /// Tells whether the server welcomed us, and what ended the conversation.
    fn converse(&mut self, Connection { mut sender, mut receiver, protocol }: Connection) -> (bool, Error) {
        let (hub, mut welcomed) = (&*self.hub, false);
        let connection = hub.set_connected(Some(protocol));
        let error = std::thread::scope(|scope| {
            let sending = move || {
                while hub
                    .next_transmit(connection)
                    .is_some_and(|message| sender.send_encoded(&message).is_ok())
                {}
            };
            let mut receiving = || -> Result<std::convert::Infallible, Error> {
                receiver.set_timeout(self.silence_limit)?;
                loop {
                    let message = receiver.receive()?;
                    match &message {
                        ToWorker::BindingQuery(query) => hub.ask_for(Work::BindingQuery(query.clone())),
                        ToWorker::Pace(pace) => _ = self.hub.sampler.try_send(Wish::Pace(*pace)),
                        ToWorker::JobOver(job) => hub.node.interpreters.retire_those_of(*job),
                        ToWorker::SampleNow => _ = self.hub.sampler.try_send(Wish::Now),
                        ToWorker::Welcome(id) => {
                            welcomed = true;
                            hub.node.context.worker.get_or_init(|| *id);
                            // If the guardian is gone, another thread is seeing to that.
                            let _ = self.guardian.send(&News::Joined(*id));
                        }
                        _ => {}
                    }
                    hub.update(|worker, now| worker.handle_message(message, now));
                }
            };
            let Err(error) = std::thread::Builder::new()
                .name("sender".into())
                .spawn_scoped(scope, sending)
                .map_err(Error::from)
                .and_then(|_| receiving());
            receiver.hang_up();
            hub.set_connected(None);
            error
        });
        (welcomed, error)
    }
}
