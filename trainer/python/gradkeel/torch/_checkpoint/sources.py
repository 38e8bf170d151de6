"""Finds the newest save that is whole: in the sidecars' memory, or on disk.

These are collectives, on the thread that calls `restore`. Every rank gets the same answer.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._snapshots import disk
from ..._snapshots.parts import CheckpointError, Part, Save, tell
from .ranks import Ranks, cause_of, describe_ranks
from .reader import Source


class InMemory(NamedTuple):
    whole: Source | None
    lost: str  # what is missing of a newer save, if that was whole once


def find_in_memory(ranks: Ranks, held: Sequence[Part], open_part: Callable[[Part], Any]) -> InMemory:
    """`held` is what this rank's sidecar has."""
    found: dict[Save, dict[int, list[tuple[bool, int]]]] = collections.defaultdict(dict)
    sizes = {}
    for rank, parts in enumerate(ranks.gather([(each.save, each.rank, each.ranks, each.role) for each in held])):
        for part_of, number, size, role in parts:
            found[part_of].setdefault(number, []).append((role != "own", rank))
            sizes[part_of] = size
    newest_first = sorted(found, reverse=True)
    save = next((each for each in newest_first if len(found[each]) == sizes[each]), None)
    # A save begins only once the one before it is whole. So one that is not the first proves that there was another.
    lost = next((each for each in reversed(newest_first) if each.serial > 1), None) if save is None else None
    if save is None:
        missing = [] if lost is None else sorted(set(range(sizes[lost])) - found[lost].keys())
        return InMemory(None, f"no pod has what {describe_ranks(missing)} saved at step {lost.step}" if lost else "")

    # Each part is read by the rank of its number if possible, which spreads the work.
    best = [min(found[save][n], key=lambda each: (each[0], each[1] != n, each[1])) for n in range(sizes[save])]
    local = {each.rank: functools.partial(open_part, each) for each in held if each.save == save}
    has_copies = any(is_copy for is_copy, _ in best)
    origin, description = ("partner", "memory and a partner's copy") if has_copies else ("memory", "memory")
    return InMemory(Source(save, [rank for _, rank in best], local, origin, description), "")


def find_on_disk(
    ranks: Ranks, saves: Sequence[disk.StoredSave], on_damaged: Callable[[disk.StoredSave], str | None]
) -> Source | None:
    """The first of `saves` that is undamaged. Each part is verified by one rank.

    For each one before it, the first rank calls `on_damaged`, which may return the folder that it has moved to.
    """
    damaged: list[tuple[disk.StoredSave, str]] = []
    for stored in saves:
        damage = next(filter(None, ranks.each(functools.partial(_damage_of, stored, ranks))), None)
        if damage is not None:
            damaged.append((stored, damage))
            continue
        ranks.each(functools.partial(_warn_of, damaged if ranks.rank == 0 else [], stored.save.step, on_damaged))
        parts = range(stored.ranks)
        local = {number: functools.partial(stored.open, number, verified=True) for number in parts}
        return Source(stored.save, [number % ranks.size for number in parts], local, "disk", f"disk ({stored.folder})")
    if damaged:
        raise disk.Damaged("gradkeel: no save on disk is whole: " + "; ".join(damage for _, damage in damaged))
    return None


def _damage_of(stored: disk.StoredSave, ranks: Ranks) -> str | None:
    try:
        for number in range(ranks.rank, stored.ranks, ranks.size):
            stored.verify(number)
    except disk.Damaged as error:
        return cause_of(error)
    return stored.damage


def _warn_of(
    damaged: Sequence[tuple[disk.StoredSave, str]], step: int, on_damaged: Callable[[disk.StoredSave], str | None]
) -> None:
    for stored, damage in damaged:
        moved = on_damaged(stored)
        tell(
            f"warning: {damage}. Falling back from step {stored.save.step} to step {step}"
            + (f"; the damaged save is now {moved}" if moved else "")
        )


def refuse_to_overwrite(newest: Save, where: str) -> CheckpointError:
    return CheckpointError(
        f"gradkeel: {where} has a save of step {newest.step}, which this one would replace; call restore() first"
    )
