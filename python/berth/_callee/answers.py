"""How a call has ended: one of the three kinds below, and a packed thing."""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from .packing import Packed, Sink, Write

VALUE = 0
# The thing of these two is the exception's last line, its traceback, and the exception packed once more or
# None.
RAISED = 1
INITIALIZER_RAISED = 2

Answer = tuple[int, Packed]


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


def _is_in_python(thing: object, method: str) -> bool:
    return isinstance(getattr(type(thing), method), types.FunctionType)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    is_plain = True

    def reducer_override(self, thing: object) -> object:
        self.is_plain = False
        if (
            isinstance(thing, BaseException)
            and (_is_in_python(thing, "__init__") or _is_in_python(thing, "__new__"))
            and not (_is_in_python(thing, "__reduce__") or _is_in_python(thing, "__reduce_ex__"))
            and not _is_in_python(thing, "__setstate__")
            and type(thing) not in self.dispatch_table
        ):
            return _taken_apart(thing)
        return super().reducer_override(thing)


def pack(thing: object, write: Write) -> Packed:
    if thing is None or type(thing) in (bool, float):
        return pickle.dumps(thing)
    sink = Sink()
    pickler = _Pickler(sink, 5, sink.is_in_band)
    pickler.dump(thing)
    if pickler.is_plain and (plain := sink.plain()):
        return plain
    pickler.dump(None)
    return sink.packed(write, [])


def of_error(kind: int, error: BaseException, write: Write) -> Answer:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = traceback.format_exception_only(type(error), error)[-1].strip()
    try:
        packed = pack(error, write)
    except Exception:
        packed = None
    return kind, pack((summary, text, packed), write)


def of_call(make: Callable[[], Any], write: Write, failure: int = RAISED) -> Answer:
    try:
        return VALUE, pack(make(), write)
    except BaseException as error:
        return of_error(failure, error, write)
