//! The keys that change jobs and tasks, up to the orders that they give.

use berth_core::protocol::Stream;
use berth_core::{JobId, State};

use super::super::data::Data;
use super::super::order::{Action, Order, Target};
use super::super::page::Page;
use super::super::view::View;
use super::cluster::{Cluster, stored};
use super::{draw, drawn, key};
use crate::error::Error;

const TASKS: Page = Page::Tasks { job: JobId(1), state: None, from: 0 };

fn jobs() -> Data {
    Cluster::with(Vec::new()).fetch(Page::Jobs)
}

fn shown(view: &mut View, data: &Data) -> String {
    draw::text(&drawn(view, data, (80, 24))).join("\n")
}

fn press(view: &mut View, data: &Data, keys: &str) -> Vec<Order> {
    let mut orders = Vec::new();
    for symbol in keys.chars() {
        shown(view, data);
        orders.extend(view.press(key(symbol), data));
    }
    shown(view, data);
    orders
}

fn words(orders: Vec<Order>) -> Vec<String> {
    orders.iter().map(Order::to_string).collect()
}

#[test]
fn only_y_confirms_a_cancel() {
    let (view, data) = (&mut View::new(Page::Jobs), &jobs());
    assert_eq!(press(view, data, "jxnx⏎xxx"), []);
    assert!(shown(view, data).contains("Cancel job 2 (align)?"));
    assert_eq!(
        words(press(view, data, "yhur")),
        ["cancel job 2", "hold job 2", "release job 2", "retry job 2"]
    );
}

#[test]
fn a_chosen_row_and_an_open_question_keep_their_job_when_rows_move() {
    let (view, mut data) = (&mut View::new(Page::Jobs), jobs());
    press(view, &data, "j");
    let newest = data.jobs.remove(0);
    assert_eq!(words(press(view, &data, "hx")), ["hold job 2"]);
    data.jobs[0] = newest;
    assert_eq!(words(press(view, &data, "y")), ["cancel job 2"]);
}

#[test]
fn a_key_does_not_act_on_a_task_that_has_slid_under_the_mark() {
    let (view, mut data) = (&mut View::new(TASKS), stored(TASKS));
    press(view, &data, "⇱");
    data.tasks.remove(0);
    let next = Target::task(JobId(1), &data.tasks[0]);
    assert_eq!(press(view, &data, "h"), []);
    assert!(shown(view, &data).contains(&format!("{next} is selected now")));
    assert_eq!(press(view, &data, "h"), [Order { action: Action::Hold, target: next }]);

    // Nor on one of a list that is not on the screen yet.
    assert_eq!(press(view, &data, "sh"), []);
    assert_eq!(press(view, &data, "1h"), []);
}

#[test]
fn the_prompt_takes_the_options_of_job_set_and_keeps_a_line_with_a_mistake() {
    let page = Page::Task { job: JobId(1), index: 1, stream: Stream::Stdout };
    let (view, data) = (&mut View::new(page), &stored(page));
    for (typed, why) in
        [("", "give what is to change"), ("--mem 'x", "never closed"), ("--cores {n}", "placeholders")]
    {
        assert_eq!(press(view, data, &format!("m{typed}⏎")), []);
        let screen = shown(view, data);
        assert!(screen.contains(why) && screen.contains(&format!("of job 1: {typed}")), "{screen}");
        press(view, data, "⎋");
    }
    assert_eq!(view.page(), page);
    let orders = press(view, data, "m-j 3q⏎⌫⏎R-j 3⏎");
    let [
        Order { action: Action::Set(set), target: job },
        Order { action: Action::Retry(retry), target: task },
    ] = &orders[..]
    else {
        panic!("{orders:?}")
    };
    assert_eq!([set.limits.max_running, retry.limits.max_running], [Some(3); 2]);
    assert_eq!([job, task].map(|target| target.task.as_ref().map(|(index, _)| *index)), [None, Some(1)]);
}

#[test]
fn a_failure_is_not_hidden_by_the_next_order_and_leaving_early_takes_two_keys() {
    let (view, data) = (&mut View::new(Page::Jobs), &jobs());
    press(view, data, "hjh");
    assert!(shown(view, data).contains("waiting for the server to hold job 3"));
    assert_eq!([view.dialog.lets_leave(), view.dialog.lets_leave()], [false, true]);
    view.dialog.hear(Err(Error::System("worker 7 is silent".into())));
    view.dialog.hear(Ok("holding job 2".into()));
    assert!(shown(view, data).contains("! hold job 3: worker 7 is silent"));
    press(view, data, "k");
    assert!(!shown(view, data).contains("silent") && view.dialog.lets_leave());
}

#[test]
fn without_a_server_an_order_fails() {
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1");
    let order = Order { action: Action::Retry(Box::default()), target: Target::job(JobId(1)) };
    assert!(matches!(order.carry_out(&path), Err(Error::Usage(why)) if why.contains("no server")));
    assert_eq!(stored(Page::Jobs).job(JobId(1)).unwrap().counts[State::Waiting], 0);
}
