"""Which elements of a tensor a rank holds, saves or needs. Pure.

One form covers a whole tensor, a DTensor's shard, and a flat run of either, such as the planner gives out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Box(NamedTuple):
    """A block of a tensor, and the order in which its dimensions lie in memory, the outermost first."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> Box:
        return cls((0,) * len(shape), tuple(shape), tuple(range(len(shape)) if order is None else order))

    def view(self, flat: Tensor) -> Tensor:
        """Gives the box's shape to its elements."""
        undo = [self.order.index(dimension) for dimension in range(len(self.order))]
        return flat.view([self.sizes[dimension] for dimension in self.order]).permute(undo)

    def overlap(self, other: Box) -> tuple[slice, ...] | None:
        """The elements that are in both, as an index into this one."""
        index = tuple(
            slice(max(0, theirs - own), min(size, theirs + their_size - own))
            for own, size, theirs, their_size in zip(self.offsets, self.sizes, other.offsets, other.sizes)
        )
        return index if all(each.start < each.stop for each in index) else None


class Region(NamedTuple):
    """The elements from `start` up to `stop` of a box, counted as they lie in memory."""

    box: Box
    start: int
    stop: int

    @classmethod
    def all_of(cls, box: Box) -> Region:
        return cls(box, 0, math.prod(box.sizes))


def cover(needed: Region, pieces: Sequence[Region]) -> list[tuple[int, int, int]] | None:
    """Runs that make up `needed`, each as a place in `pieces`, a start and a stop. None if those of its box do not."""
    runs, reached = [], needed.start
    in_box = sorted((piece.start, place) for place, piece in enumerate(pieces) if piece.box == needed.box)
    for start, place in in_box:
        stop = min(pieces[place].stop, needed.stop)
        if start <= reached < stop:
            runs.append((place, reached, stop))
            reached = stop
    return runs if reached == needed.stop else None
