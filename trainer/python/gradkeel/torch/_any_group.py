"""The collectives that BalancedOptimizer, split_model and Checkpointer make, in forms that every backend takes.

They run on the caller's thread. NCCL takes only contiguous tensors on the rank's GPU, and Gloo lacks all-gathers of
unequal parts, so data travels as equal runs of bytes on a device that the group serves. Nothing here uses a send, a
receive or CUDA's current device, and no buffer on a GPU is much larger than BUFFER_BYTES.
"""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._plan import Members
from .._torch_compat import has_busy_gloo_thread

BUFFER_BYTES = 64 << 20
IN_PLACE_BYTES = 1 << 20  # on the host, copying a piece this large costs more than a collective of its own
_ALIGNMENT = 16  # NCCL copies aligned parts in wider words
_CPU = torch.device("cpu")
_GLOO_EXIT_SECONDS = 5


def bytes_of(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor's memory."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _batches(pieces: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Cuts flat tensors into lists of views, each of `limit` bytes but the last."""
    batch, room = [], limit
    for piece in pieces:
        while len(piece):
            batch.append(piece[:room])
            piece, room = piece[room:], room - len(batch[-1])
            if room == 0:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch


def _places_in(buffer: Tensor, pieces: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece, after its place in a buffer that holds them end to end."""
    for piece, end in zip(pieces, itertools.accumulate(map(len, pieces))):
        yield buffer[end - len(piece) : end], piece


def _pack(pieces: Sequence[Tensor], buffer: Tensor) -> Tensor:
    for place, piece in _places_in(buffer, pieces):
        place.copy_(piece)
    return buffer


def _unpack(buffer: Tensor, pieces: Sequence[Tensor]) -> None:
    for place, piece in _places_in(buffer, pieces):
        piece.copy_(place)


def _view(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _gpu_of_rank(group: dist.ProcessGroup) -> torch.device:
    """The GPU that the script has named to PyTorch or made current. Otherwise, the one that LOCAL_RANK counts to."""
    if group.bound_device_id is not None:
        return group.bound_device_id
    current, local_rank = torch.cuda.current_device(), int(os.environ.get("LOCAL_RANK", 0))
    return torch.device("cuda", local_rank if current == 0 and local_rank < torch.cuda.device_count() else current)


@atexit.register
def _wait_for_gloo() -> None:
    """A thread of Gloo's frees a collective's tensors after it has reported the result, and needs the GIL for that.

    If Python shuts down meanwhile, the process aborts. destroy_process_group() joins those threads only if nothing else
    holds the group, and an AnyGroup does. Each look at a thread releases the GIL, so one that waits for it is woken.
    """
    deadline = time.monotonic() + _GLOO_EXIT_SECONDS
    while has_busy_gloo_thread() and time.monotonic() < deadline:
        time.sleep(0.001)


def member_group(group: Any, user: str) -> dist.ProcessGroup:
    """The given group, or the default one. `user` names the caller in errors."""
    found = group if group is not None else dist.group.WORLD
    if not isinstance(found, dist.ProcessGroup):
        raise ValueError(
            f"gradkeel: {user} needs init_process_group(), and a PyTorch or a gradkeel group with this rank in it"
        )
    return found


class AnyGroup:
    """A process group of any backend. `gpu` is the rank's, if the caller knows it. Roots are ranks of the group."""

    def __init__(self, group: dist.ProcessGroup, gpu: torch.device | None = None) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.ranks = dist.get_process_group_ranks(group)
        config = dist.get_backend_config(group)
        backends = dict(pair.split(":") for pair in config.split(","))
        self.serves_cpu = "cpu" in backends
        # Gloo takes CUDA tensors in few of its operations, and copies them to the host for those.
        self.serves_gpu = backends.get("cuda", "gloo") != "gloo"
        if not self.serves_cpu and "cuda" not in backends:
            raise ValueError(f"gradkeel: the group must have a backend for the CPU or for CUDA, and has {config}")
        self._gpu = gpu

    @property
    def gpu(self) -> torch.device:
        if self._gpu is None:
            self._gpu = _gpu_of_rank(self.group)
        return self._gpu

    def device_for(self, device: torch.device = _CPU) -> torch.device:
        """Where data that lies on that device must be put for a collective."""
        if device.type == "cuda" and self.serves_gpu:
            return device
        return _CPU if self.serves_cpu else self.gpu

    def members(self) -> Members:
        return Members(dist.get_rank(), dist.get_world_size(), self.ranks, self.all_gather_bytes)

    def all_gather_bytes(self, own: bytes) -> bytes:
        gathered = bytearray(self.size * len(own))
        _view(gathered).copy_(self._all_gather(_view(bytearray(own)).to(self.device_for())).flatten())
        return bytes(gathered)

    def maxima(self, values: Sequence[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device_for())
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        """The tensor may have different strides on each rank."""
        packed = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self._broadcast_pieces([bytes_of(packed)], root)
        if self.rank != root and not tensor.is_contiguous():
            tensor.copy_(packed)

    def broadcast_object(self, value: Any, root: int) -> Any:
        values = [value]
        dist.broadcast_object_list(values, self.ranks[root], self.group, self.device_for())
        return values[0]

    def gather_objects(self, value: Any, root: int | None = None) -> list[Any]:
        """Each rank's value, on the root alone or, without one, on all.

        PyTorch's own gather_object would put all of them on the root's GPU at once.
        """
        own = bytearray(pickle.dumps(value))
        if self.size == 1:
            return [pickle.loads(own)]
        sizes = self._all_gather(torch.tensor([len(own)], device=self.device_for())).flatten().tolist()
        received = [bytearray(size) for size in sizes] if root in (None, self.rank) else []
        limit = self._part_limit()
        for start in range(0, max(sizes), limit):
            part = self._buffer(min(limit, max(sizes) - start))
            _pack([_view(own)[start : start + limit]], part)
            for row, data in zip(self._all_gather(part) if root is None else self._gather(part, root), received):
                _unpack(row, [_view(data)[start : start + limit]])
        del own
        return [pickle.loads(received.pop(0)) for _ in range(len(received))]  # each is freed once it is read

    def send_from_owners(self, pieces: Sequence[Sequence[Tensor]]) -> None:
        """`pieces[i]` lists flat bytes on one device, which the group's rank i sends to the same list on the others."""
        if self.size == 1:
            return
        works = [
            dist.broadcast(piece, self.ranks[owner], self.group, async_op=True)
            for owner, owned in enumerate(pieces)
            for piece in filter(self._goes_in_place, owned)
        ]
        self._send_packed([[piece for piece in owned if not self._goes_in_place(piece)] for owned in pieces])
        for work in works:
            work.wait()

    def _goes_in_place(self, piece: Tensor) -> bool:
        return self.serves_cpu and piece.is_cpu and len(piece) >= IN_PLACE_BYTES

    def _send_packed(self, pieces: Sequence[Sequence[Tensor]]) -> None:
        sizes = [sum(map(len, each)) for each in pieces]
        if max(sizes) * self.size > 2 * sum(sizes):  # padding would more than double the traffic
            for owner, owned in enumerate(pieces):
                self._broadcast_pieces(owned, owner)
            return
        limit = self._part_limit()
        for batches in itertools.zip_longest(*(_batches(each, limit) for each in pieces), fillvalue=()):
            self._all_gather_batches(batches)

    def _all_gather_batches(self, batches: Sequence[Sequence[Tensor]]) -> None:
        longest = max(batches, key=lambda batch: sum(map(len, batch)))
        own = self._buffer(_aligned(sum(map(len, longest))), longest[0].device)
        for owner, row in enumerate(self._all_gather(_pack(batches[self.rank], own))):
            if owner != self.rank:
                _unpack(row, batches[owner])

    def _broadcast_pieces(self, pieces: Sequence[Tensor], root: int) -> None:
        for batch in _batches(pieces, BUFFER_BYTES):
            buffer = self._buffer(sum(map(len, batch)), batch[0].device)
            dist.broadcast(_pack(batch, buffer) if self.rank == root else buffer, self.ranks[root], self.group)
            if self.rank != root:
                _unpack(buffer, batch)
            del buffer  # before the next is made

    def _part_limit(self) -> int:
        return _aligned(BUFFER_BYTES // self.size)

    def _buffer(self, size: int, device: torch.device = _CPU) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device_for(device))

    def _all_gather(self, own: Tensor) -> Tensor:
        """A row for each rank."""
        rows = own.new_empty(self.size * len(own))
        (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(rows, own, self.group)
        return rows.view(self.size, len(own))

    def _gather(self, own: Tensor, root: int) -> list[Tensor]:
        rows = [torch.empty_like(own) for _ in range(self.size)] if self.rank == root else []
        dist.gather(own, rows or None, self.ranks[root], self.group)
        return rows
