#!/bin/bash
# alloc.sh SYSTEM PART: the same scenarios on a real Slurm cluster of two nodes, which needs root,
# and on stand-ins for PBS.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

system=$1
options=(--lifetime 10m --poll 200ms --idle-timeout 1s)
mkdir bin wrappers
# A state folder whose name a careless script, or Slurm's own patterns, would garble.
export BERTH_DIR="$PWD/it's 100%j \$HOME"
case $system in
slurm)
    rig=$(dirname "$0")/../../../../rigs/slurm-cluster
    cluster=$(mktemp -d /tmp/berth-slurm.XXXXXX)
    take_down() { "$rig" down "$cluster"; rm -rf "$cluster"; }
    extra=('PartitionName=short Nodes=ALL MaxTime=5' 'PartitionName=urgent Nodes=ALL PriorityTier=2'
        PreemptType=preempt/partition_prio PreemptMode=CANCEL)
    SLURM_CLUSTER_EXTRA=$(printf '%s\n' "${extra[@]}") "$rig" up "$cluster" 2
    eval "$("$rig" env "$cluster")"
    submit=sbatch cancel=scancel right=--partition=main wrong=--partition=nowhere complaint='Invalid partition'
    jobs_left() { squeue -h -o %A; }
    close() { scontrol update PartitionName=main State=DOWN; }
    open() { scontrol update PartitionName=main State=UP; }
    ;;
pbs)
    for name in qsub qstat qselect qdel pbsdsh; do ln -s "$(dirname "$0")/pbs-stand-in.sh" "bin/$name"; done
    take_down() { rm -rf bin/jobs; }
    options+=(--topology 'core:2 pu:1')
    submit=qsub cancel=qdel right=-qworkq wrong=-qnowhere complaint='Unknown queue'
    jobs_left() { qselect; }
    close() { touch bin/closed; }
    open() { rm bin/closed; }
    ;;
