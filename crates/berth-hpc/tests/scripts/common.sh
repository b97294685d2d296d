# shellcheck shell=bash
set -euo pipefail

fail() { echo "line ${BASH_LINENO[-2]}: $*" >&2; exit 1; }

# same ACTUAL EXPECTED
same() { [[ $1 == "$2" ]] || fail "expected '$2' but got '$1'"; }

# await CONDITION: polls a shell condition. Only a failing test waits for the whole minute.
await() {
    local deadline=$((SECONDS + 60))
    until eval "$1"; do
        ((SECONDS < deadline)) || fail "gave up waiting for: $1"
        sleep 0.05
    done
}

lines() { if [[ -e $1 ]]; then wc -l <"$1"; else echo 0; fi; }
