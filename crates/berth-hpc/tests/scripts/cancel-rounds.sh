#!/bin/bash
# Starts and cancels MPI tasks with every CPU busy, and prints how long the cancels took. It is too
# slow for CI. Run it as root in an empty folder, with berth in PATH:
#
#   rigs/slurm-cluster isolate unshare --mount --pid --mount-proc --kill-child bash cancel-rounds.sh 300
#
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

build_probes
start_cluster 2
berth server start --detach
sbatch -N2 -c2 --wrap 'berth worker start --all-nodes'
berth worker wait 2
for _ in $(seq "$(nproc)"); do while [[ -e $cluster ]]; do :; done & done

ways=({openmpi:openmpi,hydra:mpich,srun:openmpi,srun:mpich}:{1,2})
for ((round = 0; round < $1; round++)); do
    IFS=: read -r launcher program nodes <<<"${ways[round % ${#ways[@]}]}"
    job=$(berth submit --launcher "$launcher" --ranks 2 --nodes "$nodes" --grace 100s -- "./$program" never)
    # Two of three are cancelled at some point of their start.
    if ((round % 3)); then sleep "0.$((RANDOM % 6))$((RANDOM % 10))"; else await '(($(berth log "$job" | wc -l) == 2))'; fi
    before=${EPOCHREALTIME/./}
    berth job cancel "$job" >/dev/null 2>&1
    timeout 200 berth job wait "$job" >/dev/null 2>&1 || (($? == 1)) || fail "round $round hangs"
    echo "$launcher:$program $(((${EPOCHREALTIME/./} - before) / 1000))" >>cancels
    same "$(berth task list "$job" --json | field state) $(pgrep -cx 'openmpi|mpich')" "cancelled 0"
done
cut -d' ' -f1 cancels | sort -u | while read -r way; do
    grep "^$way " cancels | sort -k2n |
        awk '{ms[NR] = $2} END {print $1 ": " NR " cancels, median " ms[int((NR + 1) / 2)] " ms, slowest " ms[NR] " ms"}'
done
echo passed
