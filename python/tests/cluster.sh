#!/bin/bash
# What needs a real MPI or a real Slurm cluster. Needs root, and a network namespace of its own.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TMPDIR=$PWD
export OMPI_MCA_{oob,btl}_tcp_if_include=lo UCX_NET_DEVICES=lo

case $1 in
here) "${@:2}" ;;
login | sbatch | chain)
    rig=$root/rigs/slurm-cluster
    # Short, since it holds sockets.
    cluster=$(mktemp -d /tmp/berth-slurm.XXXXXX)
    trap '"$rig" down "$cluster" >&2; rm -rf "$cluster"; [[ $1 == login ]] || cat out' EXIT
    "$rig" up "$cluster" 2 >&2
    eval "$("$rig" env "$cluster")"
    # These nodes share their folders, which real ones do not.
    export OMPI_MCA_btl=self,tcp
    if [[ $1 == login ]]; then
        "${@:2}"
    elif [[ $1 == sbatch ]]; then
        sbatch --quiet --wait --output out "${@:2}"
    else
        # With all the jobs that it submits.
        sbatch --quiet --output out "${@:2}"
        while [[ $(squeue --noheader) ]]; do sleep 0.2; done
    fi
    ;;
esac
