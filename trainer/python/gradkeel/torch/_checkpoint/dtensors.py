"""What a Checkpointer needs to know of a DTensor, such as FSDP2 makes: where its shard lies, and who else has it.

Any thread may call it. It makes no collective, and does not import DTensor unless the script has.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_compat as compat
from .ranks import Ranks


class Shard(NamedTuple):
    offsets: tuple[int, ...]
    owners: tuple[int, ...]  # the mesh's ranks
    holders: tuple[int, ...]  # those with this very shard
    placements: tuple[int | None, ...] | None  # by dimension of the mesh, the one that it splits. None for other kinds


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_partial(tensor: Any) -> bool:
    return any(each.is_partial() for each in tensor.placements)


def local_of(tensor: Any) -> Tensor:
    with torch.no_grad():
        local: Tensor = tensor.to_local()
    return local


def shard_of(tensor: Any, ranks: Ranks) -> Shard:
    return _shard_of(tensor.device_mesh, tuple(tensor.placements), tensor.shape, ranks)


def offsets_of(tensor: Any) -> tuple[int, ...]:
    return compat.offsets_of_shard(tensor.shape, tensor.device_mesh, tensor.placements)


@functools.lru_cache(maxsize=4096)
def _shard_of(mesh: Any, placements: tuple[Any, ...], shape: torch.Size, ranks: Ranks) -> Shard:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor import Shard as Split

    offsets = compat.offsets_of_shard(shape, mesh, placements)
    index = tuple(slice(None) if each.is_replicate() else at for each, at in zip(placements, mesh.get_coordinate()))
    is_simple = all(type(each) in (Split, Replicate) for each in placements)
    return Shard(
        offsets,
        ranks.among(mesh.mesh.flatten().tolist()),
        ranks.among(mesh.mesh[index].flatten().tolist()),
        tuple(getattr(each, "dim", None) for each in placements) if is_simple else None,
    )


def empty_on_mesh_of(other: Any, shape: Sequence[int], placements: Sequence[int | None]) -> Any:
    from torch.distributed.tensor import Replicate, empty
    from torch.distributed.tensor import Shard as Split

    kinds = [Replicate() if each is None else Split(each) for each in placements]
    return empty(list(shape), dtype=torch.uint8, device_mesh=other.device_mesh, placements=kinds)


def distributed_like(other: Any, local: Tensor) -> Tensor:
    """A DTensor with this shard, on the device of `other`'s."""
    made: Tensor = type(other).from_local(
        local.to(local_of(other).device), other.device_mesh, other.placements, shape=other.shape, stride=other.stride()
    )
    return made
