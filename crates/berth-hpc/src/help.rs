//! The help of `run` and `submit`. They have some ninety options, so `--help` shows the common ones in 24 lines of 80 columns.

use clap::{ArgAction, Args};

use crate::error::{Result, SUCCESS};
use crate::show;

const RUN: &str = "\
Run a job to its end on this machine or allocation, with no set-up.
Usage: berth run [OPTIONS] (-- PROGRAM ARGS | --shell 'TEXT' | SCRIPT)

  berth run --each-line files.txt -- gzip -kf {}
  berth run --dir scan --sweep rate=1,2 --sweep seed=1-9 -- ./sim {rate} {seed}
  berth run --ranks 4 --cores 8 --gpus 1 -- ./mpi-app
";

const OF_RUN: &str = "  --dir DIR           keep the state there, so that a second run resumes";

const SUBMIT: &str = "\
Queue a job on the server and print its id.
Usage: berth submit [OPTIONS] (-- PROGRAM ARGS | --shell 'TEXT' | SCRIPT)

  berth submit --name mesh --ranks 4 --cores 8 --gpus 1 -- ./mpi-app
  berth submit --after mesh --array 1-100 --time-limit 10m -- ./sim {task}
  berth submit --wait --each-line files.txt -- gzip -kf {}
";

const OF_SUBMIT: &str = "  --wait              wait until the job has finished";

const COMMON: &str = "\
Make one task for each:
  --array 1-100       number, which is {task} in the command
  --each-line FILE    line, which is {}
  --sweep NAME=A,B    value, which is {NAME}; several sweeps multiply
  --table FILE        row of a CSV file, whose fields are {COLUMN}
Give each task:
  --cores N           cores of its own [default: 1]
  --gpus N            GPUs beside them; 0.5 shares one
  --mem 4G            memory
  --ranks N           MPI ranks; the three above are then for each rank
  --time-limit 10m    at most so long
  --retries N         more attempts if it fails
And:
  --dry-run           show the commands and their places, and start nothing";

#[derive(Args)]
#[command(disable_help_flag = true, next_help_heading = "Help")]
pub struct Help {
    /// Print the common options, with examples
    #[arg(long = "help", short = 'h')]
    pub is_wanted: bool,
    /// Print every option
    #[arg(long, action = ArgAction::Help)]
    help_all: Option<bool>,
}

pub fn print_for_run() -> Result<u8> {
    print(RUN, OF_RUN)
}

pub fn print_for_submit() -> Result<u8> {
    print(SUBMIT, OF_SUBMIT)
}

fn print(opening: &str, own: &str) -> Result<u8> {
    show::print(format!("{opening}\n{COMMON}\n{own}\n  --help-all          list every option"))
        .map(|()| SUCCESS)
}
