"""What a function's code does and names, without where it stands in which file."""

from __future__ import annotations

import dis
import functools
import hashlib
from types import CodeType
from typing import NamedTuple

from ._sources import Import, imports_by_text

_LOADS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Summary(NamedTuple):
    """Of some code and all the code nested in it."""

    digest: bytes
    globals: tuple[str, ...]
    # Every name, so also those of the attributes that it may take from a module.
    names: tuple[str, ...]
    imports: tuple[Import, ...]


def summary(code: CodeType) -> Summary:
    # Python's equality of code leaves out some fields, so the identity is part of the key.
    return _summary(id(code), code)


# More functions than a call reaches. The bound is for programs that make code as they run.
@functools.lru_cache(maxsize=4096)
def _summary(_identity: int, code: CodeType) -> Summary:
    globals_: set[str] = set()
    names = set(code.co_names)
    imports = imports_by_text(names, code.co_consts)
    steps: list[tuple[str, object]] = []
    operands: list[object] = []
    for step in dis.get_instructions(code):
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname in _LOADS_A_GLOBAL:
            globals_.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            level, members = operands[-2:]
            assert isinstance(level, int)
            imports.append(Import(step.argval, level, members if isinstance(members, tuple) else ()))
        elif step.opname == "STORE_NAME" and step.argval == "__firstlineno__":
            # Since Python 3.13, the body of a class loads its line number.
            steps.pop()
        is_constant = step.opcode in dis.hasconst
        steps.append((step.opname, _constant(code.co_consts[step.arg or 0]) if is_constant else step.arg))
        operands.append(step.argval)
    for inner in (summary(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        globals_.update(inner.globals)
        names.update(inner.names)
        imports += inner.imports
    whole = (
        steps,
        # No step loads the docstring, which comes first.
        [first for first in code.co_consts[:1] if isinstance(first, str)],
        (code.co_name, code.co_flags, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        getattr(code, "co_exceptiontable", None),
    )
    digest = hashlib.sha256(ascii(whole).encode()).digest()
    return Summary(digest, tuple(sorted(globals_)), tuple(sorted(names)), tuple(imports))


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return f"code {summary(value).digest.hex()}"
    if isinstance(value, tuple):
        return f"({','.join(map(_constant, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_constant, value)))}}}"
    # Python refuses to write a huge integer in decimal.
    return hex(value) if type(value) is int else ascii(value)
