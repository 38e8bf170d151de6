"""The ranks that share a Checkpointer, and the few collectives that it makes among them.

They run on the caller's thread. Ranks are numbered within the group. With no process group there is one rank.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from ..._snapshots.parts import CheckpointError
from .._any_group import AnyGroup

_Result = TypeVar("_Result")


def describe_ranks(ranks: Sequence[int]) -> str:
    """`ranks` is sorted."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return "ranks " + ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")


def cause_of(error: BaseException) -> str:
    is_own = isinstance(error, CheckpointError) or str(error).startswith("gradkeel: ")
    return str(error).removeprefix("gradkeel: ") if is_own else f"{type(error).__name__}: {error}"


class Ranks:
    def __init__(self, group: AnyGroup | None = None) -> None:
        self._group = group
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)
        self.in_job = group.ranks if group else [0]
        self._positions = {rank: position for position, rank in enumerate(self.in_job)}
        self._subsets: dict[Any, tuple[int, ...]] = {}
        self.all = tuple(range(self.size))

    def among(self, job_ranks: Iterable[int]) -> tuple[int, ...]:
        """Those of the job's ranks that are in this group."""
        subset = tuple(sorted(self._positions[rank] for rank in job_ranks if rank in self._positions))
        return self.all if subset == self.all else subset

    def shared_with(self, group: dist.ProcessGroup) -> tuple[int, ...]:
        if group not in self._subsets:
            self._subsets[group] = self.among(dist.get_process_group_ranks(group)) if self._group else self.all
        return self._subsets[group]

    def gather(self, value: _Result) -> list[_Result]:
        return self._group.gather_objects(value) if self._group and self.size > 1 else [value]

    def gather_numbers(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """One collective, where `gather` takes two. Every rank gives equally many numbers, from 0 to 2**64 - 1."""
        if self._group is None or self.size == 1:
            return [tuple(numbers)]
        row = struct.Struct(f"<{len(numbers)}Q")
        return list(row.iter_unpack(self._group.all_gather_bytes(row.pack(*numbers))))

    def maxima(self, values: Sequence[float]) -> list[float]:
        return self._group.maxima(values) if self._group and self.size > 1 else list(values)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if self._group and self.size > 1:
            self._group.broadcast(tensor, root)

    def each(self, work: Callable[[], _Result]) -> list[_Result]:
        """What `work` returns on every rank. If it raises on any, all raise."""
        try:
            result, failure = work(), None
        except Exception as error:
            result, failure = None, error
        gathered: list[Any] = self.gather((result, None if failure is None else cause_of(failure)))
        causes = [cause for _, cause in gathered]
        first = next(filter(None, causes), None)
        if first is None:
            return [result for result, _ in gathered]
        failed = [rank for rank, cause in enumerate(causes) if cause == first]
        where = "" if len(failed) == self.size else f"on {describe_ranks(failed)}: "
        raise CheckpointError(f"gradkeel: {where}{first}") from (
            None if isinstance(failure, CheckpointError) else failure
        )

    def raise_together(self, failure: BaseException | None) -> None:
        """Raises on all ranks if any has a failure."""

        def raise_own() -> None:
            if failure is not None:
                raise failure

        self.each(raise_own)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """A rank on which the block raises keeps that exception, and the others raise CheckpointError."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(CheckpointError):
                self.raise_together(error)
            raise
        self.raise_together(None)
