"""Stand-ins for CUDA's streams and events and for PyTorch's allocator. A test says when their work runs.

The rules are those of the CUDA runtime's documentation, and of PyTorch's for its caching allocator:
- A stream runs its work in order. Streams are ordered among themselves only by events.
- An event follows the work that was in its stream when it was recorded.
- A copy to host memory returns before it is done only if that memory is registered. No range is registered twice.
- Freed memory may be reused at once by later work on the stream that allocated it, unless record_stream has named
  another stream. Then it is reused after that one's work, which an allocation waits for if it finds no other memory.

It shows the order of work, and nothing of speed: tests/gpu does that.
"""

import collections
import contextlib
import threading
import types
import weakref
from unittest import mock

import torch

DEVICE = torch.device("cuda", 1)


class Event:
    def __init__(self, blocking=False):
        self.reached = threading.Event()

    def synchronize(self):
        self.reached.wait()


class Stream:
    def __init__(self):
        self.queue = collections.deque()  # of functions to call, and events to wait for

    def record_event(self, event=None):
        event = event or Event()
        self.queue.append(event.reached.set)
        return event

    def wait_event(self, event):
        self.queue.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def run_one(self):
        """False if it is empty, or must wait."""
        if not self.queue or (isinstance(self.queue[0], Event) and not self.queue[0].reached.is_set()):
            return False
        if callable(work := self.queue.popleft()):
            work()
        return True


def memory_of(tensor):
    """An array that keeps the memory but not the tensor, and whose changes PyTorch does not count."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().numpy()


class OnGpu(torch.Tensor):
    is_cuda, device, gpu = True, DEVICE, None

    def record_stream(self, stream):
        self.gpu.record_stream(self, stream)

    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), keywords=None):
        if function.__name__ in ("clone", "copy_"):
            return getattr(cls.gpu, function.__name__)(*arguments, **keywords or {})
        return super().__torch_function__(function, kinds, arguments, keywords)


class Gpu:
    """The script has not made it the current device. `room` is the bytes that it has free."""

    def __init__(self, room):
        self.room, self.main, self.streams = room, Stream(), []
        self.registered, self.refuses_to_register = {}, False
        self.is_capturing, self.host_waits = False, 0
        self._current, self._device = self.main, None
        self._users, self._freed = {}, []

    def run(self, *streams):
        """Always takes the first of them that can go on."""
        while any(each.run_one() for each in streams or [self.main, *self.streams]):
            pass

    def fill(self, tensor, value):
        """Queues a kernel that changes it in place."""
        memory = memory_of(tensor)
        self._current.queue.append(lambda: memory.fill(value))
        torch.autograd.graph.increment_version(tensor)

    def allocate(self, size):
        while size > self.room and self._freed:
            self.run()
            self.room += self._freed.pop()
        if size > self.room:
            raise torch.OutOfMemoryError
        self.room -= size
        tensor = torch.full([size], 0xEE, dtype=torch.uint8).as_subclass(OnGpu)
        users = self._users[tensor.data_ptr()] = []
        weakref.finalize(tensor, self._free, memory_of(tensor), self._current, users)
        return tensor

    def _free(self, memory, stream, users):
        if users:
            self._freed.append(memory.nbytes)
        else:
            self.room += memory.nbytes
            stream.queue.append(lambda: memory.fill(0xEE))

    def clone(self, source):
        return self.copy_(self.allocate(source.nbytes), source)

    def record_stream(self, tensor, stream):
        self._users.get(tensor.data_ptr(), []).append(stream)

    def copy_(self, target, source, non_blocking=False):
        memories, address = (memory_of(target), memory_of(source)), target.data_ptr()
        self._current.queue.append(lambda: memories[0].__setitem__(..., memories[1]))
        is_registered = any(0 <= address - start <= size - target.nbytes for start, size in self.registered.items())
        if not target.is_cuda and not (non_blocking and is_registered):
            self.host_waits += 1
            self.run()
        return target

    def _register(self, address, size, flags):
        assert self._device == DEVICE, "this makes a context on another GPU"
        if self.refuses_to_register or address in self.registered:
            return 2 if self.refuses_to_register else 712
        self.registered[address] = size
        return 0

    def _unregister(self, address):
        assert self._device == DEVICE, "this makes a context on another GPU"
        del self.registered[address]

    def _new_stream(self, device):
        self.streams.append(Stream())
        return self.streams[-1]

    @contextlib.contextmanager
    def installed(self):
        runtime = types.SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        functions = {
            "Event": Event,
            "Stream": self._new_stream,
            "current_stream": lambda device: self._current,
            "stream": lambda stream: mock.patch.object(self, "_current", stream),
            "device": lambda device: mock.patch.object(self, "_device", device),
            "set_device": lambda device: None,
            "cudart": lambda: runtime,
            "is_current_stream_capturing": lambda: self.is_capturing,
        }
        with mock.patch.multiple(torch.cuda, **functions), mock.patch.object(OnGpu, "gpu", self):
            yield self
