"""Reads one rank's state from a save's parts, wherever those are and however many ranks made them.

The thread that calls `restore` calls it, on every rank. The state is first decoded with a `StoredTensor` in place of
each tensor, so that its objects can check it and say which elements they need. Only then are any read, into new
tensors on the host. No object is changed here.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._snapshots.parts import CheckpointError, Save
from .._any_group import BUFFER_BYTES
from .part_format import Described, Header, header_bytes, read_header
from .ranks import Ranks
from .regions import Box, Region, cover
from .values import Decoder, bytes_from, dtype_name


class Source(NamedTuple):
    """A save of which every part can be read by some rank. Parts are numbered by the ranks that made them."""

    save: Save
    readers: Sequence[int]  # by part, one rank that can read it
    local: Mapping[int, Callable[[], Any]]  # the parts that this rank can map
    origin: str  # "memory", "partner" or "disk"
    description: str


class _Read(NamedTuple):
    position: int
    into: Tensor  # flat bytes


class _Index(NamedTuple):
    """What every rank learns of a part."""

    header_bytes: int
    shared: dict[str, Described]
    scattered: dict[str, list[Any]]
    has_subgroups: bool


def _on_host(count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Whatever the script has made the default device."""
    return torch.empty(count, dtype=dtype, device="cpu")


def _move(source: Source, ranks: Ranks, reads: Mapping[int, Sequence[_Read]]) -> None:
    """A collective. A part that some rank cannot map is broadcast, from the first byte that any needs to the last."""
    bounds = [-math.inf] * (2 * len(source.readers))
    for part, own in reads.items():
        if part not in source.local and own:
            bounds[2 * part] = -min(each.position for each in own)
            bounds[2 * part + 1] = max(each.position + len(each.into) for each in own)
    bounds, failure = ranks.maxima(bounds), None
    for part, reader in enumerate(source.readers):
        own, is_sent, data = reads.get(part, ()), bounds[2 * part + 1] > 0, None
        if part in source.local and (own or (is_sent and reader == ranks.rank)):
            try:
                data = torch.frombuffer(source.local[part](), dtype=torch.uint8)
                _take(data, 0, own)
            except Exception as error:  # the other ranks still expect the broadcasts
                failure = error
        for start in range(-int(bounds[2 * part]), int(bounds[2 * part + 1]), BUFFER_BYTES) if is_sent else ():
            size = min(BUFFER_BYTES, int(bounds[2 * part + 1]) - start)
            chunk = data[start : start + size] if reader == ranks.rank and data is not None else _on_host(size)
            ranks.broadcast(chunk, reader)
            if part not in source.local:
                _take(chunk, start, own)
    ranks.raise_together(failure)


def _take(chunk: Tensor, start: int, reads: Sequence[_Read]) -> None:
    for position, into in reads:
        first, last = max(position, start), min(position + len(into), start + len(chunk))
        if first < last:
            into[first - position : last - position].copy_(chunk[first - start : last - start])


class StoredTensor:
    """A saved tensor. Unless its object says otherwise, all of it is read, and goes to the kind of device it was on."""

    def __init__(self, name: str, described: Described) -> None:
        self.name, self.dtype, self.shape = name, described.dtype, described.shape
        self.order, self.device, self.placements = described.order, described.device, described.placements
        self.is_own = described.is_own
        self.region: Region | None = Region.all_of(Box.whole(self.shape, self.order))  # None: it is not needed
        self.is_flat = False  # or shaped like the region's box
        self.place: Callable[[Tensor], Tensor] | None = None
        self.value: Tensor | None = None

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


