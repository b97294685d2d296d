"""Writing a call into its folder, and reading how it ended. `_runner` describes the files."""

from __future__ import annotations

import codecs
import concurrent.futures
import contextlib
import marshal
import operator
import os
import pickle
import sys
import types
from typing import IO, Any, cast

import cloudpickle

from . import _runner
from ._errors import CallError, RemoteTraceback, UsageError
from ._future import Future, has_no_value
from ._job import Job


class Unmet(Exception):
    """An argument is a future that has failed or was cancelled."""

    def __init__(self, need: concurrent.futures.Future[Any]) -> None:
        self.need = need


def _main() -> types.ModuleType:
    return sys.modules["__main__"]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Puts its value in the place of each future, however deep that lies."""

    def __init__(self, file: IO[bytes], future: Future[Any]) -> None:
        super().__init__(file)
        self._future = future
        # The functions and classes of our script that the call uses.
        self.of_main: dict[str, object] = {}

    def reducer_override(self, thing: object) -> Any:
        # Newer cloudpickles drop the file's name, and with it the source lines of tracebacks.
        if isinstance(thing, types.CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, (type, types.FunctionType)):
            name = thing.__name__
            if vars(_main()).get(name) is thing:
                self.of_main[name] = thing
        if not isinstance(thing, concurrent.futures.Future):
            return super().reducer_override(thing)
        if has_no_value(thing):
            raise Unmet(thing)
        # The value goes from file to file, and the server keeps the order.
        if isinstance(thing, Future) and thing._dir == self._future._dir and thing._hold():
            self._future._needs.append(thing)
            return _runner.read_value, (thing._folder, thing._has_ranks)
        if not thing.done():
            raise UsageError("an argument is an unfinished future from elsewhere; pass its result()")
        if has_no_value(thing):
            raise Unmet(thing)
        return operator.getitem, ([thing.result()], 0)


def write(future: Future[Any], call: object) -> list[str]:
    """Gives the command that runs it."""
    with open(f"{future._folder}/{_runner.WAITING}", "wb") as file:
        script = getattr(_main(), "__file__", None)
        search_path = [os.path.abspath(entry) for entry in sys.path]
        pickle.dump((search_path, sys.argv, script and os.path.abspath(script)), file)
        pickler = _Pickler(file, future)
        pickler.dump(call)
        pickler.dump(dict(pickler.of_main))
    return [sys.executable, _runner.__file__, future._folder, *(["ranks"] if future._has_ranks else [])]


def print_output(job: Job) -> None:
    """Whole, as `berth run` does, so that the lines of different calls do not mix."""
    for stream, is_stderr in ((sys.stdout, False), (sys.stderr, True)):
        for text in codecs.iterdecode(job.read(stderr=is_stderr), "utf-8", "replace"):
            # Our own output may be closed or missing, which is no fault of the call.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.write(text)
                stream.flush()


def read_error(future: Future[Any], job: Job) -> BaseException:
    """Of a call whose job has failed."""
    task = next(job.tasks())
    try:
        stored = _runner.read(_runner.error_file(future._folder, task.attempts))
    except OSError:
        return CallError(job.why())
    # Such as one that its handler of TERM raised at the time limit.
    if task.outcome not in ("exited", "signalled"):
        return CallError(job.why())
    summary, text, pickled = cast("tuple[str, str, bytes]", stored)
    error: BaseException
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(f"the call raised an exception that cannot be pickled: {summary}")
    # A frozen dataclass refuses an assignment.
    object.__setattr__(
        error, "__cause__", RemoteTraceback(f"in job {job.id} on {task.host}\n{text.rstrip()}")
    )
    return error
