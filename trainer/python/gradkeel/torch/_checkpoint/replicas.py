"""Splits the tensors that several ranks hold alike among those ranks, so that each is saved once.

It runs on the thread that calls `save`. A tensor counts as alike only if its object says that it should be, as DDP
does of its parameters, and if the ranks' checksums of it agree. Each save then compares a sample of every such tensor,
or the checksums again if an object has reason for doubt. One that has differed once is saved by each rank from then on.
"""

from __future__ import annotations

import collections
import ctypes
import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _abi
from ..._plan import Members, Plan
from ..._snapshots.parts import tell
from ..._store import key_of
from .._any_group import bytes_of
from .._calls import type_of
from .capture import Capture, Held
from .ranks import Ranks
from .regions import Region
from .values import bytes_from

_SAMPLED_BYTES = 32  # of each tensor, at each save
_COLUMNS = 509  # a prime, so that a checksum sees rows that have changed places


def _digest(*parts: bytes | bytearray) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")


def _sampled(size: int, serial: int) -> slice:
    stride = size // _SAMPLED_BYTES | 1  # odd, to reach every byte of an element
    return slice(serial * 7919 % stride, size, stride)


def _samples_of(tensors: Sequence[Tensor], serial: int) -> bytes | bytearray:
    """Of contiguous tensors on one device. The host's are read through a pointer, which is several times as quick."""
    if not tensors[0].is_cpu:
        return bytes_from(torch.cat([bytes_of(each)[_sampled(each.nbytes, serial)] for each in tensors]))
    pointer = ctypes.POINTER(ctypes.c_char).from_buffer(address := ctypes.c_void_p())
    samples = bytearray()
    for each in tensors:
        address.value = each.data_ptr()
        samples += pointer[_sampled(each.nbytes, serial)]  # type: ignore[arg-type]
    return samples


def checksum(data: Tensor, serial: int) -> int:
    """Of flat bytes. The device that has them does the summing, as fast as it can read.

    Differences can cancel in a sum, as those of x and -x do, so that save's sample counts too.
    """
    words = data if data.storage_offset() % 8 == 0 else data.clone()
    in_rows = len(data) // (8 * _COLUMNS) * (8 * _COLUMNS)
    sums = [words[:in_rows].view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8)] if in_rows else []
    return _digest(bytes_from(torch.cat([*sums, data[in_rows:], data[_sampled(len(data), serial)]])))


def _split(tensors: Sequence[Held], position: int, holders: int) -> dict[str, tuple[int, int]]:
    """The run of each tensor that the planner gives to one of its holders. The ranks have compared the tensors."""
    # Every holder gets the same plan. Each asks as the last, because the first would print it.
    members = Members(holders - 1, holders, range(holders), lambda own: own * holders)
    plan = Plan(members, "Checkpointer", follows_job=False)
    entries = [
        _abi.Entry(
            key_of(place), type_of(each.dtype), each.dtype.itemsize, 0, 1, (ctypes.c_int64 * 1)(each.region.stop)
        )
        for place, each in enumerate(tensors)
    ]
    listed = (_abi.Entry * len(entries))(*entries)
    plan.submit(_abi.StoreCall(ctypes.sizeof(_abi.StoreCall), 0, _abi.StoreOp.PLACE, len(entries), listed))
    return {
        each.name: (shard.offset, shard.offset + shard.count)
        for place, each in enumerate(tensors)
        for shard in plan.owners(place)
        if shard.rank == position
    }


class Replicas:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._planned: list[Held] | None = None
        self._differing: set[str] = set()
        self._runs: dict[str, tuple[int, int]] = {}

    def _places(self, capture: Capture) -> list[int]:
        return [
            place
            for place, each in enumerate(capture.tensors)
            if len(each.holders) > 1 and each.region.stop > 0 and each.name not in self._differing
        ]

    def is_planned_for(self, capture: Capture) -> bool:
        return self._planned == [capture.tensors[place] for place in self._places(capture)]

    def saved_by_this_rank(self, held: Held) -> tuple[Region | None, bool]:
        """The elements that it saves, and whether they are its own state."""
        if not held.holders or held.name in self._differing:
            return held.region, True
        if len(held.holders) == 1 or held.region.stop == 0:
            return held.region, False
        run = self._runs.get(held.name)
        return None if run is None else Region(held.region.box, *run), False

    def sample(self, capture: Capture, serial: int) -> int:
        """A number whose sum over the ranks is 0, modulo 2**64, if all holders have the same samples."""
        samples = collections.defaultdict(list)
        for place in sorted(self._places(capture), key=lambda place: capture.tensors[place].name):
            data, held = capture.data[place], capture.tensors[place]
            samples[held.holders, data.get_device()].append(data)
        by_holders = collections.defaultdict(list)
        for (holders, _), taken in samples.items():
            by_holders[holders].append(_samples_of(taken, serial))
        return self._cancelling({holders: _digest(*parts) for holders, parts in by_holders.items()})

    def _cancelling(self, digests: dict[tuple[int, ...], int]) -> int:
        """The first of n holders counts its digest as minus n - 1 of the others', so equal ones add up to nothing."""
        rank = self._ranks.rank
        return sum(each * (1 - len(holders) if holders[0] == rank else 1) for holders, each in digests.items()) % 2**64

    def plan(self, capture: Capture, serial: int) -> None:
        """A collective. It reads all the tensors that should be alike."""
        by_holders: dict[tuple[int, ...], dict[str, int]] = collections.defaultdict(dict)
        for place in self._places(capture):
            held = capture.tensors[place]
            by_holders[held.holders][held.name] = _digest(
                repr(held[1:4]).encode(),
                struct.pack("<qQ", hash(held.holders), checksum(bytes_of(capture.data[place]), serial)),
            )
        if not self._all_agree(by_holders):
            self._find_differences(by_holders)
        self._planned = [capture.tensors[place] for place in self._places(capture)]
        self._runs = {}
        for holders in by_holders:
            if tensors := sorted(
                (each for each in self._planned if each.holders == holders), key=lambda each: each.name
            ):
                self._runs.update(_split(tensors, holders.index(self._ranks.rank), len(holders)))

    def _all_agree(self, by_holders: dict[tuple[int, ...], dict[str, int]]) -> bool:
        digests = {holders: _digest(repr(sorted(sums.items())).encode()) for holders, sums in by_holders.items()}
        return sum(row[0] for row in self._ranks.gather_numbers([self._cancelling(digests)])) % 2**64 == 0

    def _find_differences(self, by_holders: dict[tuple[int, ...], dict[str, int]]) -> None:
        gathered = self._ranks.gather({name: each for sums in by_holders.values() for name, each in sums.items()})
        for holders, sums in by_holders.items():
            names = [name for name, each in sums.items() if any(gathered[rank].get(name) != each for rank in holders)]
            self._differing.update(names)
            if names and holders[0] == self._ranks.rank:
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                tell(f"the ranks have different values for {names[0]!r}{others}, so each rank now saves its own")
