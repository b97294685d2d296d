#!/bin/bash
#SBATCH --nodes 2
#SBATCH --exclusive
#SBATCH --time 10:00

# One simulation that takes several allocations. Submit it once, in a copy of this folder and with `lmp` on the path:
#     sbatch job.sh [STEPS [OPTIONS OF BERTH RUN]]
# shellcheck disable=SC2016
berth run --dir state --resubmit 20 --resumable --warn USR1@15s --ranks 2 --nodes 2 --stdout lammps.out \
    --before 'rm -f stop' --then 'echo "done after $BERTH_CONTINUES continuations" > finished' "${@:2}" \
    -- ./simulate "${1:-2000000}"