class Reader:
    def __init__(self, source: Source, ranks: Ranks, part: int) -> None:
        """A collective. `part` is the one whose own state this rank takes."""
        self._source, self._ranks, self._part = source, ranks, part
        described = ranks.each(
            lambda: {n: self._index(n) for n, rank in enumerate(source.readers) if rank == ranks.rank}
        )
        indices = dict(sorted(item for each in described for item in each.items()))
        self.has_subgroups = any(index.has_subgroups for index in indices.values())
        self._pieces: dict[str, list[tuple[int, Described]]] = collections.defaultdict(list)
        self._scattered: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        for number, index in indices.items():
            for name, each in index.shared.items():
                self._pieces[name].append((number, each))
            for name, entries in index.scattered.items():
                self._scattered[name].update(entries)
        data = _on_host(indices[part].header_bytes)
        _move(source, ranks, {part: [_Read(0, data)]})
        self.header: Header = read_header(bytes_from(data))
        self.tensors: dict[str, StoredTensor] = {}
        self._reads: dict[int, list[_Read]] = collections.defaultdict(list)
        self._assemble: dict[str, Callable[[], Tensor]] = {}

    def _index(self, number: int) -> _Index:
        mapping = self._source.local[number]()
        size = header_bytes(mapping)
        header = read_header(mapping[:size])
        for name, each in header.tensors.items():
            if each.piece and each.position + (each.piece.stop - each.piece.start) * each.dtype.itemsize > len(mapping):
                raise CheckpointError(f"gradkeel: {name!r} lies beyond the end of its part of the save")
        shared = {name: each for name, each in header.tensors.items() if each.piece and not each.is_own}
        return _Index(size, shared, header.scattered, header.has_subgroups)

    def outline(self, form: Any) -> Any:
        """A value of the header's state, with a StoredTensor for each tensor. Only these can be read."""
        return Decoder(self._stored, self._entries).decode(form)

    def value(self, form: Any) -> Any:
        """The same after `read`, with tensors, and None for those that were not needed."""
        return Decoder(lambda name: self.tensors[name].value, self._entries).decode(form)

    def _entries(self, name: str) -> list[Any]:
        return [list(each) for each in sorted(self._scattered[name].items())]

    def _stored(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            self.tensors[name] = StoredTensor(name, self.header.tensors.get(name) or self._pieces[name][0][1])
        return self.tensors[name]

    def prepare(self) -> None:
        """Makes room for the tensors that are needed. Raises if the save lacks some of their elements."""
        for stored in self.tensors.values():
            if stored.region is not None:
                pieces = (
                    [(self._part, self.header.tensors[stored.name])] if stored.is_own else self._pieces[stored.name]
                )
                self._assemble[stored.name] = self._plan(stored, stored.region, pieces)

    def read(self) -> None:
        """A collective."""
        _move(self._source, self._ranks, self._reads)
        self._reads.clear()
        for name, stored in self.tensors.items():
            if stored.region is not None:
                flat = self._assemble.pop(name)()
                stored.value = flat if stored.is_flat else stored.region.box.view(flat)

    def _plan(
        self, stored: StoredTensor, needed: Region, pieces: Sequence[tuple[int, Described]]
    ) -> Callable[[], Tensor]:
        """Returns a function that gives the needed elements, flat, once the reads have been made."""
        direct = self._plan_runs(stored, needed, pieces)
        if direct is not None:
            return lambda: direct
        # The tensor is split in another way now. So read each saved box that overlaps, and cut the new one out.
        boxes = {each.piece.box for _, each in pieces if each.piece and needed.box.overlap(each.piece.box) is not None}
        found = {
            box: flat for box in boxes if (flat := self._plan_runs(stored, Region.all_of(box), pieces)) is not None
        }
        overlaps = {box: (needed.box.overlap(box) or (), box.overlap(needed.box) or ()) for box in found}
        count = sum(math.prod(each.stop - each.start for each in index) for index, _ in overlaps.values())
        if count != math.prod(needed.box.sizes) or any(each.dtype != stored.dtype for _, each in pieces):
            raise CheckpointError(f"gradkeel: the save lacks elements of {stored.name!r} that this rank needs")

        def cut_out() -> Tensor:
            flat = _on_host(count, stored.dtype)
            for box, (target, origin) in overlaps.items():
                needed.box.view(flat)[target].copy_(box.view(found[box])[origin])
            return flat if needed.stop - needed.start == count else flat[needed.start : needed.stop].clone()

        return cut_out

    def _plan_runs(
        self, stored: StoredTensor, needed: Region, pieces: Sequence[tuple[int, Described]]
    ) -> Tensor | None:
        usable = [
            (part, each.piece, each.position) for part, each in pieces if each.piece and each.dtype == stored.dtype
        ]
        runs = cover(needed, [piece for _, piece, _ in usable])
        if runs is None:
            return None
        flat, size = _on_host(needed.stop - needed.start, stored.dtype), stored.dtype.itemsize
        for place, start, stop in runs:
            part, piece, position = usable[place]
            into = flat[start - needed.start : stop - needed.start].view(torch.uint8)
            self._reads[part].append(_Read(position + (start - piece.start) * size, into))
        return flat
