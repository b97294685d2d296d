#!/bin/bash
# Runs in rigs/numa-vm: 2 sockets, each a NUMA node with 4 cores of 2 threads.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# Once COUNT tasks run at the same time, each prints what the kernel says of it: its mask, its memory
# policy, and the nodes on which the pages of its heap lie.
cat >probe <<'PROBE'
echo >> "begun.$2"
until [ "$(wc -l < "begun.$2")" -ge "$1" ]; do sleep 0.1; done
exec awk '/Cpus_allowed_list/ {printf "%s", $2}
    /heap/ {printf " %s", $2; for (i = 3; i <= NF; i++) if ($i ~ /^N[0-9]/) printf " %s", substr($i, 1, 2); print ""; exit}' \
    /proc/self/status /proc/self/numa_maps
PROBE
probe() { berth run --keep-order --array "1-$1" "${@:2}" -- sh probe "$1" "$RANDOM" | paste -sd '|'; }

same "$(probe 4 --cores 2)" "0-3 prefer:0 N0|4-7 prefer:0 N0|8-11 prefer:1 N1|12-15 prefer:1 N1"
same "$(probe 2 --cores 3 --place numa)" "0-5 bind:0 N0|8-13 bind:1 N1"
same "$(probe 1 --cores 2 --place spread | cut -d' ' -f1,2)" "0-1,8-9 default"
same "$(probe 1 --bind none | cut -d' ' -f1,2)" "0-15 default"
same "$(probe 2 --smt --prefer high)" "15 prefer:1 N1|14 prefer:1 N1"

# Threads of a real OpenMP program, built outside.
same "$(berth run --cores 3 --bind threads --prefer high -- ./openmp | paste -sd' ')" "10,11 12,13 14,15"
same "$(berth run --cores 2 --bind threads --threads-per-core 2 -- ./openmp | paste -sd' ')" "0 1 2 3"

# Two MPI tasks at once, which wait for each other.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_btl=self,vader
berth run --array 1-2 --ranks 2 --cores 2 --launcher openmpi --stdout 'ranks{task}' -- ./openmpi go &
until [[ $(cat ranks? 2>/dev/null | wc -l) == 4 ]]; do kill -0 $!; sleep 0.5; done
touch go
wait $!
same "$(grep -ho '\[.*' ranks? | sort | paste -sd' ')" "[0,1,2,3] [12,13,14,15] [4,5,6,7] [8,9,10,11]"
same "$(cut -d' ' -f1,2 ranks? | uniq)" "2 1"

# A cgroup with part of the node, as a batch system makes when two jobs share it.
echo '+cpuset +memory' >/sys/fs/cgroup/cgroup.subtree_control
job=/sys/fs/cgroup/job
mkdir -p $job/step
echo 6-7,10-13 >$job/cpuset.cpus
echo 200M >$job/memory.max
echo $$ >$job/step/cgroup.procs
same "$(berth topo | grep ^Usable)" "Usable: 3 cores (CPUs 6-7,10-13), 200 MiB of memory, no GPU"
same "$(probe 3 --place numa)" "6-7 bind:0 N0|10-11 bind:1 N1|12-13 bind:1 N1"
status=0; berth run --cores 4 -- true 2>/dev/null || status=$?
same $status 2

# With only the other node's memory allowed, cores on node 0 must still work.
echo 1 >$job/cpuset.mems
same "$(probe 1 --use-cpus 6-7 --place numa)" "6-7 default N1"

berth run --dir oom -- tail /dev/zero 2>/dev/null || true
berth task list 1 --dir oom --json | grep -q '"outcome":"out_of_memory"' || fail "the kernel's kill was not recognised"

# A cgroup that is delegated to a user, as by systemd. The kernel then keeps the limit.
own=/sys/fs/cgroup/own
mkdir $own /tmp/user
cp "$(command -v berth)" hoard /tmp/user
chown -R nobody $own /tmp/user
echo $$ >$own/cgroup.procs
cd /tmp/user
as_user() { HOME=$PWD setpriv --reuid nobody ./berth "$@"; }
field() { as_user task list 1 --dir "$1" --json | grep -o "\"$2\":[^,]*" | cut -d: -f2; }
# Files in memory belong to no process, so looking would not see them.
as_user run --dir over --mem-limit 50M --shell 'head -c 100M /dev/zero >/dev/shm/x; touch survived' 2>/dev/null || rm /dev/shm/x
same "$(field over outcome) $(ls survived 2>/dev/null)" '"out_of_memory" '
as_user worker info 1 --dir over | grep -q "by the cgroup $own"
same "$(as_user run --dir peak --mem 200M --shell './hoard 0 4 20 1000; cut -d/ -f3 /proc/self/cgroup | cut -c1-6')" berth-
peak=$(($(field peak max_rss_bytes) >> 20))
((peak >= 80 && peak < 110)) || fail "the peak is $peak MiB"
as_user run --mem-limit 50M --grace 0s --time-limit 3s --shell 'trap "" TERM; setsid sleep 100 & sleep 100' 2>/dev/null || true
same "$(pgrep -cu nobody) $(find $own -mindepth 1 -type d | wc -l) $(cat /proc/$$/cgroup)" '0 0 0::/own'
echo passed
