"""PyTorch's Work handles and futures, for operations that run in the client library.

Any thread may wait on a Work. An operation goes on whether or not anyone waits. Futures of CPU operations and of sends
and receives are completed by the threads named gradkeel-futures, unless the operation has finished already.
"""

from __future__ import annotations

import atexit
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from .. import _torch_compat as compat
from .._client import GradkeelError, Operation
from .._debugger import extended_deadline
from . import _cuda
from ._errors import noting_errors


@compat.overrides(compat.WORK_METHODS)
@compat.hidden_from_compiler
class Work(torch.distributed.Work):
    def __init__(self, operations: Sequence[Operation], results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.operations = operations
        self._results = list(results)
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout here raises, and leaves the operation running. Zero means none, as elsewhere in PyTorch.

        For a collective on a GPU it is the current stream that waits, unless there is a timeout.
        """
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        for operation in self.operations:
            if operation.gpu is not None and deadline is None:
                operation.order_before(_cuda.current_stream(operation.gpu))
                continue
            while not operation.wait(deadline):
                if not timeout or (deadline := extended_deadline(timeout.total_seconds())) is None:
                    message = f"gradkeel: the operation has not finished after {timeout}"
                    raise torch.distributed.DistBackendError(message)
        return True

    def is_completed(self) -> bool:
        return all(operation.finished() for operation in self.operations)

    def exception(self) -> GradkeelError | None:
        try:
            if self.is_completed():
                self.wait()
        except GradkeelError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.operations[0].wait()
        return self.operations[0].source()

    def get_future(self) -> torch.futures.Future[Any]:
        gpus: set[Any] = {None if operation.is_transfer else operation.gpu for operation in self.operations}
        if self._future is None and gpus and None not in gpus:
            self._future = _cuda.future_after(gpus.pop(), self.result)
        elif self._future is None:
            finished: torch.futures.Future[Any] = torch.futures.Future()
            # An error must be raised in a callback: DDP crashes on one given to set_exception.
            operations, results = self.operations, self._results
            self._future = finished.then(lambda _: noting_errors(Work(operations, results).result))
            if self.is_completed():  # DDP reads the value of a future that it asks for after wait()
                finished.set_result(None)
            else:
                _completer.complete_when_finished(operations, finished)
        return self._future


class FinishedWork(Work):
    """Of a blocking call. Every small collective makes one, so it does no more than it must."""

    operations = ()
    _future = None

    def __init__(self, result: list[torch.Tensor]) -> None:
        _init_base(self)
        self._results = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


_init_base = torch.distributed.Work.__init__

_Completion = tuple[Sequence[Operation], "torch.futures.Future[Any]"]


class _FutureCompleter:
    """Completes futures on threads of its own, which is where their callbacks then run.

    A group's collectives finish in order, so one thread serves all their futures, and groups do not wait for each
    other. A send or receive may finish at any time, and a callback may wait for a future that it has made itself. So
    each of those gets a thread to itself.
    """

    _MOST_IDLE = 2

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[object, deque[_Completion]] = {}  # those that are being served, or are about to be
        self._unserved: deque[object] = deque()  # their keys
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._stopping = False

    def complete_when_finished(self, operations: Sequence[Operation], future: torch.futures.Future[Any]) -> None:
        with self._changed:
            is_alone = threading.current_thread() in self._threads or any(each.is_transfer for each in operations)
            key = object() if is_alone else id(operations[-1].group)
            if key not in self._queues:
                if len(self._unserved) >= self._idle:
                    thread = threading.Thread(target=self._serve, name="gradkeel-futures", daemon=True)
                    thread.start()  # first, so that nothing is left waiting for a thread that could not start
                    self._threads.add(thread)
                    self._idle += 1
                self._queues[key] = deque()
                self._unserved.append(key)
                self._changed.notify()
            self._queues[key].append((operations, future))

    def _serve(self) -> None:
        while (key := self._take_queue()) is not None:
            while completion := self._take_completion(key):
                self._complete(*completion)
                del completion  # or its tensors would stay alive until the next one comes

    def _take_queue(self) -> object | None:
        with self._changed:
            while not self._unserved and not self._stopping and self._idle <= self._MOST_IDLE:
                self._changed.wait()
            self._idle -= 1
            if self._unserved and not self._stopping:
                return self._unserved.popleft()
            self._threads.discard(threading.current_thread())
            return None

    def _take_completion(self, key: object) -> _Completion | None:
        with self._changed:
            if self._queues[key]:
                return self._queues[key].popleft()
            del self._queues[key]
            self._idle += 1
            return None

    def _complete(self, operations: Sequence[Operation], future: torch.futures.Future[Any]) -> None:
        for operation in operations:
            operation.wait_to_finish(gives_up=lambda: self._stopping)
            if not operation.finished():
                return
        future.set_result(None)

    def stop(self) -> None:
        """A thread that is still inside PyTorch when the interpreter ends would abort the process."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            threads = list(self._threads)
        for thread in threads:
            thread.join(timeout=5)


_completer = _FutureCompleter()
atexit.register(_completer.stop)
