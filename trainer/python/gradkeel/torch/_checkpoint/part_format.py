"""The bytes of a part: a safetensors file whose metadata says what its tensors are pieces of. Pure.

docs/checkpoint-format.md describes it. A part is written straight into shared memory, which the safetensors library
cannot do, and that library is not in every user's image.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._snapshots.parts import CheckpointError, describe_bytes
from .capture import Held
from .regions import Box, Region
from .values import dtype_name, dtype_named

VERSION = 1
LENGTH = struct.Struct("<Q")  # of the header, which follows it
_LONGEST_HEADER = 100_000_000  # the safetensors library reads none longer
_ALIGNMENT = 64
# Any other type is stored as its bytes.
_SAFETENSORS_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class Saved(NamedTuple):
    """A tensor that a rank holds, and what its part is to have of it."""

    held: Held
    region: Region | None
    is_own: bool


class Described(NamedTuple):
    """A tensor, as a part describes it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]
    is_own: bool
    device: str
    placements: list[int | None] | None
    piece: Region | None  # what this part has of it
    position: int  # of that piece's first byte in the part


class Header(NamedTuple):
    state: dict[str, Any]
    scattered: dict[str, list[Any]]
    tensors: dict[str, Described]
    has_subgroups: bool


def _to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def _description(saved: Saved) -> dict[str, Any]:
    held, box = saved.held, saved.held.region.box
    optional = {
        "own": saved.is_own or None,
        "order": None if box.order == tuple(range(len(box.order))) else box.order,
        "device": None if held.device == "cpu" else held.device,
        "placements": held.placements,
        "box": None if box.sizes == held.shape else [box.offsets, box.sizes],
        "start": (saved.region and saved.region.start) or None,
    }
    return {
        "dtype": dtype_name(held.dtype),
        "shape": held.shape,
        **{k: v for k, v in optional.items() if v is not None},
    }


def _entry(held: Held, region: Region, position: int) -> dict[str, Any]:
    count, kind = region.stop - region.start, _SAFETENSORS_TYPES.get(dtype_name(held.dtype))
    size = count * held.dtype.itemsize
    is_whole = region == Region.all_of(Box.whole(held.shape))
    shape = [size] if kind is None else held.shape if is_whole else [count]
    return {"dtype": kind or "U8", "shape": shape, "data_offsets": [position, position + size]}


class Layout:
    """Where the tensors lie in a part. It serves for as many saves as have the same tensors."""

    def __init__(self, tensors: Sequence[Saved]) -> None:
        self.tensors = tensors
        self.copies: list[tuple[int, slice, int]] = []  # a place in `tensors`, which of its bytes, and their position
        self.data_bytes, entries = 0, {}
        # The widest types come first, so that every tensor is aligned with no gap before it.
        for place, (held, region, _) in sorted(enumerate(tensors), key=lambda each: -each[1].held.dtype.itemsize):
            if region is not None:
                entries[held.name] = _entry(held, region, self.data_bytes)
                start, stop = ((each - held.region.start) * held.dtype.itemsize for each in region[1:])
                self.copies.append((place, slice(start, stop), self.data_bytes))
                self.data_bytes += stop - start
        self._entries = _to_json(entries)[1:-1]
        self._descriptions = _to_json(_to_json({each.held.name: _description(each) for each in tensors}))

    def header(self, state: dict[str, Any], scattered: dict[str, list[Any]], has_subgroups: bool) -> bytes:
        """All that comes before the tensors' data."""
        metadata = {"format": "pt", "gradkeel": str(VERSION), "subgroups": _to_json(has_subgroups)}
        metadata.update(state=_to_json(state), scattered=_to_json(scattered))
        text = f'{{"__metadata__":{_to_json(metadata)[:-1]},"tensors":{self._descriptions}}}'
        text += f",{self._entries}}}" if self._entries else "}"
        text += " " * (-(LENGTH.size + len(text)) % _ALIGNMENT)
        if len(text) > _LONGEST_HEADER:
            raise CheckpointError(
                f"gradkeel: the state has {describe_bytes(len(text))} of values that are not tensors, and the limit is "
                f"{describe_bytes(_LONGEST_HEADER)}; put long lists in tensors or arrays"
            )
        return LENGTH.pack(len(text)) + text.encode()


def header_bytes(part: Any) -> int:
    """How many of a part's first bytes `read_header` needs."""
    length = LENGTH.unpack(part[: LENGTH.size])[0] if len(part) >= LENGTH.size else math.inf
    if length > min(_LONGEST_HEADER, len(part) - LENGTH.size):
        raise CheckpointError("gradkeel: a part of the save is no safetensors file")
    return LENGTH.size + int(length)


def _described(description: dict[str, Any], entry: dict[str, Any] | None, data_start: int) -> Described:
    dtype, shape = dtype_named(description["dtype"]), tuple(description["shape"])
    box = Box.whole(shape, description.get("order"))
    if "box" in description:
        box = Box(tuple(description["box"][0]), tuple(description["box"][1]), box.order)
    first, last = entry["data_offsets"] if entry else (0, 0)
    start = description.get("start", 0)
    piece = Region(box, start, start + (last - first) // dtype.itemsize) if entry else None
    device, placements = description.get("device", "cpu"), description.get("placements")
    return Described(dtype, shape, box.order, "own" in description, device, placements, piece, data_start + first)


def read_header(data: bytes | bytearray) -> Header:
    try:
        entries = json.loads(data[LENGTH.size :])
        metadata = entries.pop("__metadata__")
        if metadata["gradkeel"] != str(VERSION):
            raise CheckpointError(
                f"gradkeel: the save has parts of version {metadata['gradkeel']!r}, and this release reads only "
                f"{VERSION}; upgrade gradkeel"
            )
        state, scattered, descriptions, has_subgroups = (
            json.loads(metadata[key]) for key in ("state", "scattered", "tensors", "subgroups")
        )
        tensors = {name: _described(each, entries.get(name), len(data)) for name, each in descriptions.items()}
        return Header(state, scattered, tensors, has_subgroups)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"gradkeel: a part of the save was not written by a Checkpointer: {error!r}") from None
