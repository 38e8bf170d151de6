"""Copies a rank's share into a part's memory. A GPU's copies run beside the next forward pass.

The thread that calls `save` calls it. When `copy` returns, the script may queue any work on its current stream:

- An optimizer's state goes to the host on a stream of its own, and the optimizer's next step waits for that. If
  anything else writes to it meanwhile, the part is not committed, and that state counts as "all else" from then on.
- All else might change sooner, so it is first copied within the GPU, on the current stream. Without room for that, it
  goes to the host on the current stream. PyTorch's allocator waits for such a copy's memory if the script needs it.

A thread then waits for the GPU, and commits the part.
"""

from __future__ import annotations

import collections
import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _abi
from ... import _torch_compat as compat
from ..._snapshots.parts import CheckpointError, describe_bytes, tell
from .._any_group import bytes_of

_SLOTS = 2
_PARALLEL_BYTES = 1 << 20  # from here on PyTorch's threads make up for the cost of its call


class Copy(NamedTuple):
    source: Tensor  # contiguous
    position: int  # in the part
    optimizer: Any  # the one whose step alone changes it, or None


def cut(data: Tensor, span: slice) -> Tensor:
    """Those of a contiguous tensor's bytes."""
    return data if span.stop - span.start == data.nbytes else bytes_of(data)[span]


@compat.hidden_from_compiler
class _StepGuard:
    """Holds optimizers' steps back until the copies have finished. Optimizers are known by their ids."""

    def __init__(self) -> None:
        self.events: dict[torch.device, Any] = {}
        self.is_torn = False  # something other than a step has written to state that was being copied
        self._stepped: set[int] = set()  # since the last save, and so through this hook
        self._unguarded: set[int] = set()  # their state may change with no call of this hook
        self._watched: list[tuple[Tensor, int, int]] = []  # with its count of writes, and its optimizer
        self._lock = threading.Lock()

    def watch(self, copies: Sequence[Copy]) -> set[int]:
        """Returns the optimizers whose state stays as it is until a step that this will hold back."""
        held, self._stepped, self.is_torn = self._stepped - self._unguarded, set(), False
        self._watched = [
            (each.source, compat.count_of_writes(each.source), id(each.optimizer))
            for each in copies
            if id(each.optimizer) in held and not each.source.is_inference()
        ]
        return held

    def stop_watching(self) -> None:
        """Any thread may call it."""
        with self._lock:
            written = {optimizer for each, count, optimizer in self._watched if compat.count_of_writes(each) != count}
            self._watched = []
            self._unguarded |= written
            self.is_torn |= bool(written)

    def before_step(self, optimizer: Any, *_: Any) -> None:
        if torch.cuda.is_current_stream_capturing():  # a step that a CUDA graph replays calls no hook
            self._unguarded.add(id(optimizer))
            return
        self._stepped.add(id(optimizer))
        self.stop_watching()
        for device, event in self.events.items():
            torch.cuda.current_stream(device).wait_event(event)


class _PinnedSlots:
    """A GPU copies in the background only into pinned memory. That must not be unmapped while it is pinned."""

    def __init__(self) -> None:
        self._slots: list[tuple[mmap.mmap, int, torch.device]] = []  # with their addresses, the latest last

    def pin(self, memory: mmap.mmap, address: int, device: torch.device) -> None:
        known = [each for each in self._slots if each[0] is memory]
        self._slots = [each for each in self._slots if each[0] is not memory]
        self.unpin(but=_SLOTS - 1)
        if not known:
            portable = 1  # pinned for every GPU
            with torch.cuda.device(device):  # so that no other GPU gets a context
                runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
                status = int(runtime.cudaHostRegister(address, len(memory), portable))
            if status != 0:
                size = describe_bytes(len(memory))
                raise CheckpointError(f"gradkeel: CUDA cannot pin {size} for a save: error {status}")
        self._slots.append((memory, address, device))

    def unpin(self, but: int = 0) -> None:
        while len(self._slots) > but:
            _, address, device = self._slots[0]
            with torch.cuda.device(device):
                torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
            del self._slots[0]


class Copier:
    def __init__(self) -> None:
        self._pinned, self._cleanup = _PinnedSlots(), contextlib.ExitStack()
        self._cleanup.callback(self._pinned.unpin)
        # A script may drop its Checkpointer unclosed. When Python exits there is no need.
        weakref.finalize(self, self._cleanup.close).atexit = False  # type: ignore[misc]
        self._streams: dict[torch.device, Any] = {}
        self._guard: _StepGuard | None = None
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def copy(self, copies: Sequence[Copy], memory: mmap.mmap, commit: Callable[[], None]) -> None:
        """`commit` is called once all have been made, perhaps later and on another thread, unless they are torn."""
        part = torch.frombuffer(memory, dtype=torch.uint8)
        on_gpus = collections.defaultdict(list)
        address, has_threads = part.data_ptr(), torch.get_num_threads() > 1
        copy_bytes = _abi.library().gradkeel_copy
        for source, position, optimizer in copies:
            size = source.nbytes
            if source.is_cuda:
                on_gpus[source.device].append(Copy(bytes_of(source), position, optimizer))
            elif source.is_cpu and position + size <= len(memory) and not (has_threads and size >= _PARALLEL_BYTES):
                copy_bytes(address + position, source.data_ptr(), size)
            else:
                part[position : position + size].copy_(bytes_of(source))
        if not on_gpus:
            commit()
            return
        self._pinned.pin(memory, part.data_ptr(), next(iter(on_gpus)))
        if self._guard is None:
            self._guard = _StepGuard()
            self._cleanup.enter_context(register_optimizer_step_pre_hook(self._guard.before_step))
        guard = self._guard
        held = guard.watch([each for own in on_gpus.values() for each in own])
        guard.events = {device: self._queue(device, own, part, held) for device, own in on_gpus.items()}
        thread = threading.Thread(target=self._commit_later, args=(guard, commit), name="gradkeel-save")
        thread.start()
        self._thread = thread

    def finish(self) -> None:
        """Waits until the last part has been committed, or never will be."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        self._cleanup.close()

    def _queue(self, device: torch.device, copies: Sequence[Copy], part: Tensor, held: set[int]) -> Any:
        """Returns an event that follows the copies."""
        background, has_room = [], True
        for source, position, optimizer in copies:
            target = part[position : position + len(source)]
            is_still = id(optimizer) in held
            if has_room and not is_still:
                try:
                    source, is_still = source.clone(), True
                except torch.OutOfMemoryError:
                    has_room = False
            if is_still:
                background.append((target, source))
            else:
                target.copy_(source, non_blocking=True)
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        stream = self._streams[device]
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            for target, source in background:
                target.copy_(source, non_blocking=True)
                source.record_stream(stream)
            return stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]

    def _commit_later(self, guard: _StepGuard, commit: Callable[[], None]) -> None:
        try:
            for device, event in guard.events.items():
                torch.cuda.set_device(device)
                event.synchronize()
            guard.events = {}
            guard.stop_watching()
            if guard.is_torn:
                tell(
                    "warning: a save is dropped, since the script wrote to an optimizer's state while that was being "
                    "copied; later saves allow for this"
                )
            else:
                commit()
        except Exception as error:
            self._failure = error
