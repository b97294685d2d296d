#!/bin/bash
# Berth in a slot of a real HTCondor pool of one machine. Needs root, and a network namespace of its own.
# The pool's slots are `pinned` to their CPUs, or `unpinned` as by default.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

pool=$(mktemp -d /tmp/berth-condor.XXXXXX)
mkdir "$pool"/{log,spool,execute,run,lock,work}
chmod 755 "$pool"
chown -R nobody "$pool"
export CONDOR_CONFIG=$pool/config
cat >"$CONDOR_CONFIG" <<CONFIG
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = $pool
RUN = $pool/run
LOCK = $pool/lock
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = nobody@*
ALLOW_DAEMON = nobody@*
ALLOW_NEGOTIATOR = nobody@*
ALLOW_ADMINISTRATOR = nobody@*
BASE_CGROUP =
ASSIGN_CPU_AFFINITY = $([[ $1 == pinned ]] && echo true || echo false)
RUNBENCHMARKS = false
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_INTERVAL = 1
UPDATE_INTERVAL = 1
use FEATURE : PartitionableSlot(1)
CONFIG
# A personal pool: HTCondor runs no job as root.
user=(setpriv --reuid nobody --regid nogroup --clear-groups)
as_user() { "${user[@]}" "$@"; }
cd "$pool/work"
"${user[@]}" condor_master -f &
master=$!
trap '(($? == 0)) || tail -n 5 "$pool"/log/{Master,Start}Log out err >&2; kill -QUIT "$master"; wait; rm -rf "$pool"' EXIT
await '[[ $(as_user condor_status -af Name 2>/dev/null) && $(as_user condor_status -schedd -af Name) ]]'

# job SCRIPT SETTINGS...: runs it to its end. Its output is in `out` and `err`.
job() {
    rm -f code
    printf '#!/bin/bash\n%s\necho $? > code.part; mv code.part code\n' "$1" >job.sh
    chmod +x job.sh
    printf '%s\n' executable=job.sh output=out error=err should_transfer_files=no \
        "environment=\"PATH=$PATH HOME=$PWD\"" "${@:2}" queue | as_user condor_submit -terse
    await '[[ -e code && -z $(as_user condor_q -af ClusterId) ]]'
}

mask='awk "/Cpus_allowed_list/ {print \$2}" /proc/self/status'
case $1 in
pinned)
    for cpus in 1 2; do
        job "$mask > slot; berth run --smt --cores all --shell 'echo \$OMP_NUM_THREADS; $mask'" "request_cpus=$cpus"
        same "$(cat code out; grep warning err)" "$(printf '0\n%s\n' "$cpus"; cat slot)"
    done

    job "berth timeleft --json > left; berth run --dir state --shell 'echo \$BERTH_DEADLINE'" allowed_execute_duration=600
    start=$(as_user condor_history 3 -limit 1 -af JobCurrentStartDate)
    same "$(jq -r '"\(.system) \(.id) \(.deadline)"' left)" "htcondor 3.0 $((start + 600))"
    same "$(as_user berth worker list --all --dir state --json | jq '.[].deadline')" $((start + 600))
    (($(cat out) > start && $(cat out) <= start + 600))

    job 'berth run --gpus 1 -- true'
    same "$(cat code)" 2

    # A task that would outlast the slot is left for the next.
    job 'berth run --dir long --time-request 1h -- true' +MaxRuntime=2*300
    same "$(cat code) $(as_user berth task list 1 --dir long --json | jq -r '.[].state')" "4 waiting"
    ;;
unpinned)
    # Nothing says which CPU is the slot's.
    job 'berth run -- true' request_cpus=1
    grep 'htcondor 1.0 has granted 1 CPU.*hold' err
    ;;
esac
echo passed
