//! This node's connections to its parent and its children. They are encrypted, with a key that only this task has.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use berth_core::Bytes;
use berth_core::exchange::{MAX_BYTES, Message, children_of, parent_of};
use berth_wire::api::Role;
use berth_wire::{Access, Connection, Error, Key};
use parking_lot::Mutex;

use super::event::Event;
use super::plan::Plan;

/// For a neighbour to start, from a busy file system.
const MEETING_TIME: Duration = Duration::from_secs(120);
/// And to copy the task's inputs before that.
const STAGING_TIME: Duration = Duration::from_secs(24 * 3600);
/// A try that fails sooner was refused, and so the parent has ended.
const REFUSAL_TIME: Duration = Duration::from_secs(3);
/// For our last word to get there.
const PARTING_TIME: Duration = Duration::from_secs(2);
/// A message is cut into pieces that fit a frame. An empty one ends it, and an empty message the conversation.
const PIECE_BYTES: usize = 1 << 20;
/// With so many that have yet to prove themselves, no more are taken.
const MOST_STRANGERS: usize = 64;

/// What is to be sent to one neighbour. While it exists, that one has not got everything.
struct Outbox {
    messages: Receiver<Message>,
    _unfinished: Sender<()>,
}

pub struct Tree {
    to: BTreeMap<usize, Sender<Message>>,
    unfinished: Receiver<()>,
}

fn thread(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().spawn(body).map(drop)
}

impl Tree {
    /// It has no neighbours without a `secret`.
    pub fn join(
        plan: &Plan,
        secret: Option<[u8; 32]>,
        listener: Option<TcpListener>,
        events: &Sender<Event>,
    ) -> io::Result<Self> {
        let ((finishing, unfinished), mut to) = (channel(), BTreeMap::new());
        let Some(key) = secret.map(Key) else { return Ok(Self { to, unfinished }) };
        let patience = if plan.is_staged { STAGING_TIME } else { MEETING_TIME };
        let mut outbox = |node| {
            let (sender, messages) = channel();
            to.insert(node, sender);
            Outbox { messages, _unfinished: finishing.clone() }
        };
        if let Some(parent) = parent_of(plan.position) {
            let access = Access { key: key.clone(), addresses: plan.parent.clone(), socket: String::new() };
            let (outbox, position, events) = (outbox(parent), plan.position, events.clone());
            thread(move || match call(&access, position, patience) {
                Ok(connection) => converse(parent, connection, outbox, &events),
                Err(error) => _ = events.send(Event::Lost(parent, error.to_string())),
            })?;
        }
        let children = BTreeMap::from_iter(
            children_of(plan.position, plan.nodes.len()).map(|node| (node, outbox(node))),
        );
        if !children.is_empty() {
            let (awaited, listener) =
                (Arc::new(Mutex::new(children)), listener.ok_or(io::ErrorKind::NotConnected)?);
            let (ours, sender) = (Arc::downgrade(&awaited), events.clone());
            thread(move || admit(&listener, &key, &ours, &sender))?;
            let events = events.clone();
            thread(move || {
                std::thread::sleep(patience);
                let cause = format!("it has not called within {} s", patience.as_secs());
                std::mem::take(&mut *awaited.lock())
                    .into_keys()
                    .for_each(|node| _ = events.send(Event::Lost(node, cause.clone())));
            })?;
        }
        Ok(Self { to, unfinished })
    }

    /// If it is gone, an event says so.
    pub fn send(&self, node: usize, message: Message) {
        self.to.get(&node).map(|outbox| outbox.send(message));
    }

    pub fn leave(self) {
        drop(self.to);
        let _ = self.unfinished.recv_timeout(PARTING_TIME);
    }
}

fn call(parent: &Access, position: usize, patience: Duration) -> Result<Connection, Error> {
    let begun = Instant::now();
    loop {
        let tried = Instant::now();
        match Connection::dial(parent, Role::Worker) {
            Ok(mut connection) => return connection.sender.send(&position).map(|()| connection),
            Err(error) if tried.elapsed() < REFUSAL_TIME || begun.elapsed() >= patience => {
                return Err(error);
            }
            Err(_) => {}
        }
    }
}

fn admit(
    listener: &TcpListener,
    key: &Key,
    awaited: &Weak<Mutex<BTreeMap<usize, Outbox>>>,
    events: &Sender<Event>,
) {
    let strangers = Arc::new(());
    for stream in listener.incoming().map_while(Result::ok) {
        let (stranger, key, awaited, events) =
            (strangers.clone(), key.clone(), awaited.clone(), events.clone());
        let greet = move || {
            let mut connection = Connection::accept(stream, &key).ok()?;
            drop(stranger);
            let node = connection.receiver.receive().ok()?;
            let outbox = awaited.upgrade()?.lock().remove(&node)?;
            converse(node, connection, outbox, &events);
            Some(())
        };
        // Whoever is turned away here ends the task with a message.
        let _ = thread(move || _ = greet());
        while Arc::strong_count(&strangers) > MOST_STRANGERS {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn converse(
    node: usize,
    Connection { mut sender, mut receiver, .. }: Connection,
    outbox: Outbox,
    events: &Sender<Event>,
) {
    let Outbox { messages, _unfinished } = outbox;
    let send = move || {
        let mut encoded =
            messages.into_iter().map(|message| berth_core::encode(&message)).chain([Vec::new()]);
        let _ = encoded.try_for_each(|message| {
            message
                .chunks(PIECE_BYTES)
                .chain([&[][..]])
                .try_for_each(|piece| sender.send(&Bytes::from(piece.to_vec())))
        });
    };
    let mut receive = || -> Result<(), Error> {
        let mut message = Vec::new();
        loop {
            match receiver.receive::<Bytes>()? {
                piece if message.len() > MAX_BYTES => {
                    return Err(Error::TooLarge { size: message.len() + piece.len(), limit: MAX_BYTES });
                }
                piece if !piece.is_empty() => message.extend_from_slice(&piece),
                _ if message.is_empty() => return Ok(()),
                _ => _ = events.send(Event::Message(node, minicbor::decode(&std::mem::take(&mut message))?)),
            }
        }
    };
    let ended = thread(send).map_err(Error::from).and_then(|()| receive());
    // That tells the neighbour that we have all.
    receiver.hang_up();
    let _ = events.send(Event::Lost(
        node,
        ended.map_or_else(|error| error.to_string(), |()| "its ranks have ended".into()),
    ));
}
