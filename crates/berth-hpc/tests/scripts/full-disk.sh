#!/bin/bash
# A state folder on a small file system that fills up and is emptied again.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

ip link set lo up
mkdir disk
mount -t tmpfs -o size=4m tmpfs disk
fill() { cat /dev/zero >disk/filler 2>/dev/null || true; }
export BERTH_DIR=disk/state
berth server start --detach
berth worker start --detach --topology core:2
berth submit --array 1-2 --shell 'echo >> begun; until [ -e go ]; do sleep 0.02; done; seq 50000'
await 'berth job list | grep -q "2 running"'

fill
status=0; berth submit -- true >id 2>error || status=$?
same "$status $(cat id)" "3 "
grep -q 'disk is full' error
touch go
await 'berth server status | grep -q "disk is full"'
# What was acknowledged can still be read, and nothing else is claimed.
berth job list | grep -q '2 running'

rm disk/filler
berth job wait 1
same "$(berth log 1 | cksum) $(lines begun)" "$({ seq 50000; seq 50000; } | cksum) 2"
same "$(berth submit --wait -- true)" 2
berth server stop

fill
status=0; berth run --dir disk/run -- touch started 2>error || status=$?
same "$status $(lines started)" "3 0"
grep -q 'disk is full' error

# Output that cannot be held back is printed as it comes, and no task is ended for it.
rm disk/filler
same "$(HOME=$PWD/disk berth run --array 1-2 --shell 'head -c 9M /dev/zero' 2>error | wc -c)" $((18 << 20))
grep -q 'printed as it comes' error
echo passed
