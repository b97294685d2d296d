//! Every batch system, played by stand-in commands in a temporary folder.

mod commands;
mod condor;
mod detection;
mod features;
mod flux;
mod grid_engine;
mod hosts;
mod lsf;
mod pbs;
mod power;
mod site;
mod slurm;
mod slurm_steps;
mod submit;
