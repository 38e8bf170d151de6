"""monitored_barrier, which works as Gloo's does: each rank reports to rank 0, which alone keeps the timeout.

The process group calls it on its caller's thread. It is made of sends and receives, so it also names a rank that is in
another collective of the group. A timeout fails the group. Scripts look for Gloo's phrases in the errors, so those come
first, and then the sidecar's report on the missing rank.
"""

from __future__ import annotations

import ctypes
import math
import time
from datetime import timedelta

from .._abi import KEEP_TIMEOUT, Buffer, Call, Op
from .._client import GradkeelError, Group, Operation
from .._debugger import extended_deadline
from ._calls import milliseconds


class MonitoredBarrier:
    def __init__(self, group: Group, rank: int, size: int) -> None:
        self._group = group
        self._rank = rank
        self._others = range(1, size)
        self._tag = 0  # each barrier has a new one, and no script's is negative

    def run(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        self._tag -= 1
        if self._rank != 0:
            self._report()
            return
        (self._await_all if wait_all_ranks else self._await_in_turn)(milliseconds(timeout))
        for answer in [self._start(Op.SEND, rank) for rank in self._others]:
            answer.wait()

    def _start(self, op: Op, peer: int, timeout_ms: int = 0) -> Operation:
        """An empty message. Without a timeout it has the group's."""
        call = Call(ctypes.sizeof(Call), KEEP_TIMEOUT if timeout_ms > 0 else 0, op, peer=peer, tag=self._tag)
        call.timeout_ms = max(timeout_ms, 0)
        call.inputs = call.outputs = ctypes.pointer(Buffer())
        call.input_count = call.output_count = 1
        return Operation(self._group, call, None)

    def _report(self) -> None:
        try:
            for operation in [self._start(Op.SEND, 0), self._start(Op.RECV, 0)]:
                operation.wait()
        except GradkeelError as error:
            raise GradkeelError(
                f"Rank {self._rank} successfully reached monitoredBarrier, but received errors while waiting for "
                f"send/recv from rank 0\n{error}"
            ) from None

    def _await_in_turn(self, timeout_ms: int) -> None:
        deadline = time.monotonic() + timeout_ms / 1000
        for rank in self._others:
            if time.monotonic() >= deadline:  # an earlier rank may have been at a breakpoint
                deadline = extended_deadline(timeout_ms / 1000) or deadline
            left_ms = math.ceil((deadline - time.monotonic()) * 1000)
            if left_ms <= 0:
                raise GradkeelError(
                    f"Rank 0 timed out in monitoredBarrier after {timeout_ms} ms, before it came to rank {rank}"
                )
            try:
                self._start(Op.RECV, rank, left_ms).wait()
            except GradkeelError as error:
                raise _failed(f"Rank {rank}", timeout_ms, error) from None

    def _await_all(self, timeout_ms: int) -> None:
        reports = {rank: self._start(Op.RECV, rank, timeout_ms) for rank in self._others}
        errors = {}
        for rank, report in reports.items():
            try:
                report.wait()
            except GradkeelError as error:
                errors[rank] = error
        if errors:
            raise _failed(f"Ranks {', '.join(map(str, errors))}", timeout_ms, errors[min(errors)])


def _failed(who: str, timeout_ms: int, error: GradkeelError) -> GradkeelError:
    return GradkeelError(f"[Rank 0]: {who} failed to pass monitoredBarrier in {timeout_ms} ms\n{error}")
