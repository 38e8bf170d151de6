"""PyTorch's Work handles and futures, for operations that run in the client library.

Any thread may wait on a Work. An operation goes on whether or not anyone waits. Futures of CPU operations and of sends
and receives are completed by the threads named gradkeel-futures, unless the operation has finished already.
"""

from __future__ import annotations

import atexit
import queue
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from .. import _torch_compat as compat
from .._client import WAIT_SLICE_MS, GradkeelError, Operation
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


class _FutureCompleter:
    """Completes futures on a thread of its own, which is where their callbacks then run."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Sequence[Operation], torch.futures.Future[Any]] | None]
        self._queue = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._stopping = False

    def complete_when_finished(self, operations: Sequence[Operation], future: torch.futures.Future[Any]) -> None:
        with self._lock:
            if not self._threads:
                self._start(self._serve_queue)
            # Collectives finish in order, so one thread serves them all. A send or receive may finish at
            # any time, and a callback may wait for a future that it has made itself.
            if threading.current_thread() in self._threads or any(each.is_transfer for each in operations):
                self._start(self._complete, operations, future)
            else:
                self._queue.put((operations, future))

    def _start(self, target: Any, *arguments: object) -> None:
        thread = threading.Thread(target=target, args=arguments, name="gradkeel-futures", daemon=True)
        self._threads = [each for each in self._threads if each.is_alive()] + [thread]
        thread.start()

    def _serve_queue(self) -> None:
        while item := self._queue.get():
            self._complete(*item)
            del item  # or its tensors would stay alive until the next one comes

    def _complete(self, operations: Sequence[Operation], future: torch.futures.Future[Any]) -> None:
        for operation in operations:
            while not operation.finished(WAIT_SLICE_MS):
                if self._stopping:
                    return
        future.set_result(None)

    def stop(self) -> None:
        """A thread that is still inside PyTorch when the interpreter ends would abort the process."""
        self._stopping = True
        self._queue.put(None)
        for thread in self._threads:
            thread.join(timeout=5)


_completer = _FutureCompleter()
atexit.register(_completer.stop)
