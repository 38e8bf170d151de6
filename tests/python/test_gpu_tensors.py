"""The backend's handling of CUDA tensors, on simulated GPUs.

PyTorch's CUDA runtime cannot run on the simulator, so a subclass stands for its tensors, and a patch for its current
stream. tests/gpu has the tests with real ones.
"""

import ctypes
import functools
import os
import types
import weakref

import pytest
import torch
import torch.distributed as dist

from support.gpus import Machine
from support.ranks import Ranks

Address = ctypes.c_uint64


class Driver:
    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self("cuInit", 0)
        self("cuDevicePrimaryCtxRetain", ctypes.byref(context), self.device.index)
        self("cuCtxSetCurrent", context)
        self("cuStreamCreate", ctypes.byref(self.stream), 1)
        self._gate = (ctypes.c_uint64 * 1)()
        self("cuMemHostRegister_v2", self._gate, ctypes.c_size_t(8), 2)
        torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=self.stream.value)

    def __call__(self, function, *arguments):
        assert getattr(self._library, function)(*arguments) == 0, function

    def hold_stream(self):
        self("cuStreamWaitValue64_v2", self.stream, self._gate, Address(self._gate[0] + 1), 0)

    def release_stream(self):
        self._gate[0] += 1


@functools.cache
def driver():
    return Driver()


class OnGpu(torch.Tensor):
    """Made and read on the current stream, as a CUDA tensor is."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False
    device = property(lambda self: driver().device)

    @staticmethod
    def of(values):
        tensor, cuda = values.as_subclass(OnGpu), driver()
        tensor.address, size = Address(), ctypes.c_size_t(values.nbytes)
        cuda("cuMemAlloc_v2", ctypes.byref(tensor.address), size)
        cuda("cuMemcpyHtoDAsync_v2", tensor.address, Address(values.data_ptr()), size, cuda.stream)
        return tensor

    def data_ptr(self):
        return self.address.value

    def cpu(self):
        values, cuda = torch.empty(self.shape, dtype=self.dtype), driver()
        cuda("cuMemcpyDtoHAsync_v2", Address(values.data_ptr()), self.address, Address(values.nbytes), cuda.stream)
        return values


@pytest.fixture(scope="module")
def on_gpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    machine = Machine(folder, 4)
    ranks = Ranks(folder, (2, 1), workers=[{"gpus": [3, 2]}, {"gpus": [1]}], env=machine.env())
    yield ranks.run
    ranks.close()
    assert machine.records("misuse") == []
    assert {record["index"] for record in machine.records("context")} == {"1", "2", "3"}


def test_a_blocking_call_returns_while_its_stream_is_held_and_the_stream_gets_the_sum(on_gpus):
    @on_gpus
    def _(rank, size):
        driver().hold_stream()
        tensor = OnGpu.of(torch.full((5_000_000,), rank + 1.0))
        dist.all_reduce(tensor)
        work = dist.all_reduce(tensor, dist.ReduceOp.SUM, async_op=True)
        assert work.wait()
        assert not work.is_completed()
        dist.all_reduce(on_cpu := torch.ones(1))
        assert on_cpu.item() == size
        driver().release_stream()
        assert tensor.cpu().eq(18).all()


def test_a_barrier_finishes_earlier_work_on_the_gpu(on_gpus):
    @on_gpus
    def _(rank, size):
        work = dist.all_reduce(OnGpu.of(torch.ones(5_000_000)), async_op=True)
        dist.barrier()
        assert work.is_completed()


def test_a_tensor_is_let_go_once_its_stream_waits_for_the_collective(on_gpus):
    @on_gpus
    def _(rank, size):
        driver().hold_stream()
        dist.all_reduce(tensor := OnGpu.of(torch.ones(1)))
        watcher = weakref.ref(tensor)
        del tensor
        driver().release_stream()
        assert watcher() is None


def test_no_stream_waits_for_a_collective_while_a_transfer_needs_this_process(on_gpus):
    @on_gpus
    def _(rank, size):
        received = dist.irecv(OnGpu.of(torch.zeros(1)), (rank - 1) % size)
        work = dist.all_reduce(OnGpu.of(torch.ones(5_000_000)), async_op=True)
        work.wait()
        assert work.is_completed()
        dist.send(OnGpu.of(torch.ones(1)), (rank + 1) % size)
        assert received.get_future().wait()[0].cpu().item() == 1


def test_subgroups_gathers_and_transfers(on_gpus):
    @on_gpus
    def _(rank, size):
        own = OnGpu.of(torch.tensor([rank + 1.0], dtype=torch.bfloat16))
        parts = [OnGpu.of(torch.zeros(1, dtype=torch.bfloat16)) for _ in range(size)]
        dist.all_gather(parts, own)
        assert [part.cpu().item() for part in parts] == [1, 2, 3]
        for work in [dist.isend(own, (rank + 1) % size), dist.irecv(parts[0], (rank - 1) % size)]:
            work.wait()
        assert parts[0].cpu().item() == (rank - 1) % size + 1
        ends = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(own, dist.ReduceOp.AVG, ends)
        assert own.cpu().item() == 2


def test_what_nccl_lacks_and_mixed_devices_are_refused(on_gpus):
    @on_gpus
    def _(rank, size):
        with pytest.raises(ValueError, match="NCCL has no sum of int16"):
            dist.all_reduce(OnGpu.of(torch.ones(1, dtype=torch.int16)))
        with pytest.raises(ValueError, match="on one device"):
            dist.all_gather([torch.ones(1)] * size, OnGpu.of(torch.ones(1)))
