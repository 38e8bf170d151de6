"""The C interface's plans, without PyTorch: owners for keys, on a group whose collectives are the caller's own.

Every rank of the group makes the same calls in the same order, so one thread at a time should use a plan. A call that
is bad on one rank raises on all. Outside a job there is no sidecar, and the placement is the default.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import _abi
from ._client import check
from ._store import Key, Shard, refusal_of, shards_of


class Members(NamedTuple):
    """A group, as one of its ranks sees it. All ranks are numbered as in the job."""

    rank: int
    world_size: int
    ranks: Sequence[int]
    all_gather: Callable[[bytes], bytes]  # joins equally long bytes from each rank, in the group's order


class Plan:
    """Owns a plan's handle. `number` tells a group's plans apart. Making one waits for no other rank."""

    def __init__(
        self,
        members: Members,
        name: str,
        number: int = 0,
        placement: _abi.Placement | None = None,
        follows_job: bool = True,  # or else it has the default placement, and the sidecar never hears of it
    ) -> None:
        self._library = _abi.library()
        self._handle = ctypes.c_void_p()
        # An exception cannot pass through C, so it is kept here and raised once the library has returned.
        errors: list[BaseException] = []

        def all_gather(context: int, own: int, gathered: int, size: int) -> int:
            try:
                ctypes.memmove(gathered, members.all_gather(ctypes.string_at(own, size)), size * len(members.ranks))
            except BaseException as error:
                errors.append(error)
                return 1
            return 0

        self._errors = errors
        self._options = _abi.PlanOptions(
            size=ctypes.sizeof(_abi.PlanOptions),
            rank=members.rank,
            world_size=members.world_size,
            rank_count=len(members.ranks),
            ranks=(ctypes.c_int * len(members.ranks))(*members.ranks),
            name=name.encode(),
            number=number,
            placement=placement or _abi.Placement(),
            socket_path=None if follows_job else b"",
            all_gather=_abi.AllGather(all_gather),
        )
        check(self._library.gradkeel_plan_create(self._options, self._handle))

    def submit(self, call: _abi.StoreCall, gpu_capacity: int = 0) -> None:
        status = self._library.gradkeel_plan_submit(self._handle, call, gpu_capacity)
        if self._errors:
            raise self._errors.pop()
        check(status)

    def refuse(self, error: Exception) -> None:
        """Sends the error in place of this rank's next call, so that every rank raises."""
        self.submit(refusal_of(error))

    def owners(self, key: Key) -> Sequence[Shard]:
        return shards_of(self._library.gradkeel_plan_owners, self._handle, key)

    def reserved(self) -> dict[int, int]:
        """The memory that its placement reserves, by rank."""
        sizes = [ctypes.c_uint64() for _ in range(self._options.world_size)]
        for rank, size in enumerate(sizes):
            check(self._library.gradkeel_plan_reserved(self._handle, rank, size))
        return {rank: size.value for rank, size in enumerate(sizes) if size.value}

    def report(self, kept_bytes: int) -> None:
        check(self._library.gradkeel_plan_report(self._handle, kept_bytes))

    def __del__(self) -> None:
        self._library.gradkeel_plan_release(self._handle)
