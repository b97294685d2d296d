#!/bin/bash
# Three MPI tasks of two ranks each. Berth chooses their cores and starts the launcher, so there is no mpirun here.
set -eu

mpicc -o hello "$(dirname "$0")/hello.c"
berth run --array 1-3 --ranks 2 --keep-order -- ./hello '{task}'
