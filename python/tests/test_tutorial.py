"""Types the tutorial's commands into one shell, and compares what they print with what the page shows.

The cluster is a real Slurm with two nodes. GPUs are only those of a described machine.
"""

import re
import shutil
import socket
from pathlib import Path

from support import ROOT
from test_examples import blocks, isolated, run

PAGE = (ROOT / "docs/tutorial.md").read_text()
CLUSTER, GPUS = PAGE.index("\n## The same sweep on a cluster"), PAGE.index("\n## With GPUs")
# Starts what each command prints.
MARK = "\x1e"


def prepare(part):
    """Saves the page's files, and a script of this part's commands. Gives each with the output shown."""
    for name, text in re.findall(r"\sas\s`(\S+)`:\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        Path(name).write_text(text)
    _, *pieces = re.split(r"^\$ ((?:.*\\\n)*.*)\n", "".join(blocks(part, "console")), flags=re.MULTILINE)
    shown = list(zip(pieces[::2], pieces[1::2], strict=True))
    # The mark must not change `$?`, which the page prints.
    start = f"exec 2>&1\nmark() {{ local code=$?; printf '{MARK}'; return $code; }}\n"
    Path("typed.sh").write_text(start + "".join(f"mark\n{command}\n" for command, _ in shown) + "exit 0\n")
    return shown


def general(output):
    """Without this machine's folder and name, measured times, and the widths of columns."""
    output = output.replace(str(Path.cwd()), "/home/you/tutorial")
    output = re.sub(r" +", " ", output)
    host = re.escape(socket.gethostname().split(".")[0])
    output = re.sub(rf"^(\d+) {host}\S* ", r"\1 login ", output, flags=re.MULTILINE)
    output = re.sub(r"succeeded [\d.]+ [\d.]+$", "succeeded WALL CPU", output, flags=re.MULTILINE)
    return re.sub(r"(failed|timed out) after \S+", r"\1 after TIME", output)


def compare(shown, printed):
    for (command, expected), output in zip(shown, printed.split(MARK)[1:], strict=True):
        assert general(output) == general(expected), f"{command}\n\n{printed}"


def test_on_a_laptop():
    shown = prepare(PAGE[:CLUSTER])
    compare(shown, run("bash", "typed.sh"))


def test_on_a_cluster_with_mpi():
    shown = prepare(PAGE[CLUSTER:GPUS])
    compare(shown, isolated("login", "bash", "typed.sh", needs=["slurmctld", "mpicc"]))


def test_the_plan_for_gpus():
    shown = prepare(PAGE[GPUS:])
    shutil.copy(ROOT / "crates/berth-hpc/tests/data/polaris.xml", "node.xml")
    compare(shown, run("bash", "typed.sh"))
