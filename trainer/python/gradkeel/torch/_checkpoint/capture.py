"""`Capture`: one rank's state at one save, as JSON values and a list of the tensors that they name.

It runs on the thread that calls `save`. It copies no tensor that lies densely in memory, and makes no collective.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch_compat as compat
from .._optimizer_shards import memory_order
from . import dtensors
from .ranks import Ranks
from .regions import Box, Region
from .values import Encoder, Marked, unstorable

Identity = tuple[Any, ...]


class Held(NamedTuple):
    """What a rank holds of one tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of the whole
    region: Region
    holders: tuple[int, ...]  # the ranks that should have the same values, this one too. Empty for the rank's own state
    device: str  # its type
    placements: tuple[int | None, ...] | None


def identity_of(tensor: Tensor) -> Identity:
    """Equal for a parameter, its entry in a state dict, and whatever is tied to it."""
    return compat.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    )


def _describe_unusual(tensor: Tensor) -> str:
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"of the type {type(tensor).__module__}.{type(tensor).__qualname__}"
    if tensor.is_meta:
        return "on the meta device, and so has no values"
    return f"a {'quantized' if tensor.is_quantized else 'nested' if tensor.is_nested else tensor.layout} tensor"


def _in_memory_order(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A contiguous tensor with its elements, and the order of its dimensions in that."""
    order = memory_order(tensor)
    return tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous(), tuple(order)


@functools.lru_cache(maxsize=4096)
def _all_of(shape: torch.Size, order: tuple[int, ...] | None) -> Region:
    return Region.all_of(Box.whole(shape, order))


class Capture:
    def __init__(self, ranks: Ranks, replicated: Mapping[Identity, tuple[int, ...]]) -> None:
        """`replicated` gives the holders of parameters."""
        self._ranks, self._replicated = ranks, replicated
        self._names: dict[tuple[Identity, bool, bool], str] = {}
        self._taken = {"__metadata__"}  # which safetensors reserves
        self._alive: list[Tensor] = []  # so that no identity is used twice
        self.state: dict[str, Any] = {}
        self.scattered: dict[str, list[Any]] = {}
        self.has_subgroups = False  # some state is shared among only some of the ranks
        # These three go together.
        self.tensors: list[Held] = []
        self.data: list[Tensor] = []  # contiguous
        self.optimizers: list[Any] = []

    def encode(self, value: Any, path: str) -> Any:
        return Encoder(self._add_tensor, self._add_entries).encode(value, path)

    def version(self) -> Any:
        """Differs between two captures if an object has changed meanwhile, other than through a tensor's `.data`."""
        writes = [None if each.is_inference() else compat.count_of_writes(each) for each in self._alive]
        return self.state["objects"], self.scattered, writes

    def _new_name(self, path: str, owners: tuple[int, ...]) -> str:
        """Ranks use the same name only for the same thing. Two stages of a pipeline may have the same paths."""
        name = path
        if owners and len(owners) < self._ranks.size:
            name, self.has_subgroups = f"{path}@{owners[0]}", True
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def _add_entries(self, path: str, owners: tuple[int, ...], entries: list[Any]) -> str:
        name = self._new_name(path, owners)
        self.scattered[name] = entries
        return name

    def _add_tensor(self, path: str, marked: Marked) -> str:
        whole = marked.tensor
        is_distributed = type(whole) is not Tensor and dtensors.is_dtensor(whole)
        if is_distributed and dtensors.is_partial(whole):
            raise unstorable(path, "a DTensor whose ranks' values have yet to be reduced")
        shard = dtensors.shard_of(whole, self._ranks) if is_distributed else None
        local = whole if shard is None else dtensors.local_of(whole)
        if not is_plain(local):
            raise unstorable(path, _describe_unusual(local))
        identity = identity_of(local)
        is_conj, is_neg = local.is_conj(), local.is_neg()
        key = identity, is_conj, is_neg
        if key in self._names:
            return self._names[key]

        # This runs for each tensor at each save, so the usual kind makes no new tensor.
        data, order = (local, None) if local.is_contiguous() and not (is_conj or is_neg) else _in_memory_order(local)
        if data.nbytes > data.untyped_storage().nbytes():
            raise unstorable(path, "a tensor whose memory has been freed")
        region = _all_of(local.shape, order)
        shape = region.box.sizes if shard is None else tuple(whole.shape)
        if shard is not None:
            owners, holders = shard.owners, shard.holders
            region = Region.all_of(Box(shard.offsets, *region.box[1:]))
        elif marked.owners:
            owners, holders = marked.owners, (self._ranks.rank,)
            if marked.span is not None:
                shape, region = marked.span.box.sizes, marked.span
        else:
            owners = holders = marked.holders or self._replicated.get(identity, ())
        name = self._names[key] = self._new_name(path, owners)
        placements = None if shard is None else shard.placements
        device = "cpu" if local.is_cpu else local.device.type
        self.tensors.append(Held(name, local.dtype, shape, region, holders, device, placements))
        self.data.append(data)
        self.optimizers.append(marked.optimizer)
        self._alive.append(local)
        return name
