//! Ranks that Berth wires itself. The head of the script names the parts that are run by hand.

use crate::isolated::{MPI, as_root};

#[test]
fn real_libraries_form_one_world_and_end_rightly_without_a_launcher() {
    as_root(
        "both MPIs, Slurm with its PMI-2 library, and jq",
        &format!("{MPI} && command -v slurmctld && command -v jq && [ -e /usr/include/slurm/pmi2.h ]"),
        "builtin.sh usual",
    );
}
