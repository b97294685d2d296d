#!/bin/bash
# Real MPI programs under real launchers. Needs root, and a network namespace of its own.
# `mpi.sh crash` takes a launcher as its second argument; the default is srun.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

build_probes

# as_placed JOB RANKS: the ranks formed one world, and each had the host and the mask of its record.
as_placed() {
    local recorded
    recorded=$(berth task info "$1" --json | grep -o '"rank":[0-9]*,"host":"[^"]*","cpus":[^]]*]' | sort)
    same "$(wc -l <<<"$recorded")" "$2"
    same "$(berth log "$1" | sort)" "$(while read -r place; do echo "$2 $(($2 * ($2 - 1) / 2)) $place"; done <<<"$recorded")"
}
stuck() {
    { berth why last; berth log last --stderr; berth worker list; ps -eo pid,stat,args f; } >&2 || true
    fail "the last job did not end as it should"
}
# works RANKS OPTIONS...
works() {
    timeout 60 berth submit --wait --ranks "$@" >/dev/null || stuck
    as_placed last "$1"
}
# holding RANKS OPTIONS...: starts a task that waits for the file `go`, and sets $job.
holding() {
    local ranks=$1
    job=$(berth submit --ranks "$@" go)
    await '(($(berth log "$job" | wc -l) == '"$ranks))"
}
probes() { pgrep -cx 'openmpi|mpich' || true; }
info() { berth task info "$1" --json | field "$2"; }

# cancelled RANKS OPTIONS...
cancelled() {
    holding "$@"
    same "$(probes)" "$1"
    berth affinity "$job" | grep -q 'All is as planned'
    berth job cancel "$job"
    timeout 60 berth job wait "$job" >/dev/null 2>&1 || (($? == 1)) || stuck
    same "$(info "$job" state) $(probes)" "cancelled 0"
}

# in_slurm NODES WORKER_OPTIONS...
in_slurm() {
    start_cluster "$1"
    sbatch "-N$1" --exclusive --no-kill --wrap "berth worker start --all-nodes ${*:2}"
    berth worker wait "$1"
}

berth server start --detach
case $1 in
local)
    berth worker start --detach --use-cpus 0-1 --smt
    for mpi in openmpi:openmpi mpich:hydra; do
        how=(--launcher "${mpi#*:}" -- "./${mpi%:*}")
        works 2 "${how[@]}"
        works 4 --cores 0.5 "${how[@]}"
        cancelled 2 "${how[@]}"

        # Left to themselves, both launchers would bind to the first core.
        holding 1 "${how[@]}"
        first=$job
        holding 1 "${how[@]}"
        as_placed "$first" 1
        as_placed "$job" 1
        [[ $(berth log "$first") != "$(berth log "$job")" ]] || fail "two tasks share a core"
        berth job cancel "$first" "$job"

        # An argument for a launcher asks for the one that belongs to the program.
        works 2 --launcher-arg=-wdir --launcher-arg="$PWD" -- "./${mpi%:*}"
        same "$(info last launcher)" "${mpi#*:}"
    done

    # A user's own binding is respected, and seen.
    holding 2 --launcher-arg=-bind-to --launcher-arg=user:1,0 -- ./mpich
    [[ $(berth task info "$job") == *'your -bind-to decides'* ]]
    same "$(berth log "$job" | sort | grep -o '\[.*' | paste -sd' ')" "[1] [0]"
    [[ $(berth affinity "$job") == *'Not as planned'* ]]
    ;;
slurm)
    in_slurm 2
    for launcher in openmpi:openmpi hydra:mpich srun:openmpi srun:mpich; do
        how=(--launcher "${launcher%:*}" -- "./${launcher#*:}")
        works 2 --nodes 1 "${how[@]}"
        works 3 --nodes 2 "${how[@]}"
        same "$(info last host | sort -u | paste -sd,)" n1,n2
        cancelled 4 "${how[@]}"
    done

    # A plain task holds a core of one node, so the two nodes need different masks.
    berth submit --shell 'touch held; sleep 1000'
    await '[[ -e held ]]'
    works 2 --nodes 2 --launcher-arg=--quiet -- ./openmpi
    same "$(info last launcher)" srun
    # The workers are a step themselves, which must not block a task's own.
    berth submit --wait -- srun -N2 -n2 hostname
    same "$(berth log last | sort | paste -sd,)" n1,n2
    ;;
crash)
    in_slurm 3 --reconnect 5s
    holding 4 --launcher "${2:-srun}" -- ./mpich
    lost=$(info "$job" host | sort -u | grep -v n1 | tail -n 1)
    kill -KILL "$(cat "$cluster/$lost.pid")"
    await '[[ $(berth task info "$job" --json) == *\"attempts\":2* ]] && (($(berth log "$job" | wc -l) == 4))'
    same "$(probes)" 4
    touch go
    berth job wait "$job"
    as_placed "$job" 4
    ;;
esac
echo passed
