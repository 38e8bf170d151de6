"""Python objects that own the handles of the C interface: the connection, groups and operations.

gradkeel.torch is built on them, and they know nothing of PyTorch. Any thread may use them. An operation's memory stays
alive until the library has finished with it, whatever the caller drops.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from . import _abi
from ._blocked import BlockedThreads
from ._lingering import end_if_uncaught

# Waits block in C without the GIL, and return this often so that signal handlers can run.
WAIT_SLICE_MS = 100
STACK_FRAMES = 8
# Modules that wrap backward() and other functions of PyTorch. Their frames would push the script's out of a stack.
_WRAPPERS = ("gradkeel/_torch_compat.py", "gradkeel/_gradient_check.py", "gradkeel/torch/_errors.py")
_TRANSFERS = frozenset([int(_abi.Op.SEND), int(_abi.Op.RECV)])


class _ReplaceableBase(RuntimeError):
    """Python can replace a class's base only if that is not a built-in."""


class GradkeelError(_ReplaceableBase):
    """The job has failed, or a call has timed out. Every later call of that job or group fails for the same reason."""


def derive_errors_from(base: type[RuntimeError]) -> None:
    """Makes GradkeelError a subclass of a framework's own error, which this package must not import before its user."""
    GradkeelError.__bases__ = (base,)


def format_stack(innermost: FrameType) -> str:
    frames = (each for each in traceback.walk_stack(innermost) if not each[0].f_code.co_filename.endswith(_WRAPPERS))
    summary = traceback.StackSummary.extract(frames, limit=STACK_FRAMES)
    summary.reverse()
    return "".join(summary.format())


def check(status: int) -> None:
    if status in (_abi.INVALID, _abi.FAILED):
        message = _abi.library().gradkeel_last_error().decode(errors="replace")
        if status == _abi.FAILED:
            end_if_uncaught()
        raise (ValueError if status == _abi.INVALID else GradkeelError)(f"gradkeel: {message}")


