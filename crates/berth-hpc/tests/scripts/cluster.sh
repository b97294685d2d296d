# shellcheck shell=bash source-path=SCRIPTDIR
# For scripts that use a real Slurm cluster, whose nodes each have two fake GPUs, or real MPI.
source "$(dirname "$0")/common.sh"

rig=$(dirname "$0")/../../../../rigs/slurm-cluster

# start_cluster NODES: sets $cluster to its folder. It ends with the script.
start_cluster() {
    cluster=$(mktemp -d /tmp/berth-slurm.XXXXXX)
    trap '(($? == 0)) || tail -n 20 slurm-*.out >&2; "$rig" down "$cluster"; rm -rf "$cluster"' EXIT
    "$rig" up "$cluster" "$1"
    eval "$("$rig" env "$cluster")"
    # These nodes share their folders, which real ones do not.
    export OMPI_MCA_btl=self,tcp
}

# job OPTIONS... -- SCRIPT: submits it and sets $id. Its exit code will be in the file `code`.
job() {
    rm -f code
    printf '#!/bin/bash\ntrap : TERM\n%s\necho $? > code.part; mv code.part code\n' "${*: -1}" >job.sh
    # shellcheck disable=SC2034
    id=$(sbatch --parsable "${@:1:$#-2}" job.sh)
}
exits() { await '[[ -e code ]]'; same "$(cat code)" "$1"; }
field() { grep -o "\"$1\":[^,}]*" | cut -d: -f2 | tr -d '"'; }

# Makes ./openmpi and ./mpich, and lets both run here.
build_probes() {
    local mpi
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TMPDIR=$PWD
    export OMPI_MCA_{oob,btl}_tcp_if_include=lo UCX_NET_DEVICES=lo
    for mpi in openmpi mpich; do "mpicc.$mpi" -o "$mpi" "$(dirname "$0")/../data/mpi-probe.c"; done
}

# numbers LIST: those of a list such as 0-2,7, one on a line.
numbers() {
    local range
    for range in ${1//,/ }; do seq "${range%-*}" "${range#*-}"; done
}
