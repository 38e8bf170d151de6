"""Sums a sparse tensor over a group's ranks, as DDP needs for nn.Embedding(sparse=True).

The process group calls it on its caller's thread. Each rank gets every rank's entries and adds them in rank order, so
all have the same result. The sizes of the later collectives depend on the result of the first, and no other call of
the group may come between them, so it returns only when the sum is done.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._abi import Op

# Runs one collective for each pair of inputs and outputs, with that root, and waits for them.
Run = Callable[[Op, Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]], int], None]


def all_reduce_sparse(tensor: Tensor, reduce_op: Any, rank: int, size: int, run: Run) -> None:
    if reduce_op.op != ReduceOp.SUM:
        raise ValueError("gradkeel: a sparse tensor can only be summed; use ReduceOp.SUM, or call to_dense() first")
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        own = tensor.coalesce()
        entries = [own.indices().t().contiguous(), own.values().contiguous()]  # both have a row for each entry
        counts = _gather_counts(own, size, run)
        indices, values = _gather_rows(entries, counts, rank, run)
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
        tensor.copy_(total.coalesce())


def _gather_counts(own: Tensor, size: int, run: Run) -> list[int]:
    """How many entries each rank has. All raise if their tensors differ in anything else."""
    kind = f"{own.dtype} of shape {list(own.shape)} with {own.sparse_dim()} sparse dimensions, on {own.device.type}"
    digest = int.from_bytes(hashlib.blake2b(kind.encode(), digest_size=7).digest(), "little")
    gathered = torch.empty(size, 2, dtype=torch.int64, device="cpu")
    run(Op.ALLGATHER, [([torch.tensor([len(own.values()), digest], device="cpu")], [gathered])], 0)
    counts, digests = gathered.t().tolist()
    for other, its_digest in enumerate(digests):
        if its_digest != digest:
            raise ValueError(
                f"gradkeel: the ranks' sparse tensors must be alike, but this one is {kind}, "
                f"and that of the group's rank {other} is not"
            )
    return list(counts)


def _gather_rows(tensors: Sequence[Tensor], counts: Sequence[int], rank: int, run: Run) -> list[Tensor]:
    """For each tensor, all the ranks' rows in rank order.

    An all-gather needs parts of one size. Where padding would more than double the data, each rank broadcasts instead.
    """
    most = max(counts)
    if 0 < most * len(counts) <= 2 * sum(counts):
        padded = [torch.cat([each, each.new_zeros(most - len(each), *each.shape[1:])]) for each in tensors]
        gathered = [each.new_empty(len(counts), *each.shape) for each in padded]
        run(Op.ALLGATHER, [([own], [whole]) for own, whole in zip(padded, gathered)], 0)
        return [torch.cat([part[:count] for part, count in zip(whole, counts)]) for whole in gathered]
    gathered = [each.new_empty(sum(counts), *each.shape[1:]) for each in tensors]
    for root, parts in enumerate(zip(*(torch.split(whole, list(counts)) for whole in gathered))):
        for part, own in zip(parts, tensors) if root == rank else ():
            part.copy_(own)
        if counts[root]:
            run(Op.BROADCAST, [([part], [part]) for part in parts], root)
    return gathered
