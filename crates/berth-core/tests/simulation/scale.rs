//! What only shows with more workers than one round of scheduling or one commit takes.

use std::time::Instant;

use berth_core::job::{Outline, Plan};
use berth_core::protocol::*;
use berth_core::server::{OpenJob, Outgoing, Saved, Server, Session};
use berth_core::time::Epoch;
use berth_core::{JobId, LoanId, encode};

use crate::world::{World, job, machine, ms, profile, s, started, step};

const WORKERS: u64 = 600;

#[test]
fn every_worker_of_a_large_cluster_gets_work_before_the_first_tick() {
    let world = &mut World::new(1);
    (0..WORKERS).for_each(|_| _ = world.add_worker(1, 0, s(900)));
    world.run_for(ms(20));
    let id = world.submit(job(), vec![step(Plan::new(0..WORKERS), s(60), 0)]);
    assert!(world.run_until(ms(100), |world| started(world, id) as u64 == WORKERS));
}

#[test]
fn late_workers_empty_the_queues_of_a_large_cluster() {
    let world = &mut World::new(1);
    (0..WORKERS / 2).for_each(|_| _ = world.add_worker(1, 0, s(900)));
    world.run_for(ms(20));
    let id = world.submit(job(), vec![step(Plan::new(0..WORKERS), s(60), 0)]);
    world.run_for(ms(100));
    (0..WORKERS / 2).for_each(|_| _ = world.add_worker(1, 0, s(900)));
    assert!(world.run_until(s(3), |world| started(world, id) as u64 == WORKERS));
}

/// As after a restart of the server: every worker has a full window of output to deliver.
#[test]
fn a_crowd_of_reports_is_taken_in_turn_and_seldom_sent_again() {
    const CROWD: u64 = 100;
    const REPORTS: u64 = 8;
    const BYTES: usize = 256 << 10;
    let mut now = Instant::now();
    let mut server = Server::new(Saved::default(), Epoch { instant: now, unix_ms: 1 });
    for token in 0..CROWD {
        let profile = profile(&machine(1, 0), token, s(900));
        let hello = Hello { profile, worker: None, connection: 1, last_loan: LoanId(0), seats: Vec::new() };
        server.handle_message(Session(token), ToServer::Hello(Box::new(hello)), now);
    }
    let outline = Outline::of([&step(Plan::new(0..CROWD), s(60), 0)]).unwrap();
    server.add_job(&OpenJob::new(JobId(1), &job(), outline));

    let (mut tickets, mut acknowledged) = (vec![None; CROWD as usize], vec![0; CROWD as usize]);
    let (mut senders, mut sent, mut stored) = (Vec::new(), 0, 0);
    while acknowledged.iter().any(|report| *report < REPORTS) {
        now += ms(50);
        let commit = server.poll_commit(now).expect("the server has forgotten a worker");
        let bytes: usize = commit.output.iter().map(|output| output.bytes.len()).sum();
        assert!(bytes <= 5 << 20);
        stored += bytes;
        server.handle_committed();
        for (Session(worker), outgoing) in commit.messages {
            match outgoing {
                Outgoing::Loan(loan) => {
                    tickets[worker as usize] = Some(Ticket { loan: loan.id, index: loan.indexes.start });
                    senders.push(worker);
                }
                Outgoing::Message(ToWorker::Ack(report)) => acknowledged[worker as usize] = report,
                Outgoing::Message(ToWorker::Resend) => senders.push(worker),
                Outgoing::Message(_) => {}
            }
        }
        for worker in senders.drain(..) {
            let ticket = tickets[worker as usize].unwrap();
            for number in acknowledged[worker as usize] + 1..=REPORTS {
                let start =
                    Event::Started(ticket, Start { request: 0, unix_ms: 1, placement: Default::default() });
                let output = Event::Output(ticket, Stream::Stdout, vec![0; BYTES].into());
                let events = (number == 1).then_some(start).into_iter().chain([output]).collect();
                let (report, session) = (ToServer::Report(number, events), Session(worker));
                assert_eq!(ToServer::report_number(&encode(&report)), Some(number));
                if server.admits_report(session, number, BYTES) {
                    server.handle_message(session, report, now);
                }
                sent += 1;
            }
        }
    }
    assert_eq!(stored, (CROWD * REPORTS) as usize * BYTES);
    assert!(sent <= 2 * CROWD * REPORTS, "{sent} reports were sent");
    assert_eq!(ToServer::report_number(&encode(&ToServer::Ping(1))), None);
}
