#!/bin/bash
# One task for each row of a table. Run it again, and only what has not succeeded runs.
set -eu
here=$(dirname "$0")

berth run --dir sweep-state --table "$here/params.csv" --time-limit 1m --retries 1 \
    --stdout 'sweep-results/{rate}-{years}.txt' -- "$here/grow" '{rate}' '{years}'

grep . sweep-results/*
