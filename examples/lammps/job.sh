#!/bin/bash
#SBATCH --nodes 2
#SBATCH --exclusive
#SBATCH --time 10:00

# A campaign from the first try to the table. Submit it in a copy of this folder, with `lmp` on the path.
set -eu

echo "== Three points, with two seeds each. The time step is too long for the hottest"
cat > points.csv <<END
temp,dt,cells,nodes
1.0,0.01,5,1
2.0,0.01,6,2
30,0.01,5,1
END
berth run --dir state --workflow flow.toml > /dev/null || true

echo "== What failed?"
berth why --dir state

echo "== Mend that row. Only its tasks run"
sed -i 's/^30,0.01,/30,0.001,/' points.csv
berth run --dir state --workflow flow.toml > /dev/null

echo "== Add a point. Only its tasks run"
echo 1.5,0.01,6,2 >> points.csv
berth run --dir state --workflow flow.toml > /dev/null

echo "== The table"
berth results 1.analyse --dir state
berth results 1.analyse --dir state --csv > pressures.csv
