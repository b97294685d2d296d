"""A call sees what it would see in its caller's process, and raises what it would raise there."""

import errno
import json
import subprocess
import urllib.error
from dataclasses import dataclass
from pathlib import Path

import pytest

import berth
from support import Slotted, script


def test_a_call_sees_its_callers_arguments_and_script():
    process = script(
        """
        import argparse, json, multiprocessing, pickle, sys

        sys.argv[1:] = ["--size", "3"]

        class Point:
            x = 7

        def square(n):
            return n * n

        def call():
            parser = argparse.ArgumentParser()
            parser.add_argument("--size", type=int)
            with multiprocessing.get_context("fork").Pool(2) as inner:
                squares = inner.map(square, [2, 3])
            main = sys.modules["__main__"]
            point = pickle.loads(pickle.dumps(Point()))
            return [sys.argv, parser.parse_args().size, os.path.basename(main.__file__), squares, point.x]

        with berth.Executor() as pool:
            print(json.dumps(pool.submit(call).result()))
        """
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert json.loads(output) == [["script.py", "--size", "3"], 3, "script.py", [4, 9], 7]


def test_an_exception_comes_back_as_itself_whatever_its_constructor_takes(pool):
    class Two(Exception):
        def __init__(self, step, reason):
            super().__init__(f"step {step}: {reason}")
            self.step = step

    class Keyword(ValueError):
        def __init__(self, *, code):
            super().__init__("bad")
            self.code = code

    class Prefixing(Exception):
        def __init__(self, what):
            super().__init__(f"cannot {what}")

    class Missing(FileNotFoundError):
        def __init__(self, name):
            super().__init__(errno.ENOENT, "no input", name)

    @dataclass
    class Fields(Exception):
        step: int
        reason: str

    @dataclass(frozen=True)
    class Frozen(Exception):
        step: int

    def throw(make):
        raise make()

    cases = [
        (lambda: Two(3, "diverged"), "step"),
        (lambda: Keyword(code=4), "code"),
        (lambda: Prefixing("read"), "args"),
        (lambda: Missing("in.dat"), "filename"),
        (lambda: Slotted(3, "diverged"), "step"),
        (lambda: Fields(step=3, reason="diverged"), "reason"),
        (lambda: Frozen(3), "step"),
        (lambda: subprocess.CalledProcessError(returncode=2, cmd=["a"], output=b"x"), "output"),
        (lambda: urllib.error.ContentTooShortError("short", b"x"), "content"),
        (lambda: json.JSONDecodeError("bad", "{", 1), "pos"),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "start"),
    ]
    for make, field in cases:
        meant, error = make(), pool.submit(throw, make).exception()
        assert (type(error), str(error)) == (type(meant), str(meant))
        assert getattr(error, field) == getattr(meant, field)
        assert "in throw" in str(error.__cause__)
    assert pool.submit(lambda: [Two(3, "returned")]).result()[0].step == 3


def test_the_options_for_real_sites_are_keywords(client):
    Path("t.csv").write_text("a,1\n")
    job = client.submit(shell="echo {2}{1} $0", table="t.csv", no_header=True, shell_program="/bin/sh")
    assert b"".join(job.wait().read()) == b"1a /bin/sh\n"
    job = client.submit(shell="[[ a ]] && setsid -f sh -c 'sleep 1; echo late'", leftovers="wait", grace="0s")
    assert b"".join(job.wait().read()) == b"late\n"
    with pytest.raises(berth.UsageError, match="GNU parallel's"):
        client.submit(["echo", "{.}"], each_line=["a.txt"])
