#!/bin/bash
# Plays qsub, qstat, qselect, qdel or pbsdsh of a PBS without a job history, by the name of the link
# through which it is run. Jobs are folders beside the link, and run on this host. While a file
# `closed` is there, none starts.
set -euo pipefail
bin=$(dirname "$0")
jobs=$bin/jobs
mkdir -p "$jobs"

die() { echo "${0##*/}: $1" >&2; exit "${2:-1}"; }
directive() { sed -n "s/^#PBS $2\([^ ]*\)$/\1/p" "$1/script"; }
state() { cat "$jobs/$1/state" 2>/dev/null || echo F; }
set_state() { echo "$2" >"$jobs/$1/new"; mv "$jobs/$1/new" "$jobs/$1/state"; }
signal_session() { ps -o pid= -s "$2" | xargs -r kill "-$1" || true; }

# Waits for the job's turn, runs it in a session of its own, and notes its end.
mom() {
    local id=$1 job=$jobs/$1 after nodes
    after=$(directive "$job" '-W depend=afterany:')
    while [[ -e $bin/closed || $(state "$id") == H || ($after && $(state "$after") != F) ]]; do
        [[ ! -e $job/deleted && -e $job ]] || break
        sleep 0.05
    done
    if [[ ! -e $job/deleted ]]; then
        nodes=$(directive "$job" '-l select=')
        seq -f n%g "${nodes%%:*}" >"$job/nodes"
        date +%s >"$job/start"
        set_state "$id" R
        env -i --default-signal PATH="$PATH" HOME="$HOME" PBS_JOBID="$id" PBS_NODEFILE="$job/nodes" \
            PBS_ENVIRONMENT=PBS_BATCH setsid bash "$job/script" &
        local session=$! signalled=
        while kill -0 "$session"; do
            if [[ (-e $job/deleted || ! -e $job) && ! $signalled ]]; then
                signalled=yes
                signal_session TERM "$session"
            fi
            sleep 0.05
        done
        signal_session KILL "$session"
    fi
    set_state "$id" F
}

case ${0##*/} in
qsub)
    first=Q
    while getopts hq:A:l: option; do
        case $option in
        h) first=H ;;
        q) [[ $OPTARG == workq ]] || die 'Unknown queue' 170 ;;
        A | l) ;;
        *) exit 2 ;;
        esac
    done
    number=1
    until mkdir "$jobs/$number.pbs" 2>/dev/null; do ((number++)); done
    id=$number.pbs
    cp "${!OPTIND}" "$jobs/$id/script"
    set_state "$id" "$first"
    cd "$HOME"
    mom "$id" </dev/null &>/dev/null &
    echo "$id"
    ;;
qstat)
    [[ $1 == -f && $2 != -* ]] || die 'illegal option' 2
    code=0
    for id in "${@:2}"; do
        job=$jobs/$id now=$(state "$id")
        if [[ $now == F ]]; then
            echo "qstat: Unknown Job Id $id" >&2
            code=153
            continue
        fi
        echo "Job Id: $id"
        echo "    Job_Name = $(directive "$job" '-N ')"
        echo "    job_state = $now"
        echo "    Resource_List.walltime = $(directive "$job" '-l walltime=')"
        [[ $now != R ]] || echo "    stime = $(date -d "@$(cat "$job/start")" '+%a %b %e %T %Y')"
        echo
    done
    exit $code
    ;;
qselect)
    for job in "$jobs"/*.pbs; do
        id=${job##*/}
        if [[ $(state "$id") != F && ($# == 0 || $(directive "$job" '-N ') == "$2") ]]; then echo "$id"; fi
    done
    ;;
qdel)
    for id; do
        [[ $(state "$id") != F ]] || die "Unknown Job Id $id" 153
        touch "$jobs/$id/deleted"
    done
    ;;
pbsdsh)
    PBS_NODENUM=$2 PBS_TASKNUM=$(($2 + 2)) exec "${@:4}"
    ;;
esac
