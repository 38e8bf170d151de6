"""A rank that times torch.distributed's collectives on gradkeel and on PyTorch's own backend.

python -m gradkeel.bench.torch_ranks PLAN RESULTS TURNS
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch import empty
from . import results, turns
from .plan import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, REDUCE_SCATTER, Case, Plan
from .results import OURS, Timing
from .timer import Implementation, RoundRobinTimer
from .workload import ROOT, Arrays, Workload

# Smaller tensors stay in a core's own cache, so they do not show the speed of memory.
_LEAST_SIZE_FOR_MEMORY = 2**20
_OUT_OF_PLACE = {
    ALL_GATHER: "all_gather_into_tensor",
    REDUCE_SCATTER: "reduce_scatter_tensor",
    ALL_TO_ALL: "all_to_all_single",
}


def gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.barrier()  # so that a rank that is done takes no CPU from one that is not
    dist.all_gather_object(values, value)
    return values


def _are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return torch.allclose(found, expected, tolerance, 0) if tolerance else torch.equal(found, expected)


def _arrays(dtype: torch.dtype) -> Arrays:
    device = "cuda" if _has_gpu() else "cpu"
    return Arrays(
        functools.partial(torch.empty, dtype=dtype, device=device),
        functools.partial(torch.tensor, dtype=dtype, device=device),
        _are_close,
        torch.finfo(dtype).eps,
        torch.cuda.synchronize if _has_gpu() else lambda: None,
    )


def _call_each(operation: str, group: Any, source: Tensor, outputs: Sequence[Tensor]) -> None:
    if operation == ALL_REDUCE:
        for output in outputs:
            dist.all_reduce(output, group=group)
    elif operation == BROADCAST:
        for output in outputs:
            dist.broadcast(output, ROOT, group=group)
    else:
        call = getattr(dist, _OUT_OF_PLACE[operation])
        for output in outputs:
            call(output, source, group=group)


def _memory_bound(start: Tensor) -> Implementation:
    """The least that any all-reduce must do: every rank's tensor is read and written once."""
    tensor, calls = torch.empty_like(start), 1

    def set_calls(wanted: int) -> int:
        nonlocal calls
        calls = wanted
        return calls

    def run() -> None:
        for _ in range(calls):
            tensor.add_(1)

    return Implementation(
        "Memory", "", run, lambda: tensor.copy_(start), lambda: torch.equal(tensor.sub_(calls), start), set_calls
    )


def implementations(case: Case, peer_group: Any, is_one_pod: bool) -> list[Implementation]:
    dtype: torch.dtype = getattr(torch, case.dtype)
    count = case.size // dtype.itemsize
    workload = Workload(case.operation, count, dist.get_rank(), dist.get_world_size(), _arrays(dtype))
    ours, theirs = (functools.partial(_call_each, case.operation, each, workload.input) for each in (None, peer_group))
    found = [workload.implementation(OURS, "", ours)]
    if case.with_peer:
        found.append(workload.implementation("NCCL" if _has_gpu() else "Gloo", "", theirs))
    if case.with_shared and case.operation == ALL_REDUCE and not _has_gpu():
        found.append(workload.implementation(OURS, "shared", ours, functools.partial(empty, dtype=dtype)))
        if is_one_pod and dtype == torch.float32 and case.size >= _LEAST_SIZE_FOR_MEMORY:
            found.append(_memory_bound(workload.input))
    return found


class AllReduce:
    """The implementations for one size and type, for a benchmark that adds others with a fixed number of calls."""

    calls = 2

    def __init__(self, dtype: str, size: int, peer_group: Any) -> None:
        self._case, self._peer_group = Case(size, dtype), peer_group

    def implementations(self, is_one_pod: bool) -> list[Implementation]:
        return implementations(self._case, self._peer_group, is_one_pod)


def _has_gpu() -> bool:
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES"))


def join() -> Any:
    """Starts the gradkeel group, and returns the peer's."""
    if _has_gpu():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gradkeel")
    return dist.new_group(backend="nccl" if _has_gpu() else "gloo")


def leave(timings: Sequence[Timing], path: str) -> None:
    if dist.get_rank() == 0:
        results.save(timings, path)
    dist.destroy_process_group()


def main(plan: Plan, path: str, turns_path: str) -> None:
    peer_group = join()
    is_one_pod = os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]
    timings = []
    with turns.waiting(turns_path) as await_turn:
        timer = RoundRobinTimer(dist.barrier, gather, plan.rounds, 1, plan.round_seconds, await_turn)
        for case in plan.cases:
            work = case.work(plan.setting)
            timings += timer.time(work, implementations(case, peer_group, is_one_pod), size=case.size)
    leave(timings, path)


if __name__ == "__main__":
    main(Plan.from_json(sys.argv[1]), *sys.argv[2:])
