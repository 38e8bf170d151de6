"""Timings, the ratios between them, and their forms as JSON and as a table. All but `save` and `load` is pure."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

OURS = "gradkeel"
_UNITS = [(1.0, "s"), (1e3, "ms"), (1e6, "us")]

# The least ratio that is wanted, by work, gradkeel's variant and peer.
Goals = Mapping[tuple[str, str, str], float]


@dataclasses.dataclass(frozen=True)
class Timing:
    work: str
    implementation: str
    variant: str
    seconds: list[float]  # for one call, in each round
    size: int = 0  # of one rank's data, in bytes

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / self.median


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One of gradkeel's timings, and each peer's fastest variant at the same work."""

    ours: Timing
    peers: dict[str, Timing]
    goals: dict[str, float]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.ours.work, self.ours.variant]))

    def ratio(self, peer: str) -> float:
        return self.peers[peer].median / self.ours.median


def save(timings: Iterable[Timing], path: str) -> None:
    Path(path).write_text(json.dumps([dataclasses.asdict(each) for each in timings]))


def load(path: str | Path) -> list[Timing]:
    return [Timing(**each) for each in json.loads(Path(path).read_text())]


def describe_size(size: int) -> str:
    for unit, name in [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")]:
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} bytes"


def compare(timings: Sequence[Timing], goals: Goals) -> list[Comparison]:
    comparisons = []
    for ours in (each for each in timings if each.implementation == OURS):
        peers: dict[str, Timing] = {}
        for peer in (each for each in timings if each.work == ours.work and each.implementation != OURS):
            peers[peer.implementation] = min(peers.get(peer.implementation, peer), peer, key=lambda each: each.median)
        wanted = {peer: goal for (*row, peer), goal in goals.items() if row == [ours.work, ours.variant]}
        comparisons.append(Comparison(ours, peers, wanted))
    return comparisons


def as_json(comparisons: Sequence[Comparison], machine: str) -> str:
    def figures(timing: Timing) -> dict[str, Any]:
        return {"variant": timing.variant, "median": timing.median, "spread": timing.spread, "seconds": timing.seconds}

    results = [
        {
            "work": each.ours.work,
            "bytes": each.ours.size,
            **figures(each.ours),
            "peers": [
                {"name": name, "ratio": each.ratio(name), "goal": each.goals.get(name), **figures(peer)}
                for name, peer in each.peers.items()
            ],
        }
        for each in comparisons
    ]
    return json.dumps({"machine": machine, "results": results}, indent=2)


def describe_time(timing: Timing) -> str:
    scale, unit = next((each for each in _UNITS if timing.median * each[0] >= 0.9995), (1e9, "ns"))
    return f"{timing.median * scale:.3g} {unit} ±{timing.spread:.0%}"


def _ratio(comparison: Comparison, peer: str) -> str:
    ratio, goal = comparison.ratio(peer), comparison.goals.get(peer)
    text = f"{ratio:.{2 if ratio < 10 else 1}f}"
    return text if goal is None else f"{text} ({'goal' if ratio >= goal else 'short of'} {goal:.3g})"


def as_table(comparisons: Sequence[Comparison]) -> str:
    """In Markdown. After each peer's time comes how many times as fast gradkeel is."""
    peers = list(dict.fromkeys(peer for each in comparisons for peer in each.peers))
    rows = [["Work", OURS, "GB/s", *(title for peer in peers for title in (peer, "Ratio"))]]
    for each in comparisons:
        speed = f"{each.ours.size / each.ours.median / 1e9:.2f}" if each.ours.size else ""
        rows.append([each.name, describe_time(each.ours), speed])
        for peer in peers:
            rows[-1] += [describe_time(each.peers[peer]), _ratio(each, peer)] if peer in each.peers else ["", ""]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
