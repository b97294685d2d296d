"""The process of one call, and the files by which it is handed over.

A call has a folder of its own:

    waiting          its search path, and then its function and arguments, as two pickles
    started          the same file, once an attempt has claimed it; cancelling removes `waiting`,
                     so exactly one of the two succeeds
    value.RANK       what the function returned
    error.ATTEMPT    its traceback as text, and the pickled exception

This file is run as a script for every call, so it imports little, and nothing of its package.
"""

from __future__ import annotations

import os
import pickle
import sys

WAITING, STARTED = "waiting", "started"


def value_file(folder: str, rank: int) -> str:
    return f"{folder}/value.{rank}"


def error_file(folder: str, attempt: int) -> str:
    return f"{folder}/error.{attempt}"


def read(path: str) -> object:
    with open(path, "rb") as file:
        return pickle.load(file)


def read_value(folder: str, has_ranks: bool) -> object:
    """With ranks, a list. Files are asked for by name, since NFS may show an old listing of the folder."""
    values = [read(value_file(folder, 0))]
    while has_ranks and os.path.exists(path := value_file(folder, len(values))):
        values.append(read(path))
    return values if has_ranks else values[0]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        # Importing the package for it would double the cost of a call.
        return globals()[name] if module == "berth._runner" else super().find_class(module, name)


def _write(path: str, rank: int, value: object) -> None:
    """The file appears whole or not at all."""
    import cloudpickle

    with open(partial := f"{path}.by-{rank}", "wb") as file:
        cloudpickle.dump(value, file)
    os.replace(partial, path)


def _write_error(path: str, rank: int, error: BaseException) -> None:
    import traceback

    import cloudpickle

    # Without our own frame.
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = traceback.format_exception_only(type(error), error)[-1].strip()
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    # Of several ranks, the first to fail has the cause.
    if not os.path.exists(path):
        _write(path, rank, (summary, text, pickled))


def main(folder: str, has_ranks: bool) -> None:
    rank = int(os.environ["BERTH_RANK"]) if has_ranks else 0
    attempt = int(os.environ["BERTH_ATTEMPT"])
    try:
        os.rename(f"{folder}/{WAITING}", f"{folder}/{STARTED}")
    except FileNotFoundError:
        if not os.path.exists(f"{folder}/{STARTED}"):
            sys.exit(f"the call in {folder} was cancelled, or this node does not see that folder")
    try:
        with open(f"{folder}/{STARTED}", "rb") as file:
            sys.path[:] = pickle.load(file)
            function, arguments, keywords = _Unpickler(file).load()
        _write(value_file(folder, rank), rank, function(*arguments, **keywords))
    except BaseException as error:
        _write_error(error_file(folder, attempt), rank, error)
        if has_ranks:
            # MPI's exit handler would wait for the other ranks, which wait for us.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1], has_ranks=sys.argv[2:] == ["ranks"])
