"""`gradkeel.report`, which tells the sidecar how far the training has come.

The thread that trains calls it, at every step if it likes. A report is one datagram, for which the caller never waits.
Each holds all that is known, so one that is lost does no harm. Nothing here imports PyTorch or starts a thread.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import operator
import os
import socket
import struct
import sys
import time
from typing import Any, SupportsFloat, SupportsIndex

# ProgressReport in sidecar/telemetry/progress_metrics.h.
_DATAGRAM = struct.Struct("=QqqqdQ")
_SECONDS_AT_EXIT = 1.0


def report(step: SupportsIndex, total: SupportsIndex | float | None = None, loss: SupportsFloat | None = None) -> None:
    """Says that `step` of `total` steps are done, for the job's status, `gradkeel top` and the metrics.

    Only rank 0's calls count. A `total` or a `loss` that is left out stays as it was, and a total of `math.inf` means
    that the end is not known. The loss may be a tensor with one element. If that is on a GPU, it is copied without
    waiting, and goes with a later report.

    It never waits and never raises: a bad argument gets one warning. Outside gradkeel it does nothing.
    """
    if (reporter := _reporter()) is not None and _is_rank_0():
        reporter.report(step, total, loss)


def _is_rank_0() -> bool:
    """It is asked at every call, since a process that mp.spawn has started learns its rank only later."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    # The pod's command has started this rank itself, as mp.spawn and Lightning do.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return all(os.environ.get(name, "0") == "0" for name in ("PET_NODE_RANK", "LOCAL_RANK"))


def _count(value: Any, least: int) -> int:
    if getattr(value, "is_cuda", False):
        raise TypeError("reading it would wait for the GPU")
    number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    if not least <= number < 1 << 63:
        raise ValueError(f"it is {number}")
    return number


class _Loss:
    """The latest loss that could be read without waiting."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._copy: tuple[Any, Any] | None = None  # a tensor on the host, and the event after which it has the value

    def set(self, loss: Any, is_last: bool) -> None:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(loss, torch.Tensor):
            # Reading a whole DTensor is a collective, in which no other rank would take part.
            loss = loss.detach().to_local() if hasattr(loss, "to_local") else loss.detach()
            if loss.numel() != 1:
                raise ValueError(f"it has {loss.numel()} elements")
            if loss.is_cuda:
                return self._start_copy(torch.cuda, loss, is_last)
        self.value, self._copy = float(loss), None
        return None

    def _start_copy(self, cuda: Any, loss: Any, is_last: bool) -> None:
        """The host may stay steps ahead of the GPU, so a copy that each step replaced might never be read."""
        if (self._copy is None or is_last) and not cuda.is_current_stream_capturing():
            on_host = loss.to("cpu", non_blocking=True)
            self._copy = on_host, cuda.current_stream(loss.device).record_event()

    def finish_copy(self) -> None:
        # While a CUDA graph is being captured, asking after an event would spoil it.
        if self._copy is None or sys.modules["torch"].cuda.is_current_stream_capturing():
            return
        on_host, copied = self._copy
        if copied.query():
            self.value, self._copy = float(on_host), None


class _Reporter:
    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._process = int.from_bytes(os.urandom(8), "little")
        self._time, self._step, self._total, self._loss = 0, -1, 0, _Loss()
        self._warned: set[str] = set()
        atexit.register(self._repeat_last)

    def report(self, step: Any, total: Any, loss: Any) -> None:
        try:
            self._step, self._time = _count(step, 0), time.monotonic_ns()
        except Exception as error:
            self._warn("a step that is not a whole number of at least 0", error)
        try:
            if total is not None:
                self._total = 0 if isinstance(total, float) and total == math.inf else _count(total, 1)
        except Exception as error:
            self._warn("a total that is not a whole number of at least 1", error)
        try:
            self._loss.finish_copy()
            if loss is not None:
                self._loss.set(loss, is_last=self._step == self._total)
        except Exception as error:
            self._warn("a loss that cannot be read as one number", error)
        self._send()

    def _send(self) -> None:
        if self._step < 0:
            return
        loss = self._loss.value
        datagram = _DATAGRAM.pack(self._process, self._time, self._step, self._total, loss or 0.0, loss is not None)
        # The sidecar may be behind, gone, or of a release that takes no reports.
        with contextlib.suppress(OSError):
            self._socket.sendto(datagram, socket.MSG_NOSIGNAL, self._path)

    def _repeat_last(self) -> None:
        """No later report makes up for the last one, so at exit it may wait a moment for room."""
        if os.getpid() != self._pid or self._step < 0:
            return
        with contextlib.suppress(Exception):
            self._loss.finish_copy()
        with contextlib.suppress(OSError), self._socket:
            self._socket.connect(self._path)  # or the wait would not be for the sidecar's queue
            self._socket.settimeout(_SECONDS_AT_EXIT)
            self._send()

    def _warn(self, what: str, error: Exception) -> None:
        if what not in self._warned:
            self._warned.add(what)
            with contextlib.suppress(Exception):
                print(f"gradkeel: warning: report() leaves out {what}: {error}\n", end="", file=sys.stderr, flush=True)


# By process id, since a forked child's steps are its own.
_reporters: dict[int, _Reporter | None] = {}


def _reporter() -> _Reporter | None:
    pid = os.getpid()
    if pid not in _reporters:
        path = os.environ.get("GRADKEEL_SOCKET")
        # If the process has no descriptor to spare now, the next call tries again.
        with contextlib.suppress(OSError):
            _reporters[pid] = _Reporter(path + ".progress") if path else None
    return _reporters.get(pid)
