#!/bin/bash
# How tasks with ranks end under real launchers, on the two nodes of a Slurm job. Needs root.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

build_probes
case $1 in
grace)
    SLURM_CLUSTER_EXTRA=KillWait=1 start_cluster 2
    # Rank 0 fails at once. The other saves, by a child that takes longer than any launcher would allow.
    cat >saves <<'SCRIPT'
trap '[ $BERTH_RANK = 0 ] && exit 1; sleep 7; echo $? >> saved.$BERTH_JOB; exit 1' TERM
echo >> up
while :; do sleep 0.1; done
SCRIPT
    berth server start --detach
    sbatch -N2 -c2 --wrap 'berth worker start --all-nodes'
    berth worker wait 2
    jobs=()
    for launcher in none builtin srun openmpi hydra; do
        for nodes in 1 2; do
            jobs+=("$(berth submit --name "$launcher-$nodes" --launcher "$launcher" --ranks 2 --nodes "$nodes" --cores 0.125 --grace 50s -- sh saves)")
        done
    done
    await '(($(lines up) == 20))'
    berth job cancel "${jobs[@]}"
    for job in "${jobs[@]}"; do
        await '[[ $(berth task list "$job" --json | field outcome) == cancelled ]]'
        same "$job $(cat "saved.$job")" "$job 0"
    done
    ;;
codes)
    start_cluster 2
    for launcher in srun:10 openmpi:2 hydra:2; do
        count=${launcher#*:} launcher=${launcher%:*}
        job -N2 -c2 -- "berth run --dir by-$launcher --launcher $launcher --array 1-$count --ranks 4 --shell 'exit 7'"
        exits 1
        same "$launcher $(berth task list 1 --dir "by-$launcher" --json | field exit_code | uniq -c | xargs)" "$launcher $count 7"
    done
    # The others are then ended by srun, which reports the highest code.
    for rank in 0 3; do
        job -N2 -c2 -- "berth run --dir one$rank --launcher srun --array 1-3 --ranks 4 --shell '[ \$BERTH_RANK = $rank ] && exit 7; sleep 1000'"
        exits 1
        same "$(berth task list 1 --dir "one$rank" --json | field exit_code | uniq -c | xargs)" "3 7"
    done
    ;;
steps)
    SLURM_CLUSTER_EXTRA=MaxStepCount=4 start_cluster 2
    run='berth run --dir state --array 1-5 --ranks 4 --launcher srun --stderr err.{task} -- ./openmpi'
    states() { berth task list 1 --dir state --json | field state | sort | uniq -c | xargs; }
    # The workers are the first step.
    job -N2 -c2 -- "$run"
    exits 3
    same "$(states)" "3 succeeded 2 waiting"
    grep -q 'the allocation has used all that the site allows' "slurm-$id.out"
    job -N2 -c2 -- "$run"
    exits 0
    same "$(states)" "5 succeeded"

    # The advice that it gives holds.
    for launcher in openmpi:openmpi hydra:mpich; do
        job -N2 -c2 -- "berth run --array 1-6 --ranks 2 --nodes 1 --launcher ${launcher%:*} -- ./${launcher#*:}"
        exits 0
    done
    ;;
esac
echo passed
