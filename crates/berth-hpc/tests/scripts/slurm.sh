#!/bin/bash
# A real Slurm cluster of two nodes, each with two fake GPUs. Needs root.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

start_cluster 2

# A task that waits until both nodes have run one.
meet='hostname >> hosts; until [ $(sort -u hosts | wc -l) = 2 ]; do sleep 0.05; done'

case $1 in
places)
    job -N2 -t 5 -- "berth timeleft --json > left; berth run --array 1-8 --shell '$meet; echo {task}' > out"
    exits 0
    same "$(sort out | paste -sd,) $(field system <left) $(field limit <left)" "1,2,3,4,5,6,7,8 slurm known"
    (($(field wall_left_s <left) > 240 && $(field wall_left_s <left) <= 300))
    grep -q 'with --dir DIR' "slurm-$id.out"

    job -N1 -t 0 -- 'berth timeleft --seconds > left; srun -n1 berth run -- true'
    exits 0
    same "$(cat left)" unlimited
    job -N2 -- 'berth run --gpus 3 -- true'
    exits 2
    rm hosts
    salloc -N2 berth run --array 1-4 --shell "$meet"

    # Another job holds a core and a GPU of n1, so ours gets different ones on the two nodes.
    sbatch -w n1 -c1 --gres=gpu:1 --wrap 'touch held; sleep 1000'
    await '[[ -e held ]]'
    echo 'echo $(hostname) $(awk "/Cpus_allowed_list/ {print \$2}" /proc/self/status) $CUDA_VISIBLE_DEVICES' >where
    rm hosts
    job -N2 --ntasks-per-node=1 -c1 --gres=gpu:1 -- "srun sh where > given; berth run --array 1-8 --gpus 1 --shell '$meet; sh where' > used"
    exits 0
    same "$(sort -u used)" "$(sort given)"
    same "$(cut -d' ' -f3 given | sort | paste -sd,)" 0,1

    rm hosts
    berth server start --detach
    job -N2 -- 'berth worker start --all-nodes'
    berth submit --wait --array 1-4 --shell "$meet"
    berth server stop
    exits 0
    ;;
nest)
    # Another job holds a core and a GPU of n1, so the child gets different ones on the two nodes.
    sbatch -w n1 -c1 --gres=gpu:1 --wrap 'touch held; sleep 1000'
    await '[[ -e held ]]'
    echo 'echo $(hostname) $(awk "/Cpus_allowed_list/ {print \$2}" /proc/self/status) $CUDA_VISIBLE_DEVICES' >where
    cat >child <<CHILD
set -e
berth submit --wait --array 1-4 --gpus 1 --shell '$meet; sh where'
berth log > used
berth submit --wait --ranks 2 --gpus 1 --launcher srun -- sh where
berth log > ranks
(berth ids 0 gpu 0; berth ids 1 gpu 0) > mapped
CHILD
    job -N2 --ntasks-per-node=1 -c1 --gres=gpu:1 -- "srun sh where > given; berth run --nest --nodes 2 --gpus 1 -- sh child"
    exits 0
    same "$(sort -u used)" "$(sort given)"
    same "$(sort ranks)" "$(sort given)"
    same "$(sort mapped | paste -sd,) $(cut -d' ' -f3 given | sort | paste -sd,)" "0,1 0,1"

    # A resource set that names one of the two nodes.
    echo '{"version": 1, "execution": {"R_lite": [{"rank": "7", "children": {"core": "0"}}], "nodelist": ["n2"]}}' >R.json
    job -N2 --ntasks-per-node=1 -c1 -- "berth run --resource-set R.json --array 1-4 --shell 'echo \$(hostname) \$(berth ids 0 rank 0)' > out"
    exits 0
    same "$(sort -u out)" "n2 7"
    ;;
limits)
    # Until the file `go` is there, tasks 3 and 4 outlast any allocation.
    run="berth run --dir state --array 1-6 --shell 'echo {task} >> begun; case {task} in 3|4) [ -e go ] || sleep 1000; esac'"
    deadlines() { berth worker list --dir state --json | field deadline | sort -u; }
    job -N2 -t 1 -- "$run"
    await 'grep -qx 3 begun && grep -qx 4 begun'
    scontrol update JobId="$id" EndTime=now+20
    await '[[ $(deadlines) == "$(SLURM_TIME_FORMAT=%s squeue -h -j "$id" -o %e)" ]]'
    exits 4
    same "$(berth task list 1 --dir state --json | field outcome | grep -c cut_off)" 2

    # Slurm's own signal reaches the run, its launcher, the workers and the tasks all at once.
    job -N1 -t 5 -- "$run"
    await '(($(grep -cx 3 begun) == 2))'
    scancel "$id"
    exits 4
    same "$(berth task info 1.3 --dir state --json | field outcome | sort -u)" cut_off

    # Nor has a task succeeded that answers that signal with exit code 0.
    job -N2 -t 5 -- "berth run --dir polite --array 1-2 --shell 'trap \"exit 0\" TERM; echo >> polite.up; sleep 1000 & wait'"
    await '(($(lines polite.up) == 2))'
    scancel "$id"
    exits 4
    same "$(berth task list 1 --dir polite --json | field state | sort -u)" waiting

    touch go
    job -N2 -t 5 -- "$run"
    exits 0
    same "$(grep -cx '[1256]' begun)" 4

    # An extension is noticed too.
    job -N1 -t 1 -- "berth run --dir longer --shell 'touch up; until [ -e enough ]; do sleep 0.1; done'"
    await '[[ -e up ]]'
    scontrol update JobId="$id" TimeLimit=60
    # A task may start before its worker has reported any deadline.
    await 'end=$(berth worker list --dir longer --json | field deadline); [[ $end != null ]] && ((end > $(date +%s) + 3000))'
    touch enough
    exits 0
    ;;
sick)
    # What a task has printed on the sick node is not in the run's output, since the task ran again.
    task='echo {task}; if [ $(hostname) = n2 ]; then touch failed; exit 1; fi; until [ -e failed ]; do sleep 0.05; done; sleep 0.02'
    job -N2 -- "berth run --keep-order --array 1-300 --shell '$task' > out"
    exits 0
    same "$(cat out)" "$(seq 300)"
    grep -q 'on n2 gets no more tasks' "slurm-$id.out"
    ;;
crash)
    job -N2 --no-kill -- "berth run --dir state --reconnect 5s --array 1-6 --shell '$meet; [ \$(hostname) = n1 ] || sleep 1000; echo {task}' > out"
    await '[[ $(sort -u hosts | wc -l) == 2 ]]'
    kill -KILL "$(cat "$cluster/n2.pid")"
    exits 0
    same "$(sort out | paste -sd,)" 1,2,3,4,5,6
    ;;
esac
echo passed
