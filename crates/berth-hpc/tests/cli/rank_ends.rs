//! How tasks with ranks fail, and how they are ended.

use nix::sys::signal::Signal;

use crate::isolated::with_mpi_and_slurm;
use crate::support::*;

#[test]
fn under_every_launcher_a_handlers_child_has_its_grace_though_another_rank_fails() {
    with_mpi_and_slurm("rank-ends.sh grace");
}

#[test]
fn a_ranks_exit_code_is_recorded_and_not_its_launchers() {
    with_mpi_and_slurm("rank-ends.sh codes");
}

#[test]
fn a_child_that_a_ranks_term_handler_starts_gets_no_term() {
    let sh = Shell::new();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.write(
        "saves",
        "trap 'sleep 2; echo $? >> saved; exit 1' TERM; echo >> up; while :; do sleep 0.1; done",
    );
    sh.out("berth submit --launcher none --ranks 2 --grace 100s -- sh saves");
    sh.await_lines("up", 2);
    sh.out("berth job cancel 1");
    assert_eq!(sh.await_lines("saved", 2), ["0", "0"]);
}

#[test]
fn a_launcher_that_has_failed_to_answer_is_asked_again() {
    let sh = Shell::new();
    sh.write("srun.sh", "#!/bin/sh\n[ $1 = --mpi=list ] || exec echo \"$@\"\ncat $0.answer\n");
    sh.write("mpiexec.sh", "#!/bin/sh\ncat $0.answer\n");
    sh.out("install srun.sh srun; install mpiexec.sh mpiexec");
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    let submit =
        |options| sh.run(&format!("PATH=$PWD:$PATH berth submit --wait --ranks 2 {options} -- true"));

    submit("--launcher-command mpiexec").exits(1);
    assert!(sh.tasks(1, "error")[0].as_str().unwrap().contains("cannot tell what kind"));
    sh.write("mpiexec.answer", "HYDRA build details:");
    submit("--launcher-command mpiexec").exits(0);

    // Without --mpi, each rank would run alone and succeed.
    submit("--launcher srun").exits(1);
    assert!(sh.tasks(3, "error")[0].as_str().unwrap().contains("`srun --mpi=list` has failed"));
    sh.write("srun.answer", "none\npmi2\n");
    submit("--launcher srun").exits(0);
    assert!(sh.out("berth log 4").contains(" --mpi=pmi2 "));
}

#[test]
fn a_gang_that_never_starts_leaves_its_output_file_as_it_was() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.write("out", "old\n").out("mkdir seats");
    let workers =
        [(); 2].map(|()| sh.start(&format!("env TMPDIR=$PWD/seats berth worker start {FOUR}")).ready());
    let seats = || std::fs::read_dir(sh.path("seats")).unwrap().count();
    let submit = "berth submit --launcher none --nodes 2 --ranks 2 --stdout out";
    // Either may lead.
    for worker in &workers {
        signal(worker.inner(), Signal::SIGSTOP);
        sh.out(&format!("{submit} -- echo new"));
        until("the other has taken its seat", || seats() == 1);
        sh.out("berth job cancel last");
        until("it has left its seat", || seats() == 0);
        signal(worker.inner(), Signal::SIGCONT);
        // Both have caught up once they have run another.
        sh.out("berth submit --wait --launcher none --nodes 2 --ranks 2 -- true");
        until("no seat is left", || seats() == 0);
        assert_eq!(sh.lines("out"), ["old"]);
    }
    sh.out(&format!("{submit} --wait -- echo new"));
    assert_eq!(sh.lines("out"), ["new", "new"]);
}
