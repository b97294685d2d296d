#!/bin/bash
# Berth's own output fills a small file system, and nobody else makes room.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

ip link set lo up
mkdir disk
mount -t tmpfs -o size=16m tmpfs disk
fill() { cat /dev/zero >>disk/filler 2>/dev/null || true; }

# A run prints all of it, and says that its log does not have it.
same "$(berth run --dir disk/run --array 1-4 --shell 'yes | head -c 20M' 2>error | wc -c)" $((80 << 20))
grep -q 'lacks some of its output' error
same "$(grep -c 'its disk is full;' error)" 1
berth log 1 --dir disk/run 2>error >/dev/null
grep -q 'lacks some of its output' error
rm -r disk/run

export BERTH_DIR=disk/state
start() { berth server start --detach; }
flood_it() {
    berth submit --array 1-4 --shell 'yes | head -c 20M; sleep 1000'
    await 'berth server status | grep -q "disk is full"'
    fill
}
free_it() {
    berth job cancel "$1"
    await 'berth job list | grep -q "4 cancelled"'
    berth job forget "$1"
    (($(du -sk --exclude berth.reserve disk/state | cut -f1) < 1000)) || fail "job $1 still takes room"
    await 'berth submit --wait -- echo again'
    same "$(berth log)" again
    rm disk/filler
}
start
berth worker start --detach --topology core:2

flood_it
berth why 1 | grep -q 'running'
free_it 1

for stop in 'berth server stop --keep-workers' 'kill -KILL "$(berth server status --json | jq .pid)"'; do
    job=$(flood_it)
    eval "$stop"
    await '! berth server status'
    fill
    start
    berth why "$job" | grep -q "^Job $job"
    free_it "$job"
done
berth server stop
echo passed