class Client:
    """This process's connection to its sidecar.

    It stays open until the process ends. If it closed sooner, the other ranks would fail before this
    one had exited, and one of them would be reported as the cause.
    """

    def __init__(self) -> None:
        self.library = _abi.library()
        self.handle = ctypes.c_void_p()
        check(self.library.gradkeel_connect(None, -1, self.handle))
        self.rank: int = self.library.gradkeel_rank(self.handle)
        self.world_size: int = self.library.gradkeel_world_size(self.handle)
        self.has_gpu = bool(self.library.gradkeel_gpu(self.handle))
        # These keep their memory alive, even if the caller drops every reference to it.
        self.unfinished: set[Operation] = set()
        # Those of them that finish in order, by the id() of their group, and the sends and receives on a GPU.
        self.collectives: dict[int, deque[Operation]] = {}
        self._gpu_transfers: deque[Operation] = deque()
        self.blocked_threads = BlockedThreads(self._set_blocked)
        self._sweep_at = 1
        self._tracking = threading.Lock()
        # Nor may the interpreter free that memory as it shuts down, while the library is still copying.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.unfinished))
        atexit.register(self._finish_gpu_work)
        self._thread = threading.get_ident()
        threading.Thread(target=self._answer_stack_requests, name="gradkeel-stack", daemon=True).start()

    def _answer_stack_requests(self) -> None:
        """Runs on its own thread, and sends this rank's stack when the sidecar asks, because others wait for it."""
        while self.library.gradkeel_await_inquiry(self.handle) == _abi.OK:
            frames = sys._current_frames()
            frame = frames.get(self._thread) or frames.get(threading.main_thread().ident or 0)
            stack = format_stack(frame) if frame else ""
            del frames, frame  # they would keep that thread's tensors alive
            self.library.gradkeel_answer_inquiry(self.handle, stack.rstrip().encode(errors="replace"))

    def _finish_gpu_work(self) -> None:
        """Runs at exit. A blocking call on a GPU returns once it is queued, and other ranks need it to finish."""
        if hasattr(sys, "last_value"):  # an exception is ending the program, and the job with it
            return
        with contextlib.suppress(GradkeelError):
            for operation in self.unfinished.copy():
                if operation.awaited_by_stream:
                    operation.wait()

    def check_rank_and_size(self, rank: int, size: int) -> None:
        if (rank, size) != (self.rank, self.world_size):
            raise ValueError(
                f"gradkeel: init_process_group was told that this is rank {rank} of {size}, "
                f"but in the job it is rank {self.rank} of {self.world_size}. Leave rank and world_size to gradkeel, "
                "and start no ranks of your own (mp.spawn and torchrun need launch: perPod, and torchrun no "
                "--nproc-per-node or --nnodes)"
            )

    def abort(self, reason: str) -> None:
        self.library.gradkeel_abort(self.handle, reason.encode())

    def allocate(self, size: int) -> ctypes.Array[ctypes.c_char]:
        """Memory that the sidecar shares. It is freed with the array."""
        address = ctypes.c_void_p()
        check(self.library.gradkeel_alloc(self.handle, size, address))
        memory = (ctypes.c_char * size).from_address(address.value or 0)
        # Not at exit, when tensors may still be using it.
        weakref.finalize(memory, self.library.gradkeel_free, self.handle, address).atexit = False  # type: ignore[misc]
        return memory

    def reserved(self) -> dict[int, int]:
        """The memory that the job's placement reserves, by rank."""
        sizes = [ctypes.c_uint64() for _ in range(self.world_size)]
        for rank, size in enumerate(sizes):
            check(self.library.gradkeel_reserved(self.handle, rank, size))
        return {rank: size.value for rank, size in enumerate(sizes) if size.value}

    def is_transferring_on_gpu(self) -> bool:
        with self._tracking:
            _drop_finished(self._gpu_transfers)
            return bool(self._gpu_transfers)

    def unfinished_collectives(self, group: Group) -> list[Operation]:
        with self._tracking:
            return [each for each in self.collectives.get(id(group), ()) if each in self.unfinished]

    def _set_blocked(self, operations: Sequence[Operation]) -> None:
        handles = (ctypes.c_void_p * len(operations))(*(each.handle for each in operations))
        self.library.gradkeel_set_blocked(self.handle, handles, len(operations))

    def drop_finished(self) -> None:
        """Lets go of operations that have finished with nobody waiting."""
        with self._tracking:
            self.collectives = {key: each for key, each in self.collectives.items() if _drop_finished(each)}
            # Sends and receives finish in any order, so all are polled each time their number doubles.
            if len(self.unfinished) >= self._sweep_at:
                for earlier in self.unfinished.copy():
                    earlier.finished()
                self._sweep_at = 2 * len(self.unfinished) + 1

    def track(self, operation: Operation, group: Group) -> None:
        """Keeps the operation alive until it finishes."""
        self.drop_finished()
        with self._tracking:
            self.unfinished.add(operation)
            if not operation.is_transfer:
                self.collectives.setdefault(id(group), deque()).append(operation)
            elif operation.gpu is not None:
                _drop_finished(self._gpu_transfers).append(operation)


def _drop_finished(operations: deque[Operation]) -> deque[Operation]:
    """Drops those at the front that have finished."""
    while operations and operations[0].finished():
        operations.popleft()
    return operations


_connecting = threading.Lock()
_client: Client | None = None


def connect() -> Client:
    global _client
    with _connecting:
        if _client is None:
            _client = Client()
        return _client


def abort_if_connected(reason: str) -> None:
    """Fails the job, and gives every rank the reason, if this process has used the sidecar."""
    if _client is not None:
        _client.abort(reason)


class Group:
    """Owns a group's handle, and releases it with the last reference. Unfinished operations and stores hold one."""

    def __init__(self, client: Client, name: str, ranks: Sequence[int], timeout_ms: int) -> None:
        self.client = client
        self.handle = ctypes.c_void_p()
        members = (ctypes.c_int * len(ranks))(*ranks)
        check(
            client.library.gradkeel_group_create(
                client.handle, name.encode(), members, len(ranks), timeout_ms, self.handle
            )
        )
        client.library.gradkeel_group_set_independent(self.handle)

    def set_timeout(self, timeout_ms: int) -> None:
        self.client.library.gradkeel_group_set_timeout(self.handle, timeout_ms)

    def unfinished_collectives(self) -> list[Operation]:
        return self.client.unfinished_collectives(self)

    def free_resources(self) -> None:
        """Waits for the group's collectives, and lets the sidecar free its communicators.

        The handle stays. Scripts keep references to a destroyed group, in a DDP model for one, and Gloo lets them go on
        calling it. Sends and receives use none of the group's resources, so they are not waited for.
        """
        for operation in self.unfinished_collectives():
            if not operation.finished():  # after a timeout that was caught, later calls have failed unseen
                operation.wait()
        self.client.library.gradkeel_group_free_resources(self.handle)

    def __del__(self) -> None:
        self.client.library.gradkeel_group_release(self.handle)


