#!/bin/bash
# The disk of the scratch folders is full, or that of the outputs.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

mkdir disk small
mount -t tmpfs -o size=8m tmpfs disk
mount -t tmpfs -o size=1m tmpfs small
export BERTH_SCRATCH_ROOT=disk
# fails CAUSE OPTIONS...
fails() {
    ! berth run "${@:2}" 2>error || fail "it has succeeded"
    grep -q "$1" error || fail "'$1' is not in: $(cat error)"
    same "$(find disk small -mindepth 1)" ""
    [[ ! -e out ]] || fail "there is output"
}

head -c 9M /dev/zero >large
fails 'disk has no room for its input .*large' --stage-in large -- true
fails 'ends with no room left in .*disk' --scratch --shell 'cat large >$TMPDIR/out'
# The task takes no notice, and its output is cut short.
fails 'disk is full, so its outputs may be cut short' --stage-out out --shell "cat $PWD/large >out; true"
fails 'small/b: No space left' --stage-out '*:small' --shell 'touch a; head -c 2M /dev/zero >b'

# Shared inputs that no task has any more make room for the next.
for name in a b c d; do head -c 3M /dev/zero >"$name"; done
berth run -j 1 --sweep name=a,b,c,d --sweep seed=1-2 --stage-in '{name}' -- test -s '{name}'
echo passed
