"""What a module counts as in a fingerprint. Nothing is imported to find out.

A library counts as its name and version. A module of the user's own counts as its source and all that this
imports, since a call that imports it runs all of that.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import pkgutil
import sys
import threading
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_STANDARD_LIBRARY = os.path.realpath(os.path.dirname(os.__file__)) + "/"
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
# The pause between two looks at the sources, for each file: about ten times what its `stat` takes.
_PAUSE_PER_FILE_S = 20e-6


class Import(NamedTuple):
    """As `from MODULE import MEMBERS`, with `level` leading dots."""

    module: str
    level: int = 0
    members: tuple[str, ...] = ()

    def candidates(self, package: str | None) -> list[str]:
        """The modules that it may load. Only the files can tell which members are modules."""
        try:
            name = importlib.util.resolve_name("." * self.level + self.module, package)
        except ImportError:
            return []
        return [name, *(f"{name}.{member}" for member in self.members)]


def imports_by_text(names: Collection[str], constants: Iterable[object]) -> list[Import]:
    """In code that imports through a function, any text may be a module's name."""
    if "import_module" not in names and "__import__" not in names:
        return []
    texts = (text for text in constants if isinstance(text, str))
    return [Import(text) for text in texts if all(map(str.isidentifier, text.split(".")))]


class _Place(NamedTuple):
    file: str | None
    # Where a package has its modules.
    folders: tuple[str, ...]


class _Source(NamedTuple):
    stamp: object
    digest: bytes
    imports: list[Import]


_lock = threading.Lock()
_read: dict[str, _Source] = {}
_edits = 0
_next_look = 0.0


def edits() -> int:
    """How often a source has changed after it went into a fingerprint."""
    global _edits, _next_look
    if not _read or time.monotonic() < _next_look:
        return _edits
    with _lock:
        for file, before in list(_read.items()):
            if _stamp(file) != before.stamp:
                _read[file] = _parse(file)
                if _read[file].digest != before.digest:
                    _edits += 1
                    _digest.cache_clear()
        _next_look = time.monotonic() + _PAUSE_PER_FILE_S * len(_read)
        return _edits


def look_again() -> None:
    """Modules may have been added or installed since the last executor of this process."""
    global _next_look
    with _lock:
        _next_look = 0.0
        importlib.invalidate_caches()
        for memory in (_digest, _library, _is_library):
            memory.cache_clear()


def digest(module: str) -> bytes:
    """As of the last call of `edits`."""
    with _lock:
        return _digest(module, loaded_file(module), tuple(sys.path))


def is_library(module: str) -> bool:
    return _is_library(module, loaded_file(module))


