#!/bin/bash
# A graph of tasks. Each starts when those that it needs have succeeded.
set -eu

berth run --workflow "$(dirname "$0")/flow.toml"
