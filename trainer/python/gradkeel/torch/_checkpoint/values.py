"""Turns a state dict into JSON values and back, with no pickle. docs/checkpoint-format.md lists the forms.

Pure functions. Tensors, arrays and bytes are handed to the caller, and the JSON holds only their names. Only exact
types are taken, since a subclass would come back as something else.
"""

from __future__ import annotations

import collections
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_compat as compat
from ..._snapshots.parts import CheckpointError
from .regions import Region

_DEEPEST = 100
_PLAIN = (str, int, bool, type(None))
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": collections.OrderedDict, "counter": collections.Counter}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (dict, list, set, int, float)}
_TAGS = {kind: tag for tag, kind in {**_SEQUENCES, **_MAPPINGS}.items()}


class Marked(NamedTuple):
    """A tensor, with what its object knows about it. Ranks are the Checkpointer's."""

    tensor: Tensor
    holders: tuple[int, ...] = ()  # ranks that should all have these very values
    owners: tuple[int, ...] = ()  # or ranks that have the whole between them
    span: Region | None = None  # if `tensor` is only a flat run of the whole
    optimizer: Any = None  # if nothing but this one's step changes it


class Scattered(NamedTuple):
    """This rank's entries of a dict with integer keys, whose other entries are on the other `owners`."""

    entries: dict[int, Any]
    owners: tuple[int, ...]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"gradkeel: the save has the type {name!r}, which PyTorch {torch.__version__} lacks")
    return dtype


def tensor_of(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")


def bytes_from(tensor: Tensor) -> bytearray:
    data = bytearray(len(tensor))
    tensor_of(data).copy_(tensor)
    return data


def unstorable(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"gradkeel: cannot store {path!r}, which is {what}; "
        "have state_dict() return tensors, arrays, numbers, strings, or lists and dicts of them"
    )


class Encoder:
    def __init__(
        self, add_tensor: Callable[[str, Marked], str], add_entries: Callable[[str, tuple[int, ...], list[Any]], str]
    ) -> None:
        """Each function is given a path and what lies there, and returns the name under which that is stored."""
        self._add_tensor, self._add_entries = add_tensor, add_entries

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is Marked or isinstance(value, Tensor):
            return self._encode_tensor(value if kind is Marked else Marked(value), path)
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if depth > _DEEPEST:
            raise unstorable(path[:100], f"nested more than {_DEEPEST} deep, or contains itself")
        if kind is list:
            return self._items(value, path, depth)
        if kind in _TAGS:
            return {_TAGS[kind]: (self._pairs if isinstance(value, dict) else self._items)(value, path, depth)}
        if kind is Scattered:
            return {"scattered": self._add_entries(path, value.owners, self._pairs(value.entries, path, depth))}
        if kind is collections.deque:
            return {"deque": [self._items(value, path, depth), value.maxlen]}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [self._pairs(value, path, depth), value.default_factory.__name__]}
        return self._encode_rare(value, path)

    def _items(self, values: Any, path: str, depth: int) -> list[Any]:
        return [
            each if type(each) in _PLAIN else self.encode(each, f"{path}/{place}", depth + 1)
            for place, each in enumerate(values)
        ]

    def _pairs(self, values: dict[Any, Any], path: str, depth: int) -> list[Any]:
        return [
            [
                key if type(key) in _PLAIN else self.encode(key, f"{path}/key", depth + 1),
                self.encode(each, f"{path}/{key}", depth + 1),
            ]
            for key, each in values.items()
        ]

    def _encode_tensor(self, marked: Marked, path: str) -> Any:
        if marked.tensor.layout != torch.sparse_coo:
            return {"tensor": self._add_tensor(path, marked)}
        sparse = marked.tensor.detach()
        items = [*compat.sparse_entries(sparse), list(sparse.shape), *([] if sparse.is_coalesced() else [False])]
        return {"sparse": self._items(items, path, 0)}

    def _encode_rare(self, value: Any, path: str) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind in (bytes, bytearray):
            return {kind.__name__: self.encode(tensor_of(bytearray(value)), path)}
        if kind is complex:
            return {"complex": self._items([value.real, value.imag], path, 0)}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is pathlib.PosixPath:
            return {"path": str(value)}
        if numpy is not None and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
            if value.dtype.kind not in "biufcmMSU":
                raise unstorable(path, f"a NumPy value of the type {value.dtype}")
            data = self.encode(tensor_of(bytearray(value.tobytes())), path)
            return {"array": [data, value.dtype.str, list(value.shape) if kind is numpy.ndarray else None]}
        raise unstorable(path, f"of the type {kind.__module__}.{kind.__qualname__}")


class Decoder:
    def __init__(self, tensor_named: Callable[[str], Any], entries_named: Callable[[str], list[Any]]) -> None:
        """If `tensor_named` returns a placeholder and no tensor, it also stands for whatever is made of that tensor."""
        self._tensor_named, self._entries_named = tensor_named, entries_named

    def decode(self, form: Any) -> Any:
        if type(form) is list:
            return [self.decode(each) for each in form]
        if type(form) is not dict:
            return form
        ((tag, body),) = form.items()
        if tag == "tensor":
            return self._tensor_named(body)
        if tag == "scattered":
            return dict(self.decode(self._entries_named(body)))
        body = self.decode(body)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](body)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(body))
        if tag in ("bytes", "bytearray", "array", "sparse"):
            first = body[0] if type(body) is list else body
            if not isinstance(first, Tensor):
                return first
        if tag not in _DECODERS:
            raise CheckpointError(f"gradkeel: the save has a value of the kind {tag!r}, which this release lacks")
        return _DECODERS[tag](body)


def _decode_array(body: list[Any]) -> Any:
    import numpy

    data, dtype, shape = body
    if numpy.dtype(dtype).hasobject:
        raise CheckpointError(f"gradkeel: the save has an array of the type {dtype!r}, which is never stored")
    values = numpy.ndarray(shape or (), dtype, bytes_from(data))
    return values[()] if shape is None else values


def _decode_sparse(indices: Tensor, values: Tensor, shape: list[int], is_coalesced: bool = True) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=True, is_coalesced=is_coalesced
    )


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda body: complex(*body),
    "range": lambda body: range(*body),
    "deque": lambda body: collections.deque(*body),
    "defaultdict": lambda body: collections.defaultdict(_FACTORIES[body[1]], body[0]),
    "dtype": dtype_named,
    "device": torch.device,
    "path": pathlib.Path,
    "bytes": lambda body: bytes(bytes_from(body)),
    "bytearray": bytes_from,
    "array": _decode_array,
    "sparse": lambda body: _decode_sparse(*body),
}
