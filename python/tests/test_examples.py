"""The examples and the README, run as a user would, and what needs a real cluster."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

EXAMPLES = ROOT / "examples"
ISOLATED = [
    ROOT / "rigs/slurm-cluster",
    "isolate",
    "unshare",
    "--mount",
    "--pid",
    "--mount-proc",
    "--kill-child",
]


def run(*words):
    ran = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def isolated(*words, needs):
    """Through `cluster.sh`. Launchers listen on every address, so they get a network of their own."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    has_all = all(shutil.which(program, path=path) for program in needs) and len(os.sched_getaffinity(0)) > 1
    if not has_all or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        wanted = f"it needs root, two cores, and {', '.join(needs)}"
        assert os.environ.get("CI") != "true", wanted
        pytest.skip(wanted)
    return run(*ISOLATED, "bash", Path(__file__).with_name("cluster.sh"), *words)


def blocks(text, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


def test_the_examples_in_the_readme():
    for name in ("docs", "examples"):
        Path(name).symlink_to(ROOT / name)
    screen = (ROOT / "README.md").read_text().split("\n## Speed")[0]
    commands = "".join(blocks(screen, "sh")).replace("cargo run --release --", "berth")
    output = run("bash", "-ec", f"trap 'berth server stop || true' EXIT\n{commands}")
    assert "task 8 runs on CPUs" in output and "43046721" in output and "432.19" in output
    for code in blocks(screen, "python"):
        assert run(sys.executable, "-c", code)


@pytest.mark.parametrize("page", ["python", "python-functions", "python-cache"])
def test_the_code_in_the_manual(page):
    for code in blocks((ROOT / f"docs/{page}.md").read_text(), "python"):
        assert run(sys.executable, "-c", f"import berth\n{code}")


def test_the_sweep():
    for _ in range(2):
        assert run("bash", EXAMPLES / "sweep/run.sh").splitlines()[-1] == "sweep-results/0.05-30.txt:432.19"


def test_the_workflow():
    assert run("bash", EXAMPLES / "workflow/run.sh") == "the sum is 500500\n"


def test_the_client():
    first, *rows, last = run(sys.executable, EXAMPLES / "python/client.py").splitlines()
    assert (first, last) == ("hello", "1 4 9 16")
    assert sorted(row.split("} ")[1] for row in rows) == ["3", "4", "exit code 2", "exit code 2"]


def test_the_executor():
    squares, pi, _, error = run(sys.executable, EXAMPLES / "python/executor.py").splitlines()
    assert (squares, pi) == ("[0, 1, 4, 9, 16]", "pi is about 3.1")
    assert error.startswith("the call raised: invalid literal")


def test_mpi():
    output = isolated("here", "bash", EXAMPLES / "mpi/run.sh", needs=["mpicc"])
    assert output.splitlines() == [f"case {case}: 2 ranks, whose numbers add up to 1" for case in (1, 2, 3)]


def test_the_slurm_script():
    isolated("sbatch", EXAMPLES / "slurm/job.sh", needs=["slurmctld"])
    for task in range(1, 41):
        assert re.fullmatch(rf"task {task} ran on n[12]\n", Path(f"slurm-results/{task}.txt").read_text())


@pytest.fixture
def lammps(monkeypatch):
    programs = ROOT / "target/lammps/bin"
    if not (programs / "lmp").exists():
        pytest.skip("it needs LAMMPS, which scripts/test installs with micromamba")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{programs}")
    # The made-up nodes share their cores.
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")


def test_a_simulation_on_lammps_across_allocations(lammps):
    shutil.copytree(EXAMPLES / "long-run", ".", dirs_exist_ok=True)
    # On any machine it sleeps for 16 s, and two allocations give it less.
    paced = 'upto every 10 "shell sleep 0.4"'
    Path("in.lj").write_text(Path("in.lj").read_text().replace("upto", paced).replace("continue", "soft"))
    options = ["--lifetime=11s", "--warn=USR1@4s"]
    output = isolated("chain", "job.sh", "410", *options, needs=["slurmctld"])
    parts = re.findall(r"^from step (\d+)$.*?^to step (\d+)$", Path("lammps.out").read_text(), re.M | re.S)
    starts, ends = zip(*parts, strict=True)
    assert len(parts) >= 3 and starts == ("0", *ends[:-1]) and ends[-1] == "410", output
    again = output.count("submitted the job script again")
    assert again >= 2 and Path("finished").read_text() == f"done after {again} continuations\n", output


def test_the_campaign_on_lammps(lammps):
    shutil.copytree(EXAMPLES / "lammps", ".", dirs_exist_ok=True)
    output = isolated("sbatch", "job.sh", needs=["slurmctld"])
    for words in ("all with temp=30", "Lost atoms", "8 kept, 4 new, 4 dropped", "12 kept, 4 new, 0 dropped"):
        assert words in output
    rows = list(csv.DictReader(Path("pressures.csv").read_text().splitlines()))
    assert [row["state"] for row in rows] == ["succeeded"] * 8
    by_temperature = sorted(rows, key=lambda row: float(row["temp"]))
    assert float(by_temperature[0]["pressure"]) < 5 < 50 < float(by_temperature[-1]["pressure"])


def test_the_script_for_hyperqueue():
    isolated("sbatch", EXAMPLES / "hq/job.sh", needs=["slurmctld"])
    for task in range(1, 41):
        assert re.fullmatch(rf"task {task} ran on n[12]\n", Path(f"job-1/{task}.stdout").read_text())
    workers = json.loads(run("berth", "worker", "list", "--all", "--json", "--dir", "hq-server-1"))
    assert sorted(worker["host"] for worker in workers if worker["deadline"]) == ["n1", "n2"]


def test_in_slurm_an_executor_uses_every_node_and_its_ranks_form_one_world():
    Path("job.py").write_text("""
import berth, socket

def world(fails):
    from mpi4py import MPI
    if MPI.COMM_WORLD.rank == fails:
        raise KeyError(socket.gethostname())
    return socket.gethostname(), MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)

with berth.Executor(nodes=2, launcher="openmpi") as pool:
    print("value", pool.submit(world, None).result())
    print("error", repr(pool.submit(world, 1).exception()))
""")
    wrap = ["--nodes=2", "--exclusive", f"--wrap={sys.executable} job.py"]
    lines = isolated("sbatch", *wrap, needs=["slurmctld", "mpirun.openmpi"]).splitlines()
    assert {"value [('n1', 3), ('n2', 3)]", "value [('n2', 3), ('n1', 3)]"} & set(lines), lines
    assert {"error KeyError('n1')", "error KeyError('n2')"} & set(lines), lines
