import os
import sys
import time
from pathlib import Path

import pytest

import berth
from support import FOUR, ROOT, cli, processes_of

PROGRAM = Path(os.environ.get("BERTH_PROGRAM", ROOT / "target/debug/berth")).absolute()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home and current folder, with `berth` and this Python on the path."""
    for name in [name for name in os.environ if name.startswith(("BERTH_", "SLURM_", "PBS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BERTH_PROGRAM", str(PROGRAM))
    monkeypatch.setenv("BERTH_LISTEN", "127.0.0.1")
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}:{Path(sys.executable).parent}", prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    deadline = time.monotonic() + 60
    while (left := processes_of(tmp_path)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not left, "the test has left processes behind"


@pytest.fixture
def client():
    with berth.local(topology=FOUR) as client:
        yield client


@pytest.fixture
def pool(client):
    pool = berth.Executor(client)
    yield pool
    # A test that has failed may have left calls at a gate.
    for job in client.jobs():
        job.cancel()
    pool.shutdown()


@pytest.fixture
def server(home):
    """A client of a real server in `~/.berth`, with no worker yet."""
    cli("server", "start", "--detach")
    try:
        with berth.Client() as client:
            yield client
    finally:
        cli("server", "stop")
