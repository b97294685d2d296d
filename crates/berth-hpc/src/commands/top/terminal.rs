//! The dashboard on a terminal. Fetching and changing each have a thread, so keys work while a server hangs.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use berth_core::protocol::Leave;
use berth_worker::signals::Stops;
use nix::sys::signal::{Signal, raise};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers};
use ratatui::crossterm::{cursor, execute, terminal};
use ratatui::style::Color;

use super::data::{Data, Source};
use super::draw;
use super::order::Order;
use super::page::Page;
use super::view::View;
use crate::error::{Error, Result, SUCCESS, stopped_by};

/// Workers sample this often.
const REFRESH: Duration = Duration::from_secs(1);
/// The pause is at least this many times a fetch, so that one viewer takes a tenth of a large
/// instance's server at most; but no longer than this, or a worker would think that nobody looks.
const THRIFT: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Making the affinity map reads every thread's status on many workers.
const AFFINITY_REFRESH: Duration = Duration::from_secs(10);
/// After this long without news, the screen says that it is old.
const SILENCE: Duration = Duration::from_secs(15);
/// Keys that are typed faster than this are drawn wait in the terminal.
const MOST_EVENTS: usize = 64;

enum Event {
    Key(KeyEvent),
    Resized,
    Fetched(Result<Box<Data>>),
    CarriedOut(Result<String>),
    Stopped(Signal),
}

fn take_over() -> io::Result<()> {
    terminal::enable_raw_mode()?;
    execute!(io::stdout(), terminal::EnterAlternateScreen)
}

fn restore() {
    // If the terminal has gone, there is nothing to restore.
    let _ = terminal::disable_raw_mode();
    let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
}

pub fn run(view: View, source: Source) -> Result<u8> {
    let stops = Stops::block()?;
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        restore();
        report_panic(panic)
    }));
    let result = converse(view, source, stops);
    restore();
    result
}

fn converse(mut view: View, source: Source, stops: Stops) -> Result<u8> {
    take_over()?;
    // Dropping it would write to a terminal that may have hung up, and panic if that fails.
    let mut screen = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(io::stdout()))?);

    let ((sender, events), (wishes, pages)) =
        (mpsc::sync_channel(MOST_EVENTS), mpsc::sync_channel(MOST_EVENTS));
    let (mut data, mut wanted) = (None::<Box<Data>>, view.page());
    let nothing = Data::empty(Page::Help, source.name());
    let ((orders, given), path) = (mpsc::channel::<Order>(), source.path());
    spawn(&sender, move |sender| {
        given.iter().for_each(|order| _ = sender.send(Event::CarriedOut(order.carry_out(&path))))
    })?;
    spawn(&sender, move |sender| fetch(source, wanted, &pages, sender))?;
    spawn(&sender, move |sender| _ = stops.wait().map(|signal| sender.send(Event::Stopped(signal))))?;
    spawn(&sender, read_keys)?;

    let (mut trouble, mut heard) = (None, Instant::now());
    loop {
        let silence = (heard.elapsed() > SILENCE).then_some("the server does not answer");
        screen.draw(|frame| {
            let buffer = frame.buffer_mut();
            draw::frame(
                buffer,
                &mut view,
                data.as_deref().unwrap_or(&nothing),
                trouble.as_deref().or(silence),
            );
            if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
                buffer.content.iter_mut().for_each(|cell| _ = cell.set_fg(Color::Reset).set_bg(Color::Reset));
            }
        })?;
        match events.recv_timeout(REFRESH) {
            Ok(Event::Key(KeyEvent { code, modifiers, .. })) => {
                let is_asked = view.dialog.question().is_some();
                match (code, modifiers == KeyModifiers::CONTROL) {
                    (KeyCode::Char('c'), true) if is_asked => _ = view.dialog.answer(KeyCode::Esc),
                    (KeyCode::Char('c'), true) => return Ok(SUCCESS),
                    (KeyCode::Char('q'), _) if !is_asked => {
                        if view.dialog.lets_leave() {
                            return Ok(SUCCESS);
                        }
                    }
                    (KeyCode::Char('u'), true) => view.dialog.clear_typed(),
                    // Some terminals send this for Backspace.
                    (KeyCode::Char('h'), true) => _ = view.dialog.answer(KeyCode::Backspace),
                    (KeyCode::Char('l'), true) => repaint(&mut screen)?,
                    (KeyCode::Char('z'), true) => {
                        restore();
                        raise(Signal::SIGTSTP).map_err(io::Error::from)?;
                        take_over()?;
                        repaint(&mut screen)?;
                    }
                    (_, true) => {}
                    (_, false) => {
                        if let Some(order) = view.press(code, data.as_deref().unwrap_or(&nothing)) {
                            orders.send(order).map_err(io::Error::other)?;
                        }
                    }
                }
            }
            Ok(Event::Fetched(Ok(new))) => {
                view.follow(&new);
                (data, trouble, heard) = (Some(new), None, Instant::now());
            }
            Ok(Event::Fetched(Err(Error::Usage(why) | Error::System(why)))) => trouble = Some(why),
            Ok(Event::CarriedOut(outcome)) => {
                view.dialog.hear(outcome);
                // The effect is fetched at once.
                _ = wishes.try_send(wanted);
            }
            Ok(Event::Stopped(signal)) => return Ok(stopped_by(signal, Leave::Stop)),
            Ok(Event::Resized | Event::Fetched(Err(Error::ClosedPipe))) | Err(_) => {}
        }
        if wanted != view.page() && wishes.try_send(view.page()).is_ok() {
            wanted = view.page();
        }
    }
}

/// `Terminal::clear` would ask where the cursor is, and the thread that reads keys would get the answer.
fn repaint(screen: &mut Terminal<CrosstermBackend<io::Stdout>>) -> io::Result<()> {
    screen.swap_buffers();
    execute!(io::stdout(), terminal::Clear(terminal::ClearType::All))
}

fn spawn(
    sender: &SyncSender<Event>,
    body: impl FnOnce(&SyncSender<Event>) + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    std::thread::Builder::new().spawn(move || body(&sender)).map(drop)
}

fn read_keys(sender: &SyncSender<Event>) {
    loop {
        let event = match event::read() {
            Ok(event::Event::Key(key)) => Event::Key(key),
            Ok(_) => Event::Resized,
            Err(_) => Event::Stopped(Signal::SIGHUP),
        };
        if sender.send(event).is_err() {
            return;
        }
    }
}

fn fetch(mut source: Source, mut page: Page, pages: &Receiver<Page>, sender: &SyncSender<Event>) {
    loop {
        let start = Instant::now();
        if sender.send(Event::Fetched(source.fetch(page).map(Box::new))).is_err() {
            return;
        }
        let pause = match page {
            Page::Affinity { .. } => AFFINITY_REFRESH,
            _ => (start.elapsed() * THRIFT).clamp(REFRESH, LONGEST_PAUSE),
        };
        match pages.recv_timeout(pause) {
            Ok(next) => page = pages.try_iter().last().unwrap_or(next),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
