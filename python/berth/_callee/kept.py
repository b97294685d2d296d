"""An interpreter that serves one call after another.

Its standard input is a socket to the worker, whose side is `crates/berth-worker/src/interpreters/channel.rs`.
An entry is a `Call`, or the path of a file that has one. An answer ends in the name of this host.
"""

from __future__ import annotations

import ctypes
import itertools
import marshal
import os
import struct
import sys
from collections.abc import Sequence
from typing import Any

from . import answers, packing
from .stage import Call, Setup, Stage

CALL_HEAD, ANSWER_HEAD = struct.Struct("<II"), struct.Struct("<BI")
OF_PLACE = (b"BERTH_", b"OMP_", b"CUDA_VISIBLE_", b"ROCR_VISIBLE_", b"ZE_AFFINITY_")


class _Place:
    """The folder and the variables that say where a call is, whatever the one before has done to them."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._variables = {name: value for name, value in os.environb.items() if name.startswith(OF_PLACE)}
        # Comparing with `os.environb` itself would take as long as a call.
        self._present = vars(os.environb).get("_data", os.environb)

    def change(self, variables: bytes) -> None:
        for variable in variables.split(b"\0")[:-1]:
            name, is_set, value = variable.partition(b"=")
            if is_set:
                self._variables[name] = os.environb[name] = value
            else:
                self._variables.pop(name, None)
                os.environb.pop(name, None)
        if not self._variables.items() <= self._present.items():
            os.environb.update(self._variables)
        os.chdir(self._folder)


def main(setup_file: str) -> None:
    # Calls and their children read nothing there, as for any task.
    channel = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    setup, pid, host = Setup(*packing.load(setup_file)), os.getpid(), os.uname().nodename
    stage, flush_c_streams = Stage(setup), ctypes.CDLL(None).fflush
    prefix, numbers = f"{setup.prefix}{os.urandom(8).hex()}-", itertools.count()

    def write(parts: Sequence[Any]) -> str:
        packing.write_new(path := f"{prefix}{next(numbers)}", parts)
        return path

    failure, place = stage.initialize(write), _Place()
    with open(channel, "rb") as calls:
        while head := calls.read(CALL_HEAD.size):
            variables, entry = map(calls.read, CALL_HEAD.unpack(head))
            place.change(variables)
            kind, packed = failure or (
                stage.answer(_call_in(entry), write) if entry else (answers.VALUE, None)
            )
            # Its output must be there before its answer is.
            for stream in sys.stdout, sys.stderr:
                try:  # noqa: SIM105, since `suppress` costs as much as a call
                    stream.flush()
                except (OSError, ValueError, AttributeError):
                    pass
            flush_c_streams(None)
            # A child that the call has forked, and that has not exited.
            if os.getpid() != pid:
                os._exit(kind != answers.VALUE)
            answer = marshal.dumps((kind, packed, host if kind else None))
            unsent = ANSWER_HEAD.pack(kind != answers.VALUE, len(answer)) + answer
            while unsent:
                unsent = unsent[os.write(channel, unsent) :]


def _call_in(entry: bytes) -> Call:
    fields = marshal.loads(entry)
    return Call(*(packing.load(fields) if type(fields) is str else fields))
