#!/bin/bash
# container.sh FOLDER: real Apptainer from that folder, alone and on two nodes of a Slurm job. Needs root.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

data=$(realpath "$(dirname "$0")/../data")
# As users have it: without privileges, and with its image served by FUSE.
export PATH=$PATH:$1 APPTAINER_USERNS=1

# An image with a few programs, MPICH, and no bash.
mpicc.mpich -o mpi "$data/mpi-ends.c"
mkdir -p image/{bin,etc,tmp,var/tmp,.singularity.d/env}
for program in /bin/{sh,cat,grep,sleep} mpi; do
    cp "$program" image/bin/
    ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents -n -t image
done
rm mpi
echo inside >image/etc/where
echo 'export OMP_NUM_THREADS=64 CUDA_VISIBLE_DEVICES=9' >image/.singularity.d/env/90-environment.sh
apptainer --silent build --mksquashfs-args=-noD image.sif image >/dev/null

# Apptainer shows the home folder by itself, so the tasks run elsewhere.
mkdir home 'a,b:c "d"'
export HOME=$PWD/home image=$PWD/image.sif
cd 'a,b:c "d"'
run() { berth run --container "$image" "$@"; }

value='$(echo x) `y` "z'\'
same "$(run --sweep "v=$value" --env "W=$value" --shell 'cat /etc/where; echo {v}; echo "$W"; pwd')" \
    "$(printf '%s\n' inside "$value" "$value" "$PWD")"
same "$(run --prefer high -- grep Cpus_allowed_list /proc/self/status)" "$(berth run --prefer high -- grep Cpus_allowed_list /proc/self/status)"
gpus() { run --topology "$data/polaris.xml" --container-arg=--cleanenv "$@" --shell 'echo "$CUDA_VISIBLE_DEVICES/$OMP_NUM_THREADS"'; }
same "$(gpus --array 1-2 --gpus 1 --cores 2 --order given | grep -c '^[0-3]/2$') $(gpus)" '2 /1'
run --dry-run --topology "$data/polaris.xml" --gpus 1 -- true | grep -q -- ' --nv '

echo in >input
printf '#!/bin/sh\ncat input /etc/where >output; echo x=1 >$BERTH_RESULT\n' >job.sh
BERTH_SCRATCH_ROOT=/dev/shm run --dir state --stage-in input --stage-out output --snapshot job.sh
same "$(xargs <output) $(berth results --dir state --json | jq '.[0].result.x')" 'in inside 1'

# In its grace it still has its files.
run --time-limit 2s --shell 'trap "sleep 0.3; cat /etc/where; exit" TERM; sleep 100 & wait' >last 2>/dev/null || true
same "$(cat last)" inside

status=0; berth run --container none.sif -- true 2>error || status=$?
same "$status $(grep -c 'there is no image none.sif' error)" '2 1'
berth run --sweep v=1 --scratch --container 'v{v}.sif' -- true 2>error && fail "it has run without its image"
grep -q 'cannot read the image .*v1.sif: No such file' error

# An image that has to be converted, as one from a registry is.
layer=$(tar -c -C ../image . | tee layer.tar | sha256sum | cut -d' ' -f1)
echo "{\"architecture\":\"$(dpkg --print-architecture)\",\"os\":\"linux\",\"config\":{},\"rootfs\":{\"type\":\"layers\",\"diff_ids\":[\"sha256:$layer\"]}}" >config.json
echo '[{"Config":"config.json","RepoTags":["image:1"],"Layers":["layer.tar"]}]' >manifest.json
tar -cf ../docker.tar manifest.json config.json layer.tar
for notes in 1 0; do
    same "$(berth run --array 1-2 --container docker-archive:../docker.tar -- cat /etc/where 2>error | xargs)" 'inside inside'
    same "$(grep -c fetching error || true)" $notes
done
berth run --container docker-archive:none.tar -- true 2>error && fail "it has fetched nothing"
same "$(grep -c 'cannot fetch' error) $(find ~/.cache/berth/images -mindepth 1 | wc -l)" '1 1'

cd ..
start_cluster 2
berth server start --detach
sbatch -N2 -c2 --gpus-per-node 2 --wrap 'BERTH_SCRATCH_ROOT=/dev/shm berth worker start --all-nodes'
berth worker wait 2
echo in >input
for launcher in builtin srun; do
    arguments=()
    [[ $launcher == builtin ]] || arguments=(--launcher-arg=--mpi=pmi2)
    berth submit --wait --container image.sif --nodes 2 --gpus 1 --launcher $launcher "${arguments[@]}" \
        --setup 'export NODE=$SLURMD_NODENAME' --stage-in input --stage-out "rank*:$launcher" \
        --shell 'echo $(mpi well) $NODE $(cat input) ${#CUDA_VISIBLE_DEVICES} >rank$BERTH_RANK'
    same "$(cat $launcher/rank{0,1})" "$(printf '%s\n' '0 2 1 n1 1 n1 in 1' '1 2 1 n2 1 n2 in 1')"
done
berth submit --wait --nodes 2 --launcher srun --stage-out 'rank*:failed' --shell 'touch rank$BERTH_RANK; exit $((1 - BERTH_RANK))' &&
    fail "a rank has failed"
[[ ! -e failed ]] || fail "a task that has failed has left output"

# On the nodes, the doctor tries the way to that server.
scancel --me
job -N2 -c2 -- 'berth doctor --json >doctor'
exits 0
same "$(jq -r '.checks[] | select(.check | test("tasks|server|batch")) | .fact' doctor)" \
    "$(printf '%s\n' 'in a job of slurm with 2 nodes, whose time limit is known' \
        'all 2 nodes have seen the state folder, reached this one and run a task' 'it is on another host, and this node reaches it')"
echo passed