class Operation:
    """A submitted call. `memory` is whatever owns its buffers, and `gpu` is whatever names their GPU."""

    gpu: Any = None
    is_transfer = awaited_by_stream = False
    _has_ended = _has_succeeded = False
    _stream = 0

    def __init__(
        self, group: Group, call: _abi.Call | _abi.StoreCall, memory: object, gpu: Any = None, store: Any = None
    ) -> None:
        self.set_up(group, ctypes.c_void_p(), memory)
        self.gpu = gpu
        self.is_transfer = store is None and call.op in _TRANSFERS
        self._stream = call.stream or 0
        if store is None:
            check(self._library.gradkeel_submit(group.handle, call, self.handle))
        else:
            check(self._library.gradkeel_store_submit(store, call, self.handle))
        group.client.track(self, group)

    @classmethod
    def begun(cls, group: Group, handle: ctypes.c_void_p, memory: object) -> Operation:
        """Takes over the handle of a collective on the host."""
        operation = cls.__new__(cls)
        operation.set_up(group, handle, memory)
        group.client.track(operation, group)
        return operation

    def set_up(self, group: Group, handle: ctypes.c_void_p, memory: object) -> None:
        self.group: Group | None = group  # until it has finished
        self.handle = handle
        self._memory = memory
        self._client = group.client
        self._library = group.client.library

    def _status(self, timeout_ms: int) -> int:
        if self._has_succeeded:
            return _abi.OK
        status: int = self._library.gradkeel_wait(self.handle, timeout_ms)
        if status in (_abi.OK, _abi.FAILED):
            self._client.unfinished.discard(self)
            self._memory = self.group = None
            self._has_ended, self._has_succeeded = True, status == _abi.OK
        return status

    def finished(self, timeout_ms: int = 0) -> bool:
        """Whether it has succeeded or failed."""
        return self._has_ended or self._status(timeout_ms) != _abi.PENDING

    def wait_to_finish(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Returns when it has succeeded or failed, or when `gives_up`, which is called between slices, says so."""
        if self.finished(WAIT_SLICE_MS):
            return
        is_cpu_collective = self.gpu is None and not self.is_transfer
        blocked = self._client.blocked_threads
        with blocked.waiting_for(self) if is_cpu_collective else contextlib.nullcontext(lambda: None) as look:
            while not gives_up() and not self.finished(WAIT_SLICE_MS):
                look()

    def wait(self, deadline: float | None = None) -> bool:
        """Raises if it fails. False if the deadline, on `time.monotonic`, comes first."""
        if self._status(WAIT_SLICE_MS if deadline is None else 0) == _abi.OK:
            return True
        if deadline is None:
            self.wait_to_finish()
        while True:
            left_ms = WAIT_SLICE_MS if deadline is None else int((deadline - time.monotonic()) * 1000) + 1
            status = self._status(max(0, min(WAIT_SLICE_MS, left_ms)))
            check(status)
            if status == _abi.OK or left_ms <= 0:
                return status == _abi.OK

    def order_before(self, stream: int) -> None:
        """Makes a CUDA stream wait for it. Raises if the job is known to have failed."""
        if self.is_transfer or self._client.is_transferring_on_gpu():
            # If the stream waited, this thread could block on it inside CUDA, holding a lock that the threads
            # which copy for sends and receives need. So the thread waits here.
            self.wait()
            return
        check(self._library.gradkeel_stream_wait(self.handle, stream))
        self.awaited_by_stream = True
        if stream == self._stream:  # whatever reuses the memory there now comes after the work
            self._memory = None

    def source(self) -> int:
        return int(self._library.gradkeel_work_source(self.handle))

    def __del__(self) -> None:
        self._library.gradkeel_work_release(self.handle)
