use berth_batch::detect;
use nix::sys::signal::Signal;

use crate::site::*;

fn found(variables: &[(&str, &str)]) -> Vec<String> {
    detect(&Site::new(variables).variables)
        .iter()
        .map(|job| format!("{} {}", job.system.name(), job.id))
        .collect()
}

#[test]
fn each_system_is_found_by_its_variables() {
    assert_eq!(found(&[("SLURM_JOB_ID", "7")]), ["slurm 7"]);
    assert_eq!(found(&[("SLURM_JOBID", "7")]), ["slurm 7"]);
    assert_eq!(found(&[("PBS_JOBID", "7[2].head")]), ["pbs 7[2].head"]);
    assert_eq!(found(&[("LSB_JOBID", "7"), ("LSB_JOBINDEX", "0")]), ["lsf 7"]);
    assert_eq!(found(&[("LSB_JOBID", "7"), ("LSB_JOBINDEX", "2")]), ["lsf 7[2]"]);
    assert_eq!(found(&[("LSB_BATCH_JID", "7")]), ["lsf 7"]);
    assert_eq!(found(&[("JOB_ID", "7"), ("SGE_TASK_ID", "undefined")]), ["sge 7"]);
    assert_eq!(found(&[("JOB_ID", "7"), ("SGE_TASK_ID", "2")]), ["sge 7.2"]);
    assert_eq!(found(&[("JOB_ID", "7"), ("SGE_ROOT", "/sge")]), ["sge 7"]);
    assert_eq!(found(&[("FLUX_URI", "local:///f"), ("FLUX_JOB_ID", "ƒD2e73NP")]), ["flux ƒD2e73NP"]);
}

#[test]
fn half_a_sign_is_no_allocation() {
    for variable in [("JOB_ID", "7"), ("SGE_ROOT", "/sge"), ("SLURM_JOB_ID", ""), ("SLURM_CONF", "/s")] {
        assert_eq!(found(&[variable]), [""; 0]);
    }
}

#[test]
fn the_innermost_system_comes_first() {
    let nested = [("JOBFEATURES", "/none"), ("SLURM_JOB_ID", "7"), ("FLUX_URI", "local:///f")];
    assert_eq!(found(&nested), ["flux instance", "slurm 7", "mjf unknown"]);
}

#[test]
fn each_system_names_its_first_end_signal() {
    for (variable, signal) in [
        ("SLURM_JOB_ID", Signal::SIGTERM),
        ("PBS_JOBID", Signal::SIGTERM),
        ("LSB_JOBID", Signal::SIGUSR2),
        ("SGE_ROOT", Signal::SIGUSR1),
        ("FLUX_URI", Signal::SIGALRM),
    ] {
        assert_eq!(Site::new(&[(variable, "7"), ("JOB_ID", "7")]).job().end_signals()[0], signal);
    }
}

#[test]
fn debug_output_keeps_the_variables_to_itself() {
    let site = Site::new(&[("SLURM_JOB_ID", "7"), ("TOKEN", "secret")]);
    assert!(!format!("{:?}", site.job()).contains("secret"));
}
