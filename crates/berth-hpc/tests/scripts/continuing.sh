#!/bin/bash
# Continued tasks and --resubmit on a real Slurm cluster of two nodes. Needs root.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

start_cluster 2
all_ended() { await '[[ -z $(squeue -h) ]]'; }
jobs_so_far() { squeue -h --states=all | wc -l; }

case $1 in
ranks)
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 TMPDIR=$PWD
    # rank SLOW IDLE CODE. One rank takes its time over the checkpoint, and one may end before any warning.
    cat >rank <<'END'
#!/bin/bash
checkpoint() {
    if [[ $BERTH_RANK == "$1" ]]; then sleep 1; echo checkpoint >>trace; exit "$2"; fi
    exit 0
}
trap "checkpoint $1 $3" USR1
while [[ $BERTH_CONTINUES == 0 && $BERTH_RANK != "$2" ]]; do sleep 0.05; done
END
    chmod +x rank
    cat >cases <<'END'
one() {
    mkdir "$1"; cd "$1"
    berth run --dir d --ranks 2 --nodes 2 --launcher "$2" $3 --time-limit 12s --warn USR1@6s \
        --then 'echo then $BERTH_CONTINUES >> trace' -- ../rank $4
    echo "$1 $? $(paste -sd, trace)" >>../results; cd ..
}
one 1 none --resumable '0 - 0'
one 2 none --resumable '1 0 0'
one 3 none --continue-code=85 '1 - 85'
one 4 openmpi --resumable '0 - 0'
one 5 hydra --resumable '1 - 0'
one 6 srun --resumable '0 - 3'
one 7 srun --continue-code=85 '1 - 85'
END
    job -N2 --exclusive -- 'bash cases'
    for count in {1..7}; do await "[[ \$(lines results) -ge $count ]]"; done
    same "$(cat results)" "$(printf '%s 0 checkpoint,then 1\n' {1..7})"
    ;;
resubmit)
    mkdir 'a folder'
    cat >script <<'END'
#!/bin/bash
#SBATCH --time 3 --nodes 1
scontrol show job "$SLURM_JOB_ID" | tr ' ' '\n' |
    grep -E '^(JobName|Account|TimeLimit|Partition|Num[A-Z].*|MinMem.*|TresPerNode|OverSubscribe|Comment)=' >"asked-$SLURM_JOB_ID"
echo "$# [$1] [$2] $KEPT ${LEAKED:-} ${SLURM_LEAKED:-} ${BERTH_LEAKED:-} $(squeue -h -t running,completing | wc -l)"
export LEAKED=1 SLURM_LEAKED=1 BERTH_LEAKED=1
for _ in 1 2; do
    berth run --dir d --resubmit 2 --lifetime 1h --continue-code 85 --shell 'exit 85'
    echo "code $?"
done
END
    KEPT=yes sbatch -t 5 -N2 --ntasks-per-node 1 --mem 50M --gres gpu:1 -A physics -J 'my job' --comment hello \
        -D 'a folder' -o 'out-%j' -e errors "$PWD/script" 'two words' ''
    rm script
    all_ended
    cd 'a folder'
    for id in 1 2 3; do
        same "$(cat "out-$id")" $'2 [two words] [] yes    1\ncode 4\ncode 4'
        same "$(cat "asked-$id")" "$(cat asked-1)"
    done
    grep -qx TimeLimit=00:05:00 asked-3
    same "$(jobs_so_far)" 3
    grep -q 'submitted the job script again as job 2 (1 of at most 2)' errors
    grep -q 'submitted again already, as job 2' errors
    grep -q -- '--resubmit 2 has been used up' errors
    cd ..

    job -- 'berth run --dir idle --resubmit 5 --lifetime 1m --time-request 1h -- true'
    exits 4
    grep -q 'not submitted again: no task has succeeded or been continued' "slurm-$id.out"
    job -a 1 -- 'berth run --dir array --resubmit 5 -- true'
    exits 0
    grep -q 'will submit nothing: this job is part of an array' "slurm-${id}_1.out"

    # Slurm sends TERM as it does when time is up.
    waits='--resumable --shell "[ \$BERTH_CONTINUES = 1 ] || { touch started; sleep 1000; }"'
    job -t 5 -- "berth run --dir cancelled --resubmit 5 $waits"
    await '[[ -e started ]]'
    scancel "$id"
    exits 4
    grep -q 'not submitted again: the job was cancelled' "slurm-$id.out"
    all_ended
    same "$(jobs_so_far)" 6

    # Here the script's shell dies of the TERM, and Slurm removes the script.
    rm started
    id=$(sbatch --parsable -t 5 --wrap "berth run --dir late --resubmit 5 --lifetime 1h $waits; true")
    await '[[ -e started ]]'
    scontrol update "JobId=$id" EndTime=now+2
    await "grep -q 'submitted the job script again as job $((id + 1))' slurm-$id.out"
    await "[[ -e slurm-$((id + 1)).out ]]"
    all_ended
    same "$(berth job info 1 --dir late --json | jq .counts.succeeded)" 1
    ;;
esac
echo passed
