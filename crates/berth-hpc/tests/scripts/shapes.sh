#!/bin/bash
# However a Slurm job asks for its cores and GPUs, tasks get exactly those. Needs root.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

# What Slurm shows of each rank's step stands in for a cgroup of devices, which this cluster lacks.
# No step can have all GPUs of nodes that have different numbers, so those shapes are `uneven`.
shapes=(
    '-N2 -c2 --hint=nomultithread'
    '-N2 -c2 --threads-per-core=1 --gres=gpu:1'
    '-N2 -c2 --partition=bound'
    '-N2 --ntasks-per-node=2 --gpus-per-task=1'
    '-N2 -n4 --gpus=4'
    '-N2 --exclusive'
    '-N2 -c2 --gres=gpu:2'
    '-N2 --gpus-per-node=2 --cpus-per-gpu=1'
    '-N2 --gpus=4 --ntasks-per-gpu=1'
    '-N2 -n3'
    '-N2 -n4 --distribution=cyclic --overcommit'
    '-N1 -n2 --gpus-per-task=1'
    '-N1 -c2 --hint=nomultithread --gres=gpu:2'
    '-N3 -w n[1-3] --gres=gpu:1'
    '-N2 -c2 --export=NONE --gres=gpu:2'
    '-N2 -c2 --array=7'
    'uneven -N2 -n4 --gpus=3'
    'uneven -N2 -n3 --gpus-per-task=1'
    'uneven -N3 --gpus=5'
    '-N1 -c2 --gres=gpu:1 : -N1 -n2 --gpus-per-task=1'
)

# granted: lines `HOST cpu ID` and `HOST gpu ID`, from Slurm's own record of the job.
granted() {
    local nodes ids gpus host id cpus
    # Slurm numbers CPUs in the order of the hardware.
    mapfile -t cpus < <(lscpu --parse=socket,core,cpu | grep -v '^#' | sort -t, -k1,1n -k2,2n -k3,3n | cut -d, -f3)
    while read -r nodes ids _ gpus; do
        for host in $(scontrol show hostnames "${nodes#*=}"); do
            for id in $(numbers "${ids#*=}"); do echo "$host cpu ${cpus[id]}"; done
            for id in $(numbers "$(sed -n 's/.*IDX:\(.*\))/\1/p' <<<"$gpus")"); do echo "$host gpu $id"; done
        done
    done < <(scontrol -d show job "$SLURM_JOB_ID" | grep ' CPU_IDs=')
}

# hold KIND COUNT [PROGRAM]: as a task or rank, notes its CPUs or GPUs and keeps them until COUNT have done so.
hold() {
    local id own=${CUDA_VISIBLE_DEVICES:-}
    if [[ -n ${SLURM_STEP_ID:-} && -n ${BERTH_RANK:-} && ! -e uneven ]]; then
        for id in $(numbers "$own"); do
            [[ ,${SLURM_STEP_GPUS:-}, == *,$id,* ]] || fail "the step has GPUs '${SLURM_STEP_GPUS:-}' and not $id"
        done
    fi
    [[ $1 == gpu ]] || own=$(awk '/Cpus_allowed_list/ {print $2}' /proc/self/status)
    for id in $(numbers "$own"); do echo "$HOSTNAME $1 $id"; done >>held
    echo >>holders
    await "((\$(lines holders) >= $2))"
    (($# < 3)) || exec "$3"
}

# covers KIND COUNT OPTIONS... [PROGRAM]: so many tasks or ranks together have all that was granted, and nothing twice.
covers() {
    rm -f held holders
    echo "berth run ${*:3}" >&2
    berth run "${@:3}" -- bash "$0" hold "$1" "$2" ${program:+"$program"} >worlds
    same "$(sort held)" "$(grep " $1 " grant)"
}

# In the job.
check() {
    local parts=${SLURM_HET_SIZE:-1} cores gpus kind count each how program
    granted | sort >grant
    cores=$(awk -F'[, ]' 'NR == FNR {core[$1] = $2; next} $2 == "cpu" {print $1, core[$3]}' \
        <(lscpu --parse=cpu,core) grant | sort -u | wc -l)
    gpus=$(grep -c gpu grant || true)
    for kind in cpu gpu; do
        count=$cores each=()
        [[ $kind == cpu ]] || count=$gpus each=(--gpus 1 --cores 0.5)
        ((count)) || continue
        program='' covers "$kind" "$count" --dir "$kind-$SLURM_JOB_ID" --array "1-$count" "${each[@]}"
        # A task's ranks stay within one part of a heterogeneous job.
        ((parts == 1)) || [[ $kind == cpu ]] || continue
        for how in "${launchers[@]}"; do
            read -ra how <<<"$how"
            program=${how[0]} covers "$kind" "$count" --array "1-$parts" --ranks $((count / parts)) "${each[@]}" "${how[@]:1}"
            same "$(cut -d' ' -f1 worlds | sort | uniq -c | xargs)" "$count $((count / parts))"
        done
    done
    if [[ -e uneven ]]; then
        # On its node alone, a step can have them all.
        rm uneven
        program='' covers gpu "$gpus" --array "1-$gpus" --ranks 1 --launcher srun --gpus 1 --cores 0.5
    fi
    # Nor do the workers have more.
    berth worker list --dir "cpu-$SLURM_JOB_ID" --all --json >workers
    same "$(jq -r '[map(.cores), map(.gpu_count)] | map(add) | join(" ")' workers)" "$cores $gpus"
}

launchers=('./openmpi --launcher srun --launcher-arg=--mpi=pmix' './openmpi --launcher openmpi' './mpich --launcher hydra')
case ${1:-} in
hold) hold "${@:2}"; exit ;;
check) check; exit ;;
esac

build_probes
SLURM_CLUSTER_EXTRA='PartitionName=bound Nodes=ALL CpuBind=thread' start_cluster 3
# Another job holds a core and a GPU of n1, so that ours gets other numbers there, and fewer.
sbatch --quiet -w n1 -c1 --gres=gpu:1 --wrap 'touch taken; sleep 1000'
await '[[ -e taken ]]'
for shape in "${shapes[@]}"; do
    echo "sbatch $shape" >&2
    rm -f uneven slurm-*.out
    [[ $shape != uneven* ]] || touch uneven
    read -ra options <<<"${shape#uneven}"
    job "${options[@]}" -- "$(export -p | grep -E ' (PATH|HOME|BERTH_LISTEN|SLURM_CONF|OMPI_.*|UCX_.*)='); bash $0 check"
    exits 0
    ! grep warning slurm-*.out || fail "a shape draws a warning"
done

# A site's wrapper that binds the workers' step in its own way.
mkdir site
printf '#!/bin/bash\nexec %s "${@/#--cpu-bind=none/--cpu-bind=map_cpu:0}"\n' "$(command -v srun)" >site/srun
chmod +x site/srun
job -N2 -c2 -- "PATH=$PWD/site:\$PATH berth run --nodes 2 --launcher none -- true"
exits 0
grep -q 'has granted 4 CPUs, but the workers hold 2 cores' "slurm-$id.out"
job -N1 --gres=gpu:2 -- 'CUDA_VISIBLE_DEVICES=0 berth run -- true'
exits 0
grep -q 'has granted 2 GPUs.* holds\? 1 GPU' "slurm-$id.out"
echo passed
