//! The threads that drive the lanes.
//!
//! A start opens files and enters a folder, and any path may hang. So a thread puts its lane down
//! while it starts a task, and as a rule picks it up again at once. If it does not, a watchdog gives
//! the lane to another thread. No thread ever ends, because a parent-death signal fires when the
//! spawning *thread* does.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use berth_core::protocol::Ticket;
use berth_topo::CpuSet;
use parking_lot::Mutex;

use super::Lane;
use crate::bindings;
use crate::failure::{Failure, fatal};
use crate::hub::Hub;
use crate::process::sys;
use crate::ranks::rendezvous::Notice;
use crate::task::{Request, Started, Starter};

/// A start that is under way at two ticks loses its lane.
const TICK: Duration = Duration::from_millis(25);
/// After so many ticks without a start, the watchdog sleeps until the next.
const QUIET_TICKS: u32 = 8;

/// What the threads of one lane share.
struct Post {
    hub: Arc<Hub>,
    index: usize,
    cpus: CpuSet,
    /// How many starts there have been, and the lane while it is put down for the last.
    rest: Mutex<(u64, Option<Box<Lane>>)>,
    /// Of the starts that have lost their lane.
    results: Mutex<Vec<(Ticket, Result<Started, Failure>)>>,
    /// The threads that have nothing to do.
    idle: Mutex<Vec<Sender<Box<Lane>>>>,
    watchdog: Arc<Watchdog>,
}

#[derive(Default)]
struct Watchdog {
    thread: OnceLock<Thread>,
    is_asleep: AtomicBool,
}

pub fn start(hub: &Arc<Hub>, lanes: Vec<CpuSet>) -> io::Result<()> {
    let (watchdog, mut posts) = (Arc::<Watchdog>::default(), Vec::new());
    for (index, cpus) in lanes.into_iter().enumerate() {
        let (hub, watchdog, lane) = (hub.clone(), watchdog.clone(), Box::new(Lane::new(hub.clone(), index)?));
        let post = Arc::new(Post {
            hub,
            index,
            cpus,
            rest: Mutex::default(),
            results: Mutex::default(),
            idle: Mutex::default(),
            watchdog,
        });
        post.spare_thread()?.send(lane).expect("threads never end");
        posts.push(post);
    }
    std::thread::Builder::new().name("watchdog".into()).spawn(move || watchdog.watch(&posts)).map(drop)
}

impl Watchdog {
    fn watch(&self, posts: &[Arc<Post>]) {
        self.thread.get_or_init(std::thread::current);
        let (mut seen, mut quiet_ticks) = (vec![0; posts.len()], 0);
        loop {
            // Said before the last look, so that a start after that look wakes us.
            self.is_asleep.store(quiet_ticks >= QUIET_TICKS, Ordering::SeqCst);
            quiet_ticks += 1;
            for (post, seen) in posts.iter().zip(&mut seen) {
                let (starts, lane) = &mut *post.rest.lock();
                // If there is no thread to be had, we try again at the next tick.
                if starts == seen
                    && lane.is_some()
                    && let Ok(thread) = post.spare_thread()
                {
                    lane.take().into_iter().for_each(|lane| thread.send(lane).expect("threads never end"));
                }
                if std::mem::replace(seen, *starts) != *starts || lane.is_some() {
                    quiet_ticks = 0;
                }
            }
            if quiet_ticks > QUIET_TICKS {
                std::thread::park();
                quiet_ticks = 0;
            } else {
                std::thread::sleep(TICK);
            }
        }
    }

    fn wake(&self) {
        if self.is_asleep.load(Ordering::SeqCst) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

impl Post {
    fn spare_thread(self: &Arc<Self>) -> io::Result<Sender<Box<Lane>>> {
        if let Some(thread) = self.idle.lock().pop() {
            return Ok(thread);
        }
        let ((sender, lanes), post, starter) = (channel(), self.clone(), Starter::new()?);
        let own = sender.clone();
        std::thread::Builder::new().name("lane".into()).spawn(move || post.serve(starter, &own, &lanes))?;
        Ok(sender)
    }

    fn serve(&self, mut starter: Starter, own: &Sender<Box<Lane>>, lanes: &Receiver<Box<Lane>>) {
        // If this fails, no task's mask equals ours, so each sets its own and reports what is wrong.
        let cpus = sys::set_affinity(&self.cpus).map(|()| self.cpus.clone()).unwrap_or_default();
        for lane in lanes {
            if let Err(error) = self.drive(lane, &mut starter, &cpus) {
                fatal("cannot watch tasks", &error);
            }
            self.idle.lock().push(own.clone());
        }
    }

    /// Returns when another thread has taken the lane over.
    fn drive(&self, mut lane: Box<Lane>, starter: &mut Starter, cpus: &CpuSet) -> io::Result<()> {
        loop {
            let late = std::mem::take(&mut *self.results.lock());
            late.into_iter().try_for_each(|(ticket, result)| lane.started(ticket, result))?;
            if let Some(request) = lane.next_start()? {
                let (ticket, number) = (request.presence.launch.ticket, self.put_down(lane));
                let result = starter.start(&request, &self.hub.node, cpus, self.hear_of_ranks(&request));
                let Some(same) = self.pick_up(number) else {
                    self.results.lock().extend(result.map(|result| (ticket, result)));
                    return Ok(self.hub.lane_wakes[self.index].write(1).map(drop)?);
                };
                lane = same;
                lane.started(ticket, result.expect("only a lane gives a start up"))?;
            }
            lane.turn()?;
        }
    }

    fn put_down(&self, lane: Box<Lane>) -> u64 {
        let number = {
            let mut rest = self.rest.lock();
            *rest = (rest.0 + 1, Some(lane));
            rest.0
        };
        self.watchdog.wake();
        number
    }

    fn pick_up(&self, number: u64) -> Option<Box<Lane>> {
        let (last, lane) = &mut *self.rest.lock();
        lane.take_if(|_| *last == number)
    }

    fn hear_of_ranks(&self, request: &Request) -> impl Fn(Notice) + Send + 'static {
        let (hub, index, launch) = (self.hub.clone(), self.index, request.presence.launch.clone());
        move |notice| match notice {
            Notice::News => _ = hub.lane_wakes[index].write(1),
            Notice::Masks(masks) => {
                let host = bindings::at_launch(&hub.node, &launch, masks);
                hub.update(|worker, now| worker.handle_bound(launch.ticket, host, now));
            }
        }
    }
}
