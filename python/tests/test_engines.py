"""Real workflow engines on a real server. Nextflow's commands are in `crates/berth-hpc/tests/cli/hq.rs`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import FOUR, GATE, ROOT, cli, until

HERE = Path(__file__).parent

WORKFLOW = """
rule all:
    input: "sum.txt", "broken.txt", "second.txt"

rule square:
    output: "square/{n}.txt"
    threads: 2
    resources: mem="200MB", runtime="1h"
    shell: "echo $(({wildcards.n} * {wildcards.n})) {threads} $OMP_NUM_THREADS > {output}"

rule add:
    input: expand("square/{n}.txt", n=[2, 3])
    output: "sum.txt"
    resources: gpu=1
    shell: "awk '{{sum += $1}} END {{print sum}}' {input} > {output}; echo $CUDA_VISIBLE_DEVICES > gpu.txt"

rule broken:
    output: "broken.txt"
    shell: "test -e mended || {{ echo the input is $((6 * 7)) lines short >&2; exit 1; }}; touch {output}"

rule first:
    output: "first.txt"
    group: "pair"
    shell: "echo $BERTH_JOB > {output}"

rule second:
    input: "first.txt"
    output: "second.txt"
    group: "pair"
    shell: "echo $BERTH_JOB > {output}"
"""


@pytest.fixture(scope="module")
def engines():
    """The folder of their programs."""
    if sys.version_info < (3, 11) or not shutil.which("jq"):
        wanted = "it needs Python 3.11, for Snakemake, and jq, for AiiDA"
        assert os.environ.get("CI") != "true", wanted
        pytest.skip(wanted)
    folder = subprocess.check_output([ROOT / "scripts/venv", HERE / "engines.txt"], text=True)
    return Path(folder.strip(), "bin")


def worker(topology):
    cli("worker", "start", "--detach", "--topology", topology)


def jobs():
    return json.loads(cli("job", "list", "--json"))


def test_snakemake_runs_a_workflow_and_reports_its_failing_rule(engines, server):
    worker(ROOT / "crates/berth-hpc/tests/data/polaris.xml")
    cli("setup", "snakemake")
    Path("Snakefile").write_text(WORKFLOW)
    command = [engines / "snakemake", "--profile", "berth", "--keep-going"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1 and "Error in rule broken" in ran.stderr, ran.stderr

    by_name = {job["name"]: job for job in jobs()}
    states = {"square": "succeeded", "add": "succeeded", "pair": "succeeded", "broken": "failed"}
    assert {name: job["state"] for name, job in by_name.items()} == states, ran.stderr
    log = f"log {by_name['broken']['job']} --stderr"
    assert f"`berth {log}`" in ran.stderr and "42 lines short" in cli(*log.split())

    assert Path("square/3.txt").read_text() == "9 2 2\n" and Path("sum.txt").read_text() == "13\n"
    assert len(Path("gpu.txt").read_text().strip()) == 1
    assert Path("first.txt").read_text() == Path("second.txt").read_text()
    info = " ".join(cli("job", "info", str(by_name["square"]["job"])).split())
    assert "request 2 cores, 200 MiB of memory time request 1h00m time limit 1h00m" in info

    Path("mended").touch()
    subprocess.run(command, check=True)
    assert [(job["name"], job["state"]) for job in jobs()[5:]] == [("broken", "succeeded")]


def test_an_interrupted_snakemake_cancels_its_jobs(engines, server, monkeypatch):
    worker("core:1 pu:1")
    # Only the profile knows the state folder, and it needs quoting.
    Path("my state").symlink_to(".berth")
    cli("setup", "snakemake", "--dir", "my state", "my profile")
    Path("Snakefile").write_text(
        f"rule all:\n input: 'a', 'b'\nrule hold:\n output: '{{x,a|b}}'\n shell: 'touch started; {GATE}'\n"
    )
    with Path("said").open("w") as said:
        snakemake = subprocess.Popen(
            [engines / "snakemake", "--profile", "my profile"],
            env={**os.environ, "BERTH_DIR": "elsewhere"},
            stderr=said,
            # A shell leaves it ignored in what it starts with `&`.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        until(lambda: Path("started").exists() or snakemake.poll() is not None)
        assert snakemake.poll() is None, Path("said").read_text()
        until(lambda: Path("said").read_text().count("with external jobid") == 2)
        snakemake.send_signal(signal.SIGINT)
        until(lambda: [job["state"] for job in jobs()] == ["cancelled"] * 2)
        snakemake.wait()
    finally:
        snakemake.kill()
        snakemake.wait()


def test_aiida_submits_polls_and_kills(engines, server, home, monkeypatch):
    worker(FOUR)
    cli("setup", "hq", "bin")
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    subprocess.run([engines / "python", HERE / "aiida_calls.py"], check=True)
    assert Path("aiida-1/_scheduler-stdout.txt").read_text() == "0,1,2\n"
    assert Path("aiida-1/_scheduler-stderr.txt").read_text() == "oops\n"
    info = " ".join(cli("job", "info", "1").split())
    assert "request 3 cores, 100 MiB of memory time request 10m00s time limit 10m00s priority 3" in info
