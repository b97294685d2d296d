#!/bin/bash
# --before and --then around real MPI programs. Needs root, and a network namespace of its own.
# shellcheck disable=SC2016 source-path=SCRIPTDIR
source "$(dirname "$0")/cluster.sh"

build_probes
for mpi in openmpi mpich; do
    timeout 100 berth run --dir "state-$mpi" --sweep np=1,2 --ranks '{np}' --cores 0.5 --stdout "$mpi.{np}" \
        --before 'echo before' --then 'echo then; echo "ranks={np}" >>"$BERTH_RESULT"' -- "./$mpi"
    same "$(cut -d' ' -f1 "$mpi.1" "$mpi.2" | xargs)" "before 1 then before 2 2 then"
    same "$(berth results --dir "state-$mpi" --csv | cut -d, -f2,3 | xargs)" "np,ranks 1,1 2,2"
done
echo passed
