#!/bin/bash
#SBATCH --nodes 2
#SBATCH --exclusive
#SBATCH --time 10:00
set -e

# These two lines are all that a script for HyperQueue needs.
berth setup hq bin
PATH=$PWD/bin:$PATH

export HQ_SERVER_DIR=$PWD/hq-server-$SLURM_JOB_ID
hq server start &
until hq job list &>/dev/null; do sleep 0.1; done

srun --overlap --cpu-bind=none --mpi=none --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    hq worker start --manager slurm --idle-timeout 5m --on-server-lost finish-running --cpus="$SLURM_CPUS_ON_NODE" &
hq worker wait "$SLURM_JOB_NUM_NODES"

hq submit --array=1-40 --time-request 30s sh -c "echo task \$HQ_TASK_ID ran on \$(hostname)"
hq job wait all
hq worker stop all
hq server stop
wait
