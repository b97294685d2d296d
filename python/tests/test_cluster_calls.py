"""Kept interpreters on two real Slurm nodes. This file is also the job script, so that one allocation
serves every check.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import berth
from support import cli, until

NODES = {"n1", "n2"}
# A map's calls from this one on wait for a file, so that a kill falls in its middle.
CALLS, FIRST_GATED = 200, 100


def test_on_two_slurm_nodes():
    from test_examples import isolated

    wrap = ["--nodes=2", "--exclusive", f"--wrap={sys.executable} {__file__}"]
    lines = isolated("sbatch", *wrap, needs=["slurmctld", "mpirun.openmpi"]).splitlines()
    passed = [line.removeprefix("passed ") for line in lines if line.startswith("passed ")]
    assert passed == ["grid_search", "mpi", "shared_array", "killed_worker", "killed_server"], lines


def marked(name):
    return {path.suffix[1:] for path in Path().glob(f"{name}.*")}


def mark(name):
    Path(f"{name}.{socket.gethostname()}").touch()


def meet(name):
    """Returns once calls on both nodes have come here."""
    mark(name)
    until(lambda: marked(name) == NODES)


def grid_search(pool):
    import joblib
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    import berth.joblib  # noqa: F401

    def scores(scoring):
        grid = {"max_depth": [2, 4, 6, 8], "criterion": ["gini", "entropy"]}
        search = GridSearchCV(
            DecisionTreeClassifier(random_state=0), grid, scoring=scoring, error_score="raise"
        )
        return search.fit(*load_digits(return_X_y=True)).cv_results_["mean_test_score"].tolist()

    def on_both_nodes(tree, X, y):
        meet("scored")
        return tree.score(X, y)

    serial = scores(None)
    with joblib.parallel_config(backend="berth", executor=pool):
        assert scores(on_both_nodes) == serial
    assert len(set(serial)) == 8 and marked("scored") == NODES


def mpi(pool):
    def world():
        from mpi4py import MPI

        neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size
        return socket.gethostname(), neighbours, MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)

    ranks = pool.options(nodes=2, launcher="openmpi").submit(world).result()
    assert sorted(ranks) == [("n1", 1, 3), ("n2", 1, 3)]

    call = pool.options(ranks=4, nodes=2, cores=0.5).submit(world)
    assert sorted(call.result()) == [("n1", 2, 10)] * 2 + [("n2", 2, 10)] * 2
    info = cli("task", "info", f"{call.task.job.id}.{call.task.task}", "--json", "--dir", pool.client.dir)
    assert json.loads(info)["launcher"] == "builtin"


def shared_array(pool):
    import numpy

    def total(array):
        meet("summed")
        return socket.gethostname(), int(array.sum())

    array = numpy.arange(2_000_000)
    totals = pool.options(cores="all").map(total, [pool.put(array)] * 2)
    assert sorted(totals) == [("n1", array.sum()), ("n2", array.sum())]


def gated_map(pool, gate):
    """Returns once both nodes have a call at the gate. Each call gives a square, and its attempt."""

    def square(number):
        if number >= FIRST_GATED:
            mark(f"at-{gate}")
            until(Path(gate).exists)
            mark(f"past-{gate}")
        return number * number, int(os.environ["BERTH_ATTEMPT"])

    results = pool.map(square, range(CALLS))
    until(lambda: marked(f"at-{gate}") == NODES)
    return results


def attempts_of(results):
    squares, attempts = zip(*results)
    assert list(squares) == [number * number for number in range(CALLS)]
    return set(attempts)


def killed_worker(pool):
    results = gated_map(pool, "go")

    def workers():
        return json.loads(cli("worker", "list", "--json", "--dir", str(pool.client.dir)))

    [pid] = [worker["pid"] for worker in workers() if worker["host"] == "n2"]
    # Each node has its own process ids.
    kill = ["bash", "-c", f"kill -KILL {pid}"]
    subprocess.run(["srun", "--overlap", "--nodes=1", "--ntasks=1", "--nodelist=n2", *kill], check=True)
    until(lambda: [worker["host"] for worker in workers()] == ["n1"])
    Path("go").touch()
    assert attempts_of(results) == {1, 2}


def killed_server(pool):
    results = gated_map(pool, "on")
    os.kill(pid := json.loads(cli("server", "status", "--json"))["pid"], signal.SIGKILL)
    until(lambda: not Path(f"/proc/{pid}").exists())
    # So some calls end while no server runs.
    Path("on").touch()
    until(lambda: marked("past-on") == NODES)
    cli("server", "start", "--detach")
    assert attempts_of(results) == {1}


def check(pool, *checks):
    for each in checks:
        each(pool)
        print("passed", each.__name__, flush=True)


def main():
    with berth.Executor(reuse=True) as pool:
        check(pool, grid_search, mpi, shared_array, killed_worker)
    cli("server", "start", "--detach")
    with subprocess.Popen(["berth", "worker", "start", "--all-nodes"]):
        try:
            cli("worker", "wait", "2")
            with berth.Client() as client, berth.Executor(client, reuse=True) as pool:
                check(pool, killed_server)
        finally:
            cli("server", "stop")


if __name__ == "__main__":
    main()
