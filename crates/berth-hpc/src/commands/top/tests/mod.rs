//! Screens, as text. After a change that is meant, `INSTA_UPDATE=always cargo test` stores the new ones.

mod changes;
mod cluster;

use berth_core::WorkerId;
use insta::assert_snapshot;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;

use self::cluster::{Cluster, stored, task};
use super::data::Data;
use super::draw;
use super::page::{Class, Node, Page};
use super::view::View;

const WORKER: Page =
    Page::Worker(Node { worker: WorkerId(1), class: Class::Assigned, focus: None, at_ms: None });

/// Keys without a character have one that looks like them.
fn key(symbol: char) -> KeyCode {
    match symbol {
        '⏎' => KeyCode::Enter,
        '⎋' => KeyCode::Esc,
        '⌫' => KeyCode::Backspace,
        '⇥' => KeyCode::Tab,
        '←' => KeyCode::Left,
        '→' => KeyCode::Right,
        '⇲' => KeyCode::End,
        '⇱' => KeyCode::Home,
        '⇟' => KeyCode::PageDown,
        other => KeyCode::Char(other),
    }
}

fn drawn(view: &mut View, data: &Data, (columns, lines): (u16, u16)) -> Buffer {
    let mut buffer = Buffer::empty(Rect::new(0, 0, columns, lines));
    draw::frame(&mut buffer, view, data, None);
    buffer
}

fn after(fetch: impl Fn(Page) -> Data, start: Page, keys: &str, size: (u16, u16)) -> Buffer {
    let mut view = View::new(start);
    for symbol in keys.chars() {
        let data = fetch(view.page());
        drawn(&mut view, &data, size);
        view.press(key(symbol), &data);
    }
    let data = fetch(view.page());
    drawn(&mut view, &data, size)
}

fn screen(cluster: &Cluster, start: Page, keys: &str) -> String {
    draw::text(&after(|page| cluster.fetch(page), start, keys, (80, 24))).join("\n")
}

#[test]
fn four_cpus_of_256_come_first_in_every_view() {
    let cluster = Cluster::with(vec![task(2, 1, "180-183", 2.5)]);
    for (name, keys) in [("four_assigned", ""), ("four_managed", "c"), ("four_all", "cc")] {
        let screen = screen(&cluster, WORKER, keys);
        let first_lines = String::from_iter(screen.lines().take(7));
        assert!((180..=183).all(|cpu| first_lines.contains(&format!(" {cpu} "))), "{screen}");
        assert_snapshot!(name, screen);
    }
    assert_eq!(screen(&cluster, WORKER, "ccc"), screen(&cluster, WORKER, ""));
}

#[test]
fn assigned_cpus_go_from_green_to_red_and_the_others_are_grey() {
    let cluster = Cluster::with(vec![task(2, 1, "180-183", 2.1)]);
    let buffer = after(|page| cluster.fetch(page), WORKER, "cc", (80, 24));
    let colours = |symbol: &str| {
        let cells = buffer.content[..80 * 13].iter().filter(|cell| cell.symbol() == symbol);
        let mut colours: Vec<String> = cells.map(|cell| cell.fg.to_string()).collect();
        colours.dedup();
        colours
    };
    assert_eq!([colours("■"), colours("░"), colours("#")], [vec!["203", "71"], vec!["246"], vec!["240"]]);
}

#[test]
fn a_busy_cpu_onto_which_a_task_strays_is_marked() {
    let mut cluster = Cluster::with(vec![task(2, 1, "180-183", 0.0)]);
    // Only CPUs 0 to 7 are busy.
    cluster.tasks[0].strays = cluster::cpus("6-9");
    let buffer = after(|page| cluster.fetch(page), WORKER, "cc", (80, 24));
    let busy = buffer.content.iter().filter(|cell| cell.symbol() == "#").map(|cell| cell.fg.to_string());
    assert_eq!(Vec::from_iter(busy), [["240"; 6].as_slice(), &["178"; 2]].concat());
}

#[test]
fn a_full_worker_is_narrowed_to_a_job_and_a_task_and_looked_at_in_the_past() {
    let cluster = Cluster::busy();
    assert_snapshot!("full", screen(&cluster, WORKER, ""));
    assert_snapshot!("full_all", screen(&cluster, WORKER, "cc"));
    assert_snapshot!("narrowed_to_a_job", screen(&cluster, WORKER, "⇲f"));
    assert_snapshot!("narrowed_to_a_task", screen(&cluster, WORKER, "jffc"));
    assert_snapshot!("past", screen(&cluster, WORKER, &"←".repeat(18)));
    assert_eq!(screen(&cluster, WORKER, "fff←←→→"), screen(&cluster, WORKER, ""));
    assert_snapshot!(
        "wide",
        draw::text(&after(|page| cluster.fetch(page), WORKER, "cc", (160, 50))).join("\n")
    );
}

#[test]
fn a_thousand_workers() {
    let cluster = Cluster::busy();
    assert_snapshot!("overview", screen(&cluster, Page::Overview, ""));
    assert_snapshot!("jobs", screen(&cluster, Page::Overview, "2"));
    assert_snapshot!("last_workers", screen(&cluster, Page::Overview, "3⇲"));
    assert!(screen(&cluster, Page::Overview, "3⇟⇟⇟⏎").contains("Worker 31 on n0031"));
    assert!(screen(&cluster, Page::Overview, "3⇟⇟⇟⏎⎋").contains("▸31  n0031"));
}

#[test]
fn a_folder_without_a_server() {
    let screen = |keys| draw::text(&after(stored, Page::Overview, keys, (80, 24))).join("\n");
    assert_snapshot!("stored_overview", screen(""));
    assert_snapshot!("tasks", screen("2⇲⏎"));
    assert_snapshot!("task", screen("2⇲⏎ss⏎e"));
    assert_snapshot!("help", screen("?"));
}

#[test]
fn no_keys_no_size_and_no_name_breaks_a_screen() {
    let hostile = "\x1b]0;title\x07\x1b[2J\u{9b}31m\u{202e}漢字\r\n\t";
    let cluster = Cluster { workers: 3, text: Some(hostile), ..Cluster::busy() };
    let (mut random, keys) =
        (fastrand::Rng::with_seed(7), Vec::from_iter("123⇥⏎⏎⏎⏎⎋←→⇲⇱⇟jjkccffsewa?xhurRm⎋⎋⌫".chars()));
    let (mut view, mut data) = (View::new(WORKER), cluster.fetch(WORKER));
    for _ in 0..600 {
        let size = if random.bool() {
            (random.u16(..30), random.u16(..12))
        } else {
            (random.u16(..200), random.u16(..40))
        };
        let text = draw::text(&drawn(&mut view, &data, size)).concat();
        assert!(!text.contains(char::is_control) && !text.contains('\u{202e}'), "{text:?}");
        view.press(key(keys[random.usize(..keys.len())]), &data);
        // Keys also come before the data for their page does.
        if data.page != view.page() && random.u8(..4) > 0 {
            data = cluster.fetch(view.page());
        }
    }
}
