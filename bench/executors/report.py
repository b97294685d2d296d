"""The figures as Markdown, and whether they meet the targets."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence

from .measure import ARRAY_BYTES, ARRAY_CALLS, TENTHS, Figures
from .pools import POOLS

ARRAY = f"{ARRAY_BYTES // 10**6} MB used by {ARRAY_CALLS} calls"
LABELS = {
    "start": "import and start, to the first value, s",
    "rate": "empty calls a second",
    "trip": "round trip of one call, ms",
    "few": f"{ARRAY} that read 3 elements, s",
    "first": "the same for a pool's first large array, s",
    "sum": f"{ARRAY} that sum it, s",
    "copies": "copies of it that the workers hold",
}
PEERS = ("dask", "parsl", "ray")

# The targets.
TIMES_BEST_RATE = 3
TIMES_RAYS_ARRAY = 1.5
CLIENT_MIB = 200
# A rate is level if the last three tenths keep this share of the first three's. Noise alone takes a tenth.
LEVEL_SHARE = 0.85
ENDS = 3
# An array does not end at the end of a page.
ONE_COPY = 1.01


def text(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}".rstrip(".")


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if lines[1:] else ""


def comparison(medians: dict[str, Figures]) -> str:
    def cell(name: str, row: str) -> str:
        if row not in medians[name]:
            return ""
        figure, ours = medians[name][row], medians.get("berth", {}).get(row)
        return f"{text(figure)} ({text(figure / ours)}x)" if ours and name != "berth" else text(figure)

    rows = ([label, *(cell(name, row) for name in medians)] for row, label in LABELS.items())
    return table(["", *(POOLS[name].title for name in medians)], (row for row in rows if any(row[1:])))


def long_map(figures: Figures, count: int) -> str:
    if not figures:
        return ""
    rows = [
        ("calls a second in each tenth", "; ".join(text(figures[f"tenth {tenth}"]) for tenth in TENTHS)),
        ("peak memory of the client's Python, MiB", text(figures["python"])),
        ("peak memory of the client's `berth` helpers, MiB", text(figures["helpers"])),
        ("peak memory of the server, MiB", text(figures["server"])),
    ]
    return table([f"{count:,} calls through `map`", "Berth"], rows)


def targets(medians: dict[str, Figures], long: Figures, count: int) -> str:
    """Only those for which all figures were measured."""
    verdicts = [*_against_peers(medians), *(_of_long_map(long, count) if long else [])]
    rows = ((target, measured, "met" if is_met else "**missed**") for target, measured, is_met in verdicts)
    return table(["Target", "Measured", ""], rows)


def _against_peers(medians: dict[str, Figures]) -> Iterator[tuple[str, str, bool]]:
    def of(row: str, *names: str) -> list[float]:
        found = [medians[name][row] for name in names if row in medians.get(name, {})]
        return found if len(found) == len(names) else []

    if rates := of("rate", "berth", *PEERS):
        ratio = rates[0] / max(rates[1:])
        target = f"empty calls: {TIMES_BEST_RATE} times the best of Dask, Parsl and Ray"
        yield target, f"{text(ratio)} times", ratio >= TIMES_BEST_RATE
    if rates := of("rate", "berth", "processpool"):
        ratio = rates[0] / rates[1]
        yield "empty calls: no fewer than ProcessPool", f"{text(ratio)} times", ratio >= 1
    if trips := of("trip", "berth", *PEERS):
        ratio = trips[0] / min(trips[1:])
        yield "round trip: below Dask, Parsl and Ray", f"{text(ratio)} times the best", ratio < 1
    for row, use in (("few", "3 elements read"), ("sum", "summed")):
        if times := of(row, "berth", "ray"):
            ratio = times[0] / times[1]
            target = f"array, {use}: within {TIMES_RAYS_ARRAY} times Ray's"
            yield target, f"{text(ratio)} times", ratio <= TIMES_RAYS_ARRAY
    for copies in of("copies", "berth"):
        yield "array: one copy", text(copies), copies <= ONE_COPY


def _of_long_map(figures: Figures, count: int) -> Iterator[tuple[str, str, bool]]:
    client = figures["python"] + figures["helpers"]
    yield f"{count:,} calls: the client under {CLIENT_MIB} MiB", f"{text(client)} MiB", client < CLIENT_MIB
    rates = [figures[f"tenth {tenth}"] for tenth in TENTHS]
    ratio = statistics.harmonic_mean(rates[-ENDS:]) / statistics.harmonic_mean(rates[:ENDS])
    measured = f"the last {ENDS} tenths at {text(ratio)} times the first {ENDS}"
    yield f"{count:,} calls: a level rate ({LEVEL_SHARE} times or more)", measured, ratio >= LEVEL_SHARE
