"""The process of one call, and the files by which it is handed over.

A call has a folder of its own:

    waiting          three pickles: the caller's search path, `argv` and script; the function and its
                     arguments; and what these use of that script, by name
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
import types
from io import BufferedIOBase, BytesIO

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


def _without_constructor(kind: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    """Python would call the class with the message, which is rarely what its constructor takes."""
    built_in: type[BaseException] = next(
        base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    error = built_in.__new__(kind, *arguments)
    built_in.__init__(error, *arguments)
    return error


def _set_attributes(error: BaseException, attributes: dict[str, object]) -> None:
    """Also those of a frozen dataclass."""
    for name, value in attributes.items():
        object.__setattr__(error, name, value)


def _taken_apart(error: BaseException) -> tuple[object, ...]:
    """As `__reduce__` gives it. That leaves out slots, which the constructor would have filled."""
    kind, arguments, *state = tuple(error.__reduce__())
    attributes = dict(*state)
    for base in type(error).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(error, name):
                attributes[name] = getattr(error, name)
    return _without_constructor, (kind, arguments), attributes, None, None, _set_attributes


def _dump(value: object, file: BufferedIOBase) -> None:
    import cloudpickle

    def is_in_python(thing: object, method: str) -> bool:
        return isinstance(getattr(type(thing), method), types.FunctionType)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: object) -> object:
            if (
                isinstance(thing, BaseException)
                and (is_in_python(thing, "__init__") or is_in_python(thing, "__new__"))
                and not (is_in_python(thing, "__reduce__") or is_in_python(thing, "__reduce_ex__"))
                and not is_in_python(thing, "__setstate__")
                and type(thing) not in self.dispatch_table
            ):
                return _taken_apart(thing)
            return super().reducer_override(thing)

    Pickler(file).dump(value)


def _write(path: str, rank: int, value: object) -> None:
    """The file appears whole or not at all."""
    with open(partial := f"{path}.by-{rank}", "wb") as file:
        _dump(value, file)
    os.replace(partial, path)


def _write_error(path: str, rank: int, error: BaseException) -> None:
    import traceback

    # Without our own frame.
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = traceback.format_exception_only(type(error), error)[-1].strip()
    try:
        _dump(error, file := BytesIO())
        pickled = file.getvalue()
    except Exception:
        pickled = b""
    # Of several ranks, the first to fail has the cause.
    if not os.path.exists(path):
        _write(path, rank, (summary, text, pickled))


def _stand_in_for(script: str | None) -> types.ModuleType:
    """Takes our place as `__main__`. The caller's script itself is not run again."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if script:
        module.__file__ = script
    return module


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
            sys.path[:], sys.argv[:], script = pickle.load(file)
            stand_in, unpickler = _stand_in_for(script), _Unpickler(file)
            function, arguments, keywords = unpickler.load()
            vars(stand_in).update(unpickler.load())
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
