#!/bin/bash
# Real MPI libraries under --launcher builtin, on one and two nodes of a Slurm job. Needs root.
#
#   usual        MPICH, Open MPI, PMI-2, and LAMMPS with its Open MPI 5 if scripts/test has installed it
#
# The other parts are too slow or too large for CI:
#
#   many         2,000 tasks in a job that may have 20 steps
#   intel VENV   Intel MPI, after `VENV/bin/pip install impi-rt impi-devel`
#   mpi4py VENV  a script, after `VENV/bin/pip install mpi4py`, on each library of `usual`
#
# Run one in an empty folder, with berth in PATH and BERTH_LISTEN=127.0.0.1:
#
#   rigs/slurm-cluster isolate unshare --mount --pid --mount-proc --kill-child bash builtin.sh many
#
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

data=$(realpath "$(dirname "$0")/../data")
conda=$(realpath -m "$data/../../../../target/lammps")
# So little that tasks which only wait keep no others out.
small=(--cores 0.03125)

info() { berth task info "$1" --json | jq -r "$2"; }
wrong() {
    { berth task info "$1"; berth log "$1"; berth log "$1" --stderr; } >&2 || true
    fail "job $1 ${*:2}"
}
# start RANKS NODES OPTIONS...: prints the job.
start() { berth submit "${small[@]}" --ranks "$1" --nodes "$2" "${@:3}"; }
# ends JOB STATE
ends() {
    timeout 60 berth job wait "$1" >/dev/null 2>&1 || true
    [[ $(info "$1" .state) == "$2" ]] || wrong "$1" "has not $2"
}
# one_world JOB [TIMES]: every rank has printed what its recorded place implies.
one_world() {
    local implied='.ranks as $all | ($all | length) as $size | $all[] | . as $rank | range('${2:-1}') |
        "\($rank.rank) \($size) \($size * ($size - 1) / 2) \($rank.host) \($all | map(select(.host == $rank.host)) | length)"'
    ends "$1" succeeded
    same "$(berth log "$1" | sort)" "$(info "$1" "$implied")"
    same "$(info "$1" '[.launcher, (.findings[].kind | select(test("rank")))] | join(" ")')" builtin
}
finding() { info "$1" ".findings[] | select(.kind == \"$2\") | .text, .advice"; }
# fails JOB CODE WORDS: CODE is a pattern.
fails() {
    ends "$1" failed
    # shellcheck disable=SC2053
    [[ $(info "$1" .exit_code) == $2 && $(finding "$1" failed_rank) == *"$3"* ]] || wrong "$1" "lacks code $2 or '$3'"
    [[ $(berth why "$1") == *"$3"* ]] || wrong "$1" "is not explained by berth why"
}
holds() { await "((\$(berth log $1 | wc -l) == $2))"; }
# The script and its subshells have no such argument.
ranks_left() { pgrep -af -- " ($1)\$" | grep -vc __ranks || true; }

# Berth takes seconds to judge these, so they run beside the rest.
unfinalized=()

# library COMMAND...: what holds for every MPI library. COMMAND runs mpi-ends.
library() {
    local nodes job
    for nodes in 1 2; do
        echo "$* on $nodes nodes, at $SECONDS s" >&2
        # On two nodes, one has more ranks than the other.
        one_world "$(start 3 "$nodes" -- "$@" well)"
        fails "$(start 2 "$nodes" -- "$@" abort)" 5 'rank 1 has called MPI_Abort with code 5'
        fails "$(start 2 "$nodes" -- "$@" kill)" 137 'rank 1 was killed by SIGKILL'
        fails "$(start 2 "$nodes" -- "$@" no-init)" 1 'rank 1 has ended without calling MPI_Init'
        job=$(start 2 "$nodes" -- "$@" hold)
        holds "$job" 2
        same "$(ranks_left hold)" 2
        berth job cancel "$job"
        ends "$job" cancelled
        same "$(info "$job" '[.findings[].kind | select(test("rank"))] | length')" 0
        await '(($(ranks_left "abort|kill|no-init|hold") == 0))'
    done
    fails "$(start 2 2 -- "$@" exit)" 3 'rank 1 has exited with code 3'
    unfinalized+=("$(start 2 2 -- "$@" no-finalize)")
}