def loaded_file(module: str) -> str | None:
    # Not `getattr`, which makes a lazy module load.
    try:
        file = object.__getattribute__(sys.modules.get(module), "__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


@functools.cache
def _is_library(module: str, _file: str | None) -> bool:
    top = module.partition(".")[0]
    if top == "berth" or top in sys.builtin_module_names:
        return True
    # An extension may name a module that has no file of its own.
    place = _find(module) or _find(top)
    paths = [] if place is None else [place.file] if place.file else place.folders
    return bool(paths) and all(_library_folder(path) for path in paths)


def _library_folder(path: str) -> str | None:
    for parent in Path(path).parents:
        if parent.name in _LIBRARY_FOLDERS:
            return str(parent)
    is_standard = path in ("built-in", "frozen") or os.path.realpath(path).startswith(_STANDARD_LIBRARY)
    return _STANDARD_LIBRARY if is_standard else None


def _find(module: str) -> _Place | None:
    # The script counts by the functions that a call uses, not as a file.
    if module == "__main__" or not module:
        return None
    if file := loaded_file(module):
        return _Place(file, tuple(vars(sys.modules[module]).get("__path__", ())))
    specs = []
    if outer := module.rpartition(".")[0]:
        package = _find(outer)
        finders = map(pkgutil.get_importer, package.folders if package else ())
        specs = [finder.find_spec(module) for finder in finders if finder]
    else:
        with contextlib.suppress(ImportError, ValueError):
            specs = [importlib.util.find_spec(module)]
    folders: list[str] = []
    for spec in filter(None, specs):
        if spec.origin:
            return _Place(spec.origin, tuple(spec.submodule_search_locations or ()))
        folders += spec.submodule_search_locations or ()
    return _Place(None, tuple(folders)) if folders else None


@functools.cache
def _digest(module: str, _file: str | None, _search_path: tuple[str, ...]) -> bytes:
    found: dict[str, bytes] = {}
    seen, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if is_library(name):
            top = name.partition(".")[0]
            found[f"library {top}"] = _library(top)
        elif place := _find(name):
            outer = name.rpartition(".")[0]
            waiting.append(outer)
            if place.file:
                if place.file not in _read:
                    _read[place.file] = _parse(place.file)
                found[name] = _read[place.file].digest
                for statement in _read[place.file].imports:
                    waiting += statement.candidates(name if place.folders else outer)
            # `from package import *` loads the modules that `__all__` lists.
            if f"{name}.*" in seen:
                waiting += (inner.name for inner in pkgutil.iter_modules(place.folders, f"{name}."))
        elif name.endswith(".*"):
            seen.discard(name[:-2])
            waiting.append(name[:-2])
    return hashlib.sha256(ascii(sorted(found.items())).encode()).digest()


def _stamp(file: str) -> object:
    # A module in a zip file has that file's stamp.
    try:
        status = os.stat(file)
    except NotADirectoryError:
        return _stamp(os.path.dirname(file))
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _parse(file: str) -> _Source:
    stamp = _stamp(file)
    try:
        content = Path(file).read_bytes()
    except OSError:
        content = ascii(stamp).encode()
    imports: list[Import] = []
    # What does not parse, such as an extension, counts as its bytes.
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if file.endswith(".py"):
            tree = ast.parse(content)
            imports = list(_imports(tree))
            # This has neither comments nor positions.
            content = ast.dump(tree).encode()
    return _Source(stamp, hashlib.sha256(content).digest(), imports)


def _imports(tree: ast.AST) -> Iterator[Import]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield Import(node.module or "", node.level, tuple(alias.name for alias in node.names))
        elif isinstance(node, ast.Call):
            called = [getattr(node.func, field, "") for field in ("id", "attr")]
            yield from imports_by_text(called, (getattr(given, "value", None) for given in node.args))


@functools.cache
def _library(top: str) -> bytes:
    """Empty for the standard library, since every fingerprint has Python's version."""
    place = None if top == "berth" else _find(top)
    paths = [] if place is None else [place.file] if place.file else place.folders
    versions: list[object] = []
    for path in paths:
        folder = _library_folder(path)
        if folder and folder != _STANDARD_LIBRARY:
            versions += _distributions(Path(folder), top) or [_stamp(path)]
    return hashlib.sha256(ascii(versions).encode()).digest() if versions else b""


def _distributions(folder: Path, top: str) -> list[object]:
    """Name and version of those that installed `top`, and the checksums that they list for its files.

    The checksums tell when a package of one's own was installed again under the same version.
    """
    every = sorted([*folder.glob("*.dist-info"), *folder.glob("*.egg-info")])
    namesakes = [info for info in every if info.name.lower().startswith(f"{top.lower()}-")]
    for infos in (namesakes, every):
        found: list[object] = []
        for info in infos:
            lines = _lines(info / "RECORD")
            files = [
                line for line in lines if line.startswith((f"{top}/", f"{top}.")) and ".pyc," not in line
            ]
            # The installer's own notes differ from one installation to the next.
            files = [line for line in files if ".dist-info/" not in line]
            if files or top in _lines(info / "top_level.txt"):
                found.append((info.name, sorted(files)))
        if found:
            return found
    return []


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text("utf-8", "replace").splitlines()
    except OSError:
        return []