esac
PATH=$PWD/wrappers:$PWD/bin:$PATH
finish() {
    (($? == 0)) || { berth alloc info all; tail -n 20 "$BERTH_DIR"/server.log "$BERTH_DIR"/allocations/*.log; } >&2 || true
    berth server stop 2>/dev/null || true
    take_down
}
trap finish EXIT

field() { grep -o "\"$1\":[^,}]*" | cut -d: -f2 | tr -d '"' | paste -sd,; }
queue() { berth alloc info --json | field "$1" || true; }
add() { berth alloc add "$system" "${options[@]}" "$@" -- "$right"; }
released() { await '[[ -z $(jobs_left) && $(queue running_nodes)$(queue pending_nodes) == 00 ]]'; }
crash() { kill -KILL "$(berth server status --json | field pid)"; }
restart() { await 'berth server start --detach 2>/dev/null'; }
gate='until [ -e go ]; do sleep 0.05; done'

berth server start --detach
case $2 in
work)
    code=0
    berth alloc add "$system" --lifetime 10m -- "$wrong" 2>error || code=$?
    same "$code $(grep -c "$complaint" error) $(berth alloc list --json)" '3 1 []'

    same "$(add --max-nodes 2 --setup 'echo up >> "set up"' --teardown "echo 'down' >> 'set up'" 2>said)" 1
    same "$(grep -c warning said)" 0
    berth submit --time-request 1h -- true
    await '[[ $(queue reason) == nothing_fits ]]'
    berth why | grep 'Queue 1 cannot run it: it needs about 1h00m, which --lifetime 10m00s does not leave'
    released
    same "$(queue allocation)" ''

    berth submit --array 1-12 --shell "echo {task} >> begun; $gate"
    await '[[ $(queue workers) == 1,1 && $(queue reason) == max_nodes ]]'
    berth why | grep -e '--max-nodes 2'
    touch go
    berth job wait last
    released
    same "$(sort -n begun | paste -sd,) $(sort 'set up' | paste -sd,)" "$(seq -s, 12) down,down,up,up"
    berth alloc log 1.1 | grep 'worker 1 started'

    berth submit --cores 1000 -- true
    berth why | grep "Queue 1 cannot run it: it asks for 1000 cores, but the queue's nodes have"
    close
    berth submit -- true
    await '[[ $(jobs_left) ]]'
    berth job cancel last
    released
    same "$(queue state) $(queue failures) $(queue reason)" 'active,ended,ended,cancelled 0 nothing_fits'

    # Slurm accepts a job that is too long for its partition, and never starts it.
    if [[ $system == slurm ]]; then
        berth alloc remove 1
        right=--partition=short
        add 2>&1 | grep 'more than the 0:05:00 that partition short allows'
        berth submit -- true
        await '[[ $(berth why) == *"PartitionTimeLimit: Slurm will not start it"* ]]'
    fi
    ;;
ranks)
    add --max-nodes 2
    berth submit --nodes 3 --launcher none -- true
    await '[[ $(queue reason) == nothing_fits ]]'
    berth why | grep 'it needs 3 nodes, but --max-nodes is 2'

    # The ranks outlast the idle timeout, and their allocation must not be taken for idle.
    berth submit --nodes 2 --array 1-2 --max-running 1 --launcher none --shell \
        'echo {task} $BERTH_RANK ${SLURMD_NODENAME:-n$((PBS_NODENUM + 1))} >> ranks; sleep 2'
    berth job wait last
    released
    same "$(queue nodes) $(queue workers) $(queue failures)" '2 2 0'
    same "$(cut -d' ' -f1,2 ranks | sort | paste -sd,)" '1 0,1 1,2 0,2 1'
    same "$(cut -d' ' -f1,3 ranks | sort | paste -sd,)" '1 n1,1 n2,2 n1,2 n2'
    ;;
faults)
    # The first real submission goes through, and the server dies before it hears of that.
    real=$(command -v "$submit")
    printf '#!/bin/bash\n%q "$@" || exit\nif rm crash 2>/dev/null; then kill -KILL $PPID; fi\n' "$real" >"wrappers/$submit"
    chmod +x "wrappers/$submit"
    # The job's script waits this long for the server.
    options=("${options[@]/#1s/1m}")
    add --max-nodes 1
    touch crash
    berth submit --array 1-6 --shell "echo {task} >> begun; $gate; echo {task} >> done" || true
    await '[[ ! -e crash ]] && ! berth server status &>/dev/null'
    first=$(jobs_left)
    restart
    await '[[ -e begun && $(queue batch_job) == "$first" && $(queue workers) == 1 ]]'
    same "$(jobs_left)" "$first"

    "$cancel" "$first"
    await '[[ $(queue workers) == 1,1 ]]'
    second=$(queue batch_job | cut -d, -f2)
    crash
    restart
    touch go
    berth job wait 1
    same "$(sort -n "done" | paste -sd,) $(queue batch_job) $(queue failures)" "1,2,3,4,5,6 $first,$second 0"
    berth alloc remove 1
    await '[[ -z $(jobs_left) && $(berth alloc list --json) == "[]" ]]'

    # Neither a pause nor a stopped server leaves an allocation behind.
    close
    add
    berth submit -- true
    await '[[ $(queue batch_job) == [0-9]* ]]'
    berth alloc pause last
    released
    berth alloc resume last
    await '[[ $(jobs_left) ]]'
    berth server stop
    await '[[ -z $(jobs_left) ]]'
    open
    berth server start --detach
    berth job wait last

    # Preemption is a normal end, after which the task runs again although it has no retries.
    if [[ $system == slurm ]]; then
        rm go
        berth submit --shell "echo >> preempted; $gate"
        await '[[ -e preempted && $(queue reason) == no_work ]]'
        srun --partition=urgent --nodes=2 --exclusive true
        await '[[ $(lines preempted) == 2 && $(queue state) == *,preempted,* ]]'
        touch go
        berth job wait last
        same "$(queue failures)" 0
    fi
    ;;
esac
echo passed