# spawning COMMAND...
spawning() {
    local job
    job=$(start 2 1 --launcher builtin -- "$@" spawn)
    ends "$job" failed
    # Over UCX, MPICH refuses by itself. Intel MPI crashes before it asks.
    [[ $(berth log "$job" --stderr) != *MPID_Comm_spawn* && $1 != ./intel* ]] || return 0
    fails "$job" '[1-9]*' 'rank 0 has asked for MPI_Comm_spawn'
    [[ $(finding "$job" failed_rank) == *--launcher* ]] || wrong "$job" "does not name --launcher"
}

# compiled NAME COMPILER...: builds ./NAME and checks it. Berth sees which library it is linked with.
compiled() {
    "${@:2}" -o "$1" "$data/mpi-ends.c"
    "${@:2}" -o "$1-spawns" -DSPAWN "$data/mpi-ends.c"
    library "./$1"
    spawning "./$1-spawns"
}

# twice NAME NODES: a rank's script runs two MPI programs, one after the other.
twice() { one_world "$(start 2 "$2" --shell "./$1 well && ./$1 well")" 2; }

pmi2() {
    cc -o pmi2 "$data/pmi2-client.c" -lpmi2
    berth submit --wait "${small[@]}" --ranks 3 --nodes 1 -- ./pmi2 || wrong last "has failed"
    same "$(berth log last | sort)" "$(printf '%s 3 (vector,(0,1,3))\n' 0 1 2)"
    berth submit --wait "${small[@]}" --ranks 4 --nodes 2 -- ./pmi2 || wrong last "has failed"
    same "$(berth log last | sort)" "$(printf '%s 4 (vector,(0,2,2))\n' 0 1 2 3)"
    fails "$(start 2 2 -- ./pmi2 abort)" 1 'rank 1 has called MPI_Abort'
}

rubbish() {
    local bystander writer
    bystander=$(start 2 2 -- ./mpich hold)
    holds "$bystander" 2
    # No request; no text; a line without end; a frame of PMI-2 without a length.
    for writer in 'echo rubbish' 'printf "\377\0\376\n"' 'yes | tr -d "\n"' \
        'printf "cmd=init pmi_version=2 pmi_subversion=0\nrubbish, and more of it"'; do
        fails "$(start 2 2 -- bash -c "[ \$BERTH_RANK = 0 ] || $writer >&\$PMI_FD; sleep 1000")" '[1-9]*' 'rank 1 has sent'
    done
    fails "$(start 2 1 -- bash -c 'printf "mcmd=spawn\nnprocs=1\nendcmd\n" >&$PMI_FD; sleep 1000')" 1 'asked for MPI_Comm_spawn'
    touch go
    one_world "$bystander"
    rm go
}

# Without its variables, each rank takes itself for the whole world.
lone_ranks() {
    local job
    job=$(start 2 2 -- env -u PMI_FD -u PMI_RANK -u PMI_SIZE ./mpich hold)
    holds "$job" 2
    same "$(berth log "$job" | cut -d' ' -f1,2 | xargs)" '0 1 0 1'
    touch go
    timeout 60 berth job wait "$job" >/dev/null 2>&1 || true
    rm go
    [[ $(finding "$job" lone_ranks) ]] || wrong "$job" "has lone ranks, and nothing says so"
}

output() {
    local launcher say='echo out $BERTH_RANK; printf "two "; echo parts; echo err $BERTH_RANK >&2'
    for launcher in builtin none srun; do
        ends "$(start 2 2 --launcher "$launcher" --label --shell "$say")" succeeded
        same "$(berth log last | sort | paste -sd,)" '0: out 0,0: two parts,1: out 1,1: two parts'
        same "$(berth log last --stderr | sort | paste -sd,)" '0: err 0,1: err 1'
        ends "$(start 2 2 --launcher "$launcher" --stdout "$launcher.{rank}" --stderr "$launcher.e{rank}" --shell "$say")" succeeded
        same "$(cat "$launcher".{0,1,e0,e1} | paste -sd,)" 'out 0,two parts,out 1,two parts,err 0,err 1'
    done
}

lammps() {
    local nodes
    sed 's/{cells}/5/g; s/{temp}/1.0/g; s/{seed}/1/; s/{dt}/0.005/' "$data/../../../../examples/lammps/in.lj" >in.lj
    timeout 60 "$conda/bin/mpirun" --oversubscribe -np 2 "$conda/bin/lmp" -in in.lj >/dev/null
    mv samples.txt under-mpirun
    (($(lines under-mpirun) > 20)) || fail "LAMMPS has written no samples"
    for nodes in 1 2; do
        ends "$(start 2 "$nodes" -- "$conda/bin/lmp" -in in.lj)" succeeded
        same "$(info last .launcher) $(berth log last | grep -c 'with 2 MPI tasks\|2 MPI tasks x')" 'builtin 2'
        cmp samples.txt under-mpirun
        rm samples.txt
    done
}

