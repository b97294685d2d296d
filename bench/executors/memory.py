"""Memory, as the kernel counts it."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Of a page's entry in /proc/PID/pagemap.
ENTRY_BYTES = 8
IS_PRESENT, IS_OF_FILE_OR_SHARED = 1 << 63, 1 << 61


class Backing(NamedTuple):
    """The resident pages under a range of one process's addresses."""

    private_pages: int
    # By device and inode, the numbers of pages in that file. Whoever maps one of them has the same memory.
    shared_pages: dict[tuple[str, str], set[int]]


def backing(address: int, length: int) -> Backing:
    first, end = address // mmap.PAGESIZE, -(-(address + length) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(first * ENTRY_BYTES)
        entries = memoryview(pagemap.read((end - first) * ENTRY_BYTES)).cast("Q")
    with open("/proc/self/maps") as maps:
        mappings = [line.split()[:5] for line in maps]
    private = 0
    shared: dict[tuple[str, str], set[int]] = {}
    for span, _, offset, device, inode in mappings:
        low, high, in_file = (int(text, 16) // mmap.PAGESIZE for text in (*span.split("-"), offset))
        for page in range(max(low, first), min(high, end)):
            if entries[page - first] & IS_OF_FILE_OR_SHARED:
                shared.setdefault((device, inode), set()).add(in_file + page - low)
            elif entries[page - first] & IS_PRESENT:
                private += 1
    return Backing(private, shared)


def distinct_bytes(backings: list[Backing]) -> int:
    """What they take together. Unlike a sum of Pss, it does not shrink if a third process maps them too."""
    shared = {(file, page) for one in backings for file, pages in one.shared_pages.items() for page in pages}
    return (sum(one.private_pages for one in backings) + len(shared)) * mmap.PAGESIZE


def peak_mib(pids: Iterable[int]) -> float:
    """The sum of each one's highest resident size so far."""
    kib = 0
    for pid in pids:
        with open(f"/proc/{pid}/status") as status:
            kib += next(int(line.split()[1]) for line in status if line.startswith("VmHWM:"))
    return kib / 1024


def children(pid: int) -> Iterator[tuple[int, list[str]]]:
    """Each with its command line."""
    for thread in os.listdir(f"/proc/{pid}/task"):
        # A thread may end meanwhile.
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/task/{thread}/children") as listed:
            for child in listed.read().split():
                with open(f"/proc/{child}/cmdline") as words:
                    yield int(child), words.read().split("\0")
