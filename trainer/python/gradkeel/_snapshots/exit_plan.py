"""The exit program's decisions: which parts are worth keeping, whom to ask, and how long to wait. Pure functions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .parts import Part, Save

ASKED_AT_ONCE = 16

# Pods that are deleted together have all begun to leave within this time.
SECONDS_TO_TRUST_A_STAY = 2.0

# Longer than the above, which another pod may spend before its first write.
_SHORTEST_PATIENCE = 3.0


def by_checkpointer(parts: Iterable[Part]) -> list[list[Part]]:
    """In the same order on every pod, so that all write the same save at the same time."""
    groups: dict[str, list[Part]] = {}
    for part in sorted(parts, key=lambda part: (part.name, part.save, part.rank)):
        groups.setdefault(part.name, []).append(part)
    return list(groups.values())


def saves_of(parts: Iterable[Part]) -> list[Save]:
    """Newest first."""
    return sorted({part.save for part in parts}, reverse=True)


def worth_keeping(parts: Sequence[Part]) -> list[Part]:
    """Of one Checkpointer's parts, those whose save may be whole.

    A save cannot be if one of this pod's ranks has a part of an earlier save of the same run, but none of that one.
    """
    own = [part for part in parts if part.role == "own"]

    def may_be_whole(save: Save) -> bool:
        earlier = {part.rank for part in own if part.save.run == save.run and part.save.serial < save.serial}
        return earlier <= {part.rank for part in parts if part.save == save}

    return [part for part in parts if may_be_whole(part.save)]


def likely_holders(parts: Iterable[Part], worker: int, workers: int) -> list[int]:
    """The other workers that these parts were sent to or came from. A number from before a resize may name none."""
    return sorted({part.partner for part in parts if 0 <= part.partner < workers} - {worker})


def rounds_of_asking(worker: int, workers: int) -> list[list[int]]:
    """All other workers, in groups that are asked at once. Nobody goes on past the first unless a pod in it stays.

    A scale-down deletes the last pods of an entry of `workers`, so the first group has the lowest numbers, and a
    sample of the rest for the other entries. The later groups start at a different place for each worker.
    """
    others = [each for each in range(workers) if each != worker]
    if len(others) <= ASKED_AT_ONCE:
        return [others] if others else []
    half = ASKED_AT_ONCE // 2
    higher = others[half:]
    sample = [higher[index * len(higher) // half] for index in range(half)]
    rest = [each for each in higher if each not in sample]
    later = [rest[start : start + ASKED_AT_ONCE] for start in range(0, len(rest), ASKED_AT_ONCE)]
    first = worker % len(later)
    return [others[:half] + sample, *later[first:], *later[:first]]


def receivers_for(part: Part, staying: Collection[int]) -> list[int]:
    """In the order to try them. It depends on the part alone, so two pods that hold it choose the same receiver."""
    ordered = sorted(staying)
    first = part.rank % len(ordered) if ordered else 0
    return ordered[first:] + ordered[:first]


def order_of_sending(parts: Iterable[Part]) -> list[Part]:
    """Oldest first: if there is room for one save only, it must be the one that is known to be whole."""
    return sorted(parts, key=lambda part: (part.save, part.role == "copy", part.rank))


def patience(longest_pause: float) -> float:
    """The seconds without a change after which nobody is taken to be writing, given this pod's slowest write."""
    return max(_SHORTEST_PATIENCE, 2 * longest_pause)


class Progress(NamedTuple):
    """The sizes of some files, and when they were last seen to change."""

    sizes: Mapping[str, int]
    changed_at: float

    def updated(self, sizes: Mapping[str, int], now: float) -> Progress:
        return self if sizes == self.sizes else Progress(sizes, now)
