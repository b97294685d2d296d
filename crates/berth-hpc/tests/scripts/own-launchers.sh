#!/bin/bash
# Tasks that run a launcher themselves stay in their places. Needs root, and a network namespace of its own.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

build_probes
cat >where <<'SCRIPT'
echo "$(hostname) $(awk '/Cpus_allowed_list/ {print $2}' /proc/self/status) $CUDA_VISIBLE_DEVICES" >>"$1.$BERTH_TASK"
shift
exec "$@"
SCRIPT

# stays RANKS PROGRAM LAUNCHER...: all $tasks run it at once, and each forms a world of so many ranks in its own place.
stays() {
    local task meet="echo >> up; until [ \$(wc -l < up) = $tasks ]; do sleep 0.05; done"
    echo "${*:3}" >&2
    rm -f up given.* used.*
    timeout 100 berth submit --wait --array "1-$tasks" --gpus 1 --shell "sh where given; $meet; ${*:3} sh where used ./$2" ||
        { berth log last --stderr >&2; fail "a task has failed"; }
    for task in $(seq "$tasks"); do
        same "$(lines "used.$task") $(sort -u "used.$task")" "$1 $(cat "given.$task")"
    done
    same "$(berth log last | cut -d' ' -f1 | uniq -c | xargs)" "$((tasks * $1)) $1"
}

by_mpirun() {
    stays 2 openmpi mpirun.openmpi -np 2
    stays 1 openmpi mpirun.openmpi
    stays 1 openmpi mpirun.openmpi -np 1 --bind-to core
    stays 1 openmpi mpirun.openmpi -np 1 --map-by core
    stays 2 mpich mpiexec.mpich -n 2
    stays 1 mpich mpiexec.mpich
}

berth server start --detach
case $1 in
local)
    tasks=2
    CUDA_VISIBLE_DEVICES=0,1 berth worker start --detach --use-cpus 0-1 --smt
    by_mpirun
    ;;
slurm)
    tasks=4
    start_cluster 2
    sbatch -N2 --ntasks-per-node=2 --gpus-per-task=1 --wrap 'berth worker start --all-nodes'
    berth worker wait 2
    by_mpirun
    stays 1 mpich srun --mpi=pmi2
    stays 2 mpich srun --mpi=pmi2 -n 2
    stays 2 openmpi srun --mpi=pmix -N1 -n2 --cpu-bind=cores
    stays 1 mpich srun --mpi=pmi2 --exclusive -n1 -c1 --gres=gpu:1

    # A step's processes are Slurm's children, and still end with their task.
    berth submit -- srun sh -c 'trap "" TERM; touch held; exec ./mpich never'
    await '[[ -e held ]]'
    berth job cancel last
    await '[[ $(berth task list last --json | field outcome) == cancelled ]]'
    await '! pgrep -x mpich >/dev/null'

    # One that names its nodes is left alone, and told so.
    berth submit --wait -- srun -N2 -n2 hostname
    [[ $(berth log last --stderr) == *'not kept to the task'* ]]
    ;;
esac
echo passed
