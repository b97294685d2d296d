#!/bin/bash
#SBATCH --nodes 2
#SBATCH --exclusive
#SBATCH --time 10:00

# `berth run` finds the allocation's nodes and its end by itself, and starts only tasks that have their
# --time-request left. If time runs out it exits with 4: submit this script again, and --dir makes it go on.
berth run --dir slurm-state --array 1-40 --time-request 30s \
    --stdout 'slurm-results/{task}.txt' --shell "echo task {task} ran on \$(hostname)"
