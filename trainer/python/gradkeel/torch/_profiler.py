"""Records collectives for PyTorch's profiler, under the names that its own backends use, such as gloo:all_reduce.

The process group calls `record`, on its caller's thread, and only while a profiler runs. An event lasts until its call
has finished, and is ended by a thread named gradkeel-profiler. That also marks it as asynchronous, as Gloo's are, so
the profiler does not take the caller's later work for a part of it. No event outlasts its profiler.
"""

from __future__ import annotations

import atexit
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_compat as compat
from .._abi import ANY_SOURCE, Op
from .._client import WAIT_SLICE_MS, Operation
from ._work import Work

is_profiling = compat.profiler_switch()

_NAMES = {Op.ALLREDUCE: "all_reduce", Op.ALLGATHER: "all_gather", Op.ALLTOALL: "all_to_all"}
_DEFAULT_BACKENDS = "cpu:gloo,cuda:nccl"
_MOST_OPEN_EVENTS = 256


def name_of(op: Op, peer: int) -> str:
    return "recvAnySource" if op == Op.RECV and peer == ANY_SOURCE else _NAMES.get(op, op.name.lower())


def backend_for(asked: str, device_type: str) -> str:
    """`asked` is a name, pairs such as "cpu:gloo,cuda:nccl", or "undefined" for PyTorch's default."""
    pairs = (_DEFAULT_BACKENDS if asked == "undefined" else asked).lower().replace(" ", "").split(",")
    chosen = next((each for each in pairs if each.startswith(f"{device_type}:")), pairs[0])
    return chosen.rpartition(":")[2]


def record(asked_backend: str, name: str, tensors: Sequence[Tensor], start: Callable[[], Work]) -> Work:
    """Calls `start` within an event that has these tensors' shapes."""
    is_on_gpu = any(each.is_cuda for each in tensors)
    event = compat.begin_event(f"{backend_for(asked_backend, 'cuda' if is_on_gpu else 'cpu')}:{name}", tensors)
    try:
        work = start()
    except BaseException:
        compat.end_event(event)
        raise
    if is_on_gpu:  # as under NCCL, the event covers the queueing, and the profiler links the GPU's work to it
        compat.end_event(event)
    else:
        _event_ender().end_when_finished(event, work.operations)
    return work


class _OpenEvent:
    def __init__(self, event: Any, operations: Sequence[Operation]) -> None:
        self.is_cut_short = False
        self.has_ended = threading.Event()
        self._operations = operations
        self._finished: torch.futures.Future[Any] = torch.futures.Future()
        compat.end_event_with(event, self._finished)

    def wait_and_end(self) -> None:
        for operation in self._operations:
            while not (self.is_cut_short or operation.finished(WAIT_SLICE_MS)):
                pass
        self._finished.set_result(None)


class _EventEnder:
    """Has a thread for each open event, since they finish in any order. It reuses them: a trace lists every one.

    A script may start thousands of calls at once. So past a limit, an event ends as soon as its call has started.
    """

    def __init__(self) -> None:
        self._open: set[_OpenEvent] = set()
        self._queue: queue.SimpleQueue[_OpenEvent] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def end_when_finished(self, event: Any, operations: Sequence[Operation]) -> None:
        if len(self._open) >= _MOST_OPEN_EVENTS:
            compat.end_event(event)
            return
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._serve, name="gradkeel-profiler", daemon=True).start()
        has_finished = all(each.finished() for each in operations)
        opened = _OpenEvent(event, operations)
        self._open.add(opened)
        self._queue.put(opened)
        if has_finished:  # or the event would go on until this thread next releases the GIL
            opened.has_ended.wait()

    def _serve(self) -> None:
        while opened := self._queue.get():
            opened.wait_and_end()
            self._open.discard(opened)
            self._idle_threads.release()
            opened.has_ended.set()
            del opened  # or it would stay alive until the next one comes

    def end_all(self) -> None:
        still_open = self._open.copy()
        for each in still_open:
            each.is_cut_short = True
        for each in still_open:
            each.has_ended.wait()


@functools.cache
def _event_ender() -> _EventEnder:
    ender = _EventEnder()
    compat.call_before_profiler_stops(ender.end_all)  # it then frees its records, and ending an event writes to one
    atexit.register(ender.end_all)
    return ender
