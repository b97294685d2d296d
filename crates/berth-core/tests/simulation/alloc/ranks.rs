//! Allocations for tasks that have ranks.

use berth_core::alloc::Spec;
use berth_core::job::Plan;
use berth_topo::Shape;

use super::policy::{TEN_MINUTES, after_a_probe, sizes};
use super::site::{Site, spec};
use crate::world::{ms, s};

fn ranks(count: u64, ranks: u32, nodes: Option<u32>) -> Plan {
    Plan { shape: Shape::new(Some(ranks), None, nodes).unwrap(), ..Plan::new(0..count) }
}

#[test]
fn an_mpi_task_gets_its_nodes_in_one_allocation() {
    for (plan, expected) in [
        (ranks(1, 2, Some(2)), vec![2]),
        (ranks(1, 10, None), vec![3]),
        // Four of these share two nodes.
        (ranks(5, 2, Some(2)), vec![2, 2]),
        (ranks(1, 33, None), vec![]),
        (ranks(1, 10, Some(2)), vec![]),
    ] {
        let mut site = after_a_probe(spec(4, TEN_MINUTES));
        site.batch.wait_s = 100..=100;
        site.submit(plan, s(10));
        site.run_for(s(90));
        assert_eq!(sizes(&site)[1..], expected);
    }
}

#[test]
fn mpi_tasks_keep_their_allocation_whether_they_are_long_or_too_brief_to_be_seen() {
    let mut site = Site::with(Spec { max_nodes: 2, ..spec(1, TEN_MINUTES) });
    site.submit(ranks(2, 2, Some(2)), s(100));
    site.finish_within(s(210));
    for _ in 0..10 {
        site.submit(ranks(1, 2, Some(2)), ms(10));
        site.run_for(s(10));
    }
    assert_eq!(sizes(&site), [2]);
    assert!(site.run_until(s(20), |site| site.batch.open().count() == 0));
}

#[test]
fn an_mpi_task_that_waits_behind_a_long_one_gets_nodes_of_its_own() {
    let mut site = Site::with(spec(1, TEN_MINUTES));
    site.submit(ranks(2, 2, Some(2)), s(300));
    site.finish_within(s(350));
    assert_eq!(sizes(&site), [2, 2]);
}

#[test]
fn an_idle_allocation_makes_way_for_a_wider_one() {
    let mut site = Site::with(Spec { max_nodes: 2, idle_timeout: TEN_MINUTES, ..spec(4, TEN_MINUTES) });
    site.submit(ranks(1, 8, None), s(10));
    site.finish_within(s(60));
    assert_eq!(sizes(&site), [1, 2]);
}