# Lines `NAME COUNT` of the calls that the controller has had, but for those of sdiag.
calls() { sdiag | sed -n 's/^\s*\([A-Z_]*\) .* count:\([0-9]*\) .*/\1 \2/p' | grep -v STATS_INFO | sort; }
steps() { calls | awk '$1 == "REQUEST_JOB_STEP_CREATE" {print $2}'; }

SLURM_CLUSTER_EXTRA=MaxStepCount=20 start_cluster 2
# The made-up nodes share their cores.
export TMPDIR=$PWD OMPI_MCA_mpi_yield_when_idle=1
berth server start --detach
sbatch -N2 -c2 --wrap 'berth worker start --all-nodes'
berth worker wait 2

case $1 in
usual)
    compiled mpich mpicc.mpich
    compiled openmpi mpicc.openmpi
    if [[ -x $conda/bin/lmp ]]; then
        compiled openmpi5 cc "-I$conda/include" "-L$conda/lib" "-Wl,-rpath,$conda/lib,--no-as-needed" -lmpi
        lammps
    else
        echo "skipped Open MPI 5 and LAMMPS: scripts/test installs them with micromamba" >&2
    fi
    # With no way between the ranks but shared memory.
    one_world "$(OMPI_MCA_btl=self,vader start 2 1 -- ./openmpi well)"
    # MPICH shuts the rank's socket down as it ends.
    ends "$(start 2 1 --shell './mpich well && ./mpich well')" failed
    twice openmpi 2
    # What the PMIx library is told about the machine does not reach the ranks.
    ends "$(start 2 1 --env HWLOC_PLUGINS_PATH=own --shell 'echo $HWLOC_PLUGINS_PATH${HWLOC_SYNTHETIC:-}')" succeeded
    same "$(berth log last | xargs)" 'own own'
    pmi2
    rubbish
    lone_ranks
    # That of the workers.
    same "$(steps)" 1
    output
    # A program that may spawn is left to a launcher.
    ends "$(start 2 1 -- ./mpich-spawns well)" succeeded
    [[ $(info last .launcher) != builtin ]] || wrong last "may spawn, and has no launcher"
    ;;
many)
    mpicc.mpich -o mpich "$data/mpi-ends.c"
    mpicc.openmpi -o openmpi "$data/mpi-ends.c"
    calls >before
    SECONDS=0
    for program in mpich:900 openmpi:100; do
        for nodes in 1 2; do
            job=$(berth submit --wait --array "1-${program#*:}" --ranks 2 --nodes "$nodes" -- "./${program%:*}" well)
            same "$(berth log last | cut -d' ' -f2,3,5 | uniq -c | xargs)" "$((2 * ${program#*:})) 2 1 $((2 / nodes))"
        done
    done
    echo "2,000 tasks took $SECONDS s. The controller's calls before and after:"
    calls | join -a2 -e0 -o 0,1.2,2.2 before - | tee counts
    same "$(steps)" 1
    # Nodes report now and then, and the workers ask for the job's time limit.
    (($(awk '{sum += $3 - $2} END {print sum}' counts) < 20 + SECONDS / 5)) || fail "the controller has heard of the tasks"
    ;;
intel)
    export I_MPI_ROOT=$2 FI_PROVIDER=tcp FI_TCP_IFACE=lo
    compiled intel cc "-I$2/include" "-L$2/lib" "-Wl,-rpath,$2/lib,--no-as-needed" -l:libmpi.so.12
    ;;
mpi4py)
    # Debian's MPICH lacks the name by which the wheel knows it.
    ln -s /usr/lib/*/libmpich.so.12 libmpi.so.12
    export LD_LIBRARY_PATH=$PWD
    for library in libmpich.so.12 libmpi.so.40 "$conda/lib/libmpi.so.40"; do
        echo "$library" >&2
        [[ $library != "$conda"/* ]] || PATH=$conda/bin:$PATH
        export MPI4PY_LIBMPI=$library
        library "$2/bin/python" "$data/mpi-ends.py"
        spawning "$2/bin/python" "$data/mpi-ends.py"
    done
    ;;
*) fail "there is no part '$1'" ;;
esac
for job in "${unfinalized[@]}"; do fails "$job" 1 'rank 1 has ended without calling MPI_Finalize'; done
echo passed
