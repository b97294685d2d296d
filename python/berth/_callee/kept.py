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

    with open(channel, "rb") as calls:
        while head := calls.read(CALL_HEAD.size):
            variables, entry = map(calls.read, CALL_HEAD.unpack(head))
            for variable in variables.split(b"\0")[:-1]:
                name, is_set, value = variable.partition(b"=")
                if is_set:
                    os.environb[name] = value
                else:
                    os.environb.pop(name, None)
            kind, packed = stage.answer(_call_in(entry), write) if entry else (answers.VALUE, None)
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
