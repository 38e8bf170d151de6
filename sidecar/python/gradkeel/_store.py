"""The C interface's stores, in terms of plain Python."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Union

from . import _abi
from ._client import Group, Operation, check

Key = Union[str, int]


class Shard(NamedTuple):
    """`count` elements from `offset` on, in row-major order, which the job's rank `rank` owns."""

    rank: int
    offset: int
    count: int  # type: ignore[assignment]


def placement_of(
    policy: str | None,
    ranks: Iterable[int] | None,
    exclude: Iterable[int] | None,
    reserved: Mapping[int, int | str] | None,
) -> _abi.Placement:
    """Ranks without a policy are pinned."""

    def listed(name: str, items: Iterable[Any] | None) -> bytes | None:
        if items is not None and (isinstance(items, str) or not isinstance(items, Iterable)):
            raise ValueError(f"gradkeel: {name} must be a list of ranks, not {items!r}")
        return None if items is None else ",".join(map(str, items)).encode()

    if reserved is not None and not isinstance(reserved, Mapping):
        raise ValueError(f"gradkeel: reserved must map ranks to sizes, as in {{0: '400Mi'}}, not {reserved!r}")
    if policy is None and ranks is not None:
        policy = "pinned"
    sizes = None if reserved is None else [f"{rank}={size}" for rank, size in reserved.items()]
    name = None if policy is None else str(policy).encode()
    return _abi.Placement(name, listed("ranks", ranks), listed("exclude", exclude), listed("reserved", sizes))


def key_of(key: Any) -> _abi.Key:
    if isinstance(key, str) and "\0" not in key:
        return _abi.Key(key.encode())
    if hasattr(key, "__index__") and -(2**63) <= operator.index(key) < 2**63:
        return _abi.Key(None, operator.index(key))
    raise ValueError(f"gradkeel: a key is a string or a 64-bit integer, not {key!r}")


class Store:
    def __init__(self, group: Group, name: str, placement: _abi.Placement) -> None:
        self._group = group
        self._library = group.client.library
        self._handle = ctypes.c_void_p()
        check(self._library.gradkeel_store_create(group.handle, name.encode(), placement, self._handle))

    def submit(self, call: _abi.StoreCall, memory: object, gpu: Any = None) -> Operation:
        return Operation(self._group, call, memory, gpu, self._handle)

    def refuse(self, error: Exception) -> None:
        """In place of a call, so that every rank raises."""
        reason = str(error).removeprefix("gradkeel: ").encode(errors="replace")
        self.submit(_abi.StoreCall(ctypes.sizeof(_abi.StoreCall), refusal=reason), None)

    def owners(self, key: Key) -> Sequence[Shard]:
        shards, count = ctypes.POINTER(_abi.Shard)(), ctypes.c_size_t()
        check(self._library.gradkeel_store_owners(self._handle, key_of(key), shards, count))
        return [Shard(shards[i].rank, shards[i].offset, shards[i].count) for i in range(count.value)]

    def report(self, kept_bytes: int) -> None:
        check(self._library.gradkeel_store_report(self._handle, kept_bytes))

    def __del__(self) -> None:
        self._library.gradkeel_store_release(self._handle)
