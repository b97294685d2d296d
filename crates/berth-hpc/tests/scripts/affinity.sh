#!/bin/bash
# `berth affinity` under real launchers. Needs root, and a network namespace of its own.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo
# Open MPI names its folder by its pid, which is the same in every test's namespace.
export TMPDIR=$PWD
each=(berth affinity --each-rank --json)
echo 'echo >> up; until [ -e go ]; do sleep 0.05; done' >hold

# Turns the JSON into a line such as `n1 0=0 1=0,1`: each host, and its ranks with their CPUs.
places() {
    grep -oE '"host":"[^"]*"|"rank":[0-9]+,"local_rank":[0-9]+,"label":(null|"[^"]*"),"cpus":\[[0-9,]*' |
        sed -E 's/^"host":"(.*)"/\1/; s/^"rank":([0-9]+).*\[/\1=/' | paste -sd' '
}

# looked_at LAUNCHER...: starts two ranks that wait, and prints what --pid says of the launcher.
looked_at() {
    rm -f up go
    "$@" sh hold >&2 &
    await '(($(lines up) == 2))'
    berth affinity --json --pid $! | places
    touch go
    wait $!
}

case $1 in
local)
    printf 'rank 0=localhost slot=1\nrank 1=localhost slot=0\n' >reversed
    open_mpi=(mpirun.openmpi -n 2 --use-hwthread-cpus --mca rmaps_rank_file_physical 1 -rf reversed)
    hydra=(mpiexec.mpich -n 2 -bind-to 'user:0,0+1')
    same "$("${open_mpi[@]}" "${each[@]}" | places)" "localhost 0=1 1=0"
    same "$("${hydra[@]}" "${each[@]}" | places)" "localhost 0=0 1=0,1"
    same "$(looked_at "${open_mpi[@]}")" "localhost 0=1 1=0"
    same "$(looked_at "${hydra[@]}")" "localhost 0=0 1=0,1"

    # One map, in which what the launcher itself may not use is not ours.
    taskset -c 0 mpiexec.mpich -n 2 berth affinity --each-rank --columns 10000 >map
    same "$(grep -c '^Host 0 \[localhost\] ranks 0 - 1$' map) $(grep -c '~.* Lrank [01]$' map)" "1 2"

    # Launches of one size at once, each of which asks twice.
    launches=()
    for cpu in 0 1; do
        mpiexec.mpich -n 3 taskset -c $cpu sh -c "${each[*]}; ${each[*]}" >"twice$cpu" &
        launches+=($!)
    done
    for cpu in 0 1; do
        wait "${launches[cpu]}"
        same "$(places <"twice$cpu")" "localhost 0=$cpu 1=$cpu 2=$cpu localhost 0=$cpu 1=$cpu 2=$cpu"
    done

    # Hydra's ranks have the variables of the Open MPI rank that started them.
    same "$(mpirun.openmpi -n 1 --bind-to none "${hydra[@]}" "${each[@]}" | places)" "localhost 0=0 1=0,1"

    if mpiexec.mpich -n 1 "${each[@]}" --timeout 1s : -n 2 true >/dev/null 2>said; then fail "it missed nobody"; fi
    grep -q 'ranks 1-2 did not answer' said
    ;;
slurm)
    rig=$(dirname "$0")/../../../../rigs/slurm-cluster
    cluster=$(mktemp -d /tmp/berth-slurm.XXXXXX)
    trap '"$rig" down "$cluster"; rm -rf "$cluster"' EXIT
    "$rig" up "$cluster" 2
    eval "$("$rig" env "$cluster")"

    four=(srun -N2 -n4 --exclusive '--cpu-bind=map_cpu:1,0')
    same "$("${four[@]}" -m cyclic "${each[@]}" | places)" "n1 0=1 2=0 n2 1=1 3=0"
    same "$("${four[@]}" berth affinity --each-rank | sed -n 1p)" "Hosts 0-1 [n1..n2] (2 alike) ranks 0 - 1, then +2 per host"
    same "$(looked_at srun -N1 -n2 --exclusive --cpu-bind=map_cpu:1,0)" "localhost 0=1 1=0"

    # These start their daemons with srun, so each rank also has the SLURM_PROCID of its node.
    for mpi in 'mpirun.openmpi --bind-to none' 'mpiexec.mpich -ppn 2'; do
        read -ra launcher <<<"$mpi"
        salloc -N2 -n4 "${launcher[@]}" -n 4 taskset -c 1 "${each[@]}" >map
        same "$(places <map)" "n1 0=1 1=1 n2 2=1 3=1"
    done
    # And here srun's ranks have the variables of Hydra's.
    same "$(mpiexec.mpich -n 1 "${four[@]}" "${each[@]}" | places)" "n1 0=1 1=0 n2 2=1 3=0"
    ;;
esac
same "$(ls .berth)" ""
echo passed
