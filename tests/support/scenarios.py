"""The ranks' side of tests/sidecar/monitor/test_scenarios.py. The first argument names the function to run.

It needs no PyTorch, and its GPUs are simulated.
"""

import array
import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from gradkeel import GradkeelError, _abi
from gradkeel._abi import Op
from gradkeel._client import Group, Operation, connect
from support.jobs import worker_config
from support.plain_rank import INT32, call

client = connect()
rank = client.rank
world = Group(client, "world", range(client.world_size), 120_000)


def one():
    return array.array("i", [1])


def transfer(op, peer):
    call(world, op, one(), peer=peer)


class Gpu:
    """A stream, and two numbers on its GPU that are 7."""

    def __init__(self):
        self.cuda, context, self.stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        self.data, self.flag = ctypes.c_uint64(), ctypes.c_uint64()
        self("Init", 0)
        self("DevicePrimaryCtxRetain", ctypes.byref(context), int(os.environ["LOCAL_RANK"]))
        self("CtxSetCurrent", context)
        self("StreamCreate", ctypes.byref(self.stream), 1)
        self("MemAlloc_v2", ctypes.byref(self.data), ctypes.c_size_t(8))
        self("MemcpyHtoD_v2", self.data, (ctypes.c_int32 * 2)(7, 7), ctypes.c_size_t(8))

    def __call__(self, name, *arguments):
        assert getattr(self.cuda, f"cu{name}")(*arguments) == 0, name

    def hold(self):
        """Blocks the stream, as a kernel that never ends would."""
        self("MemHostRegister_v2", ctypes.byref(self.flag), ctypes.c_size_t(8), 2)
        self("StreamWaitValue64_v2", self.stream, ctypes.byref(self.flag), ctypes.c_uint64(1), 0)

    def all_reduce(self, count=1):
        buffer = ctypes.pointer(_abi.Buffer(self.data.value, 4 * count))
        request = _abi.Call(ctypes.sizeof(_abi.Call), _abi.ON_GPU, Op.ALLREDUCE, INT32, stream=self.stream.value)
        request.inputs = request.outputs = buffer
        request.input_count = request.output_count = 1
        operation = Operation(world, request, None)
        with contextlib.suppress(GradkeelError):
            operation.order_before(self.stream.value)
        return operation

    def block(self):
        """Waits for the stream inside CUDA, where no exception or signal handler can interrupt the rank."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self("StreamSynchronize", self.stream)
        print("the stream has finished")


def gpu_calls_differ():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gpu = Gpu()
    try:
        gpu.all_reduce(count=1 + rank).wait()
    except GradkeelError as error:
        values = (ctypes.c_int32 * 2)()
        gpu("MemcpyDtoH_v2", values, gpu.data, ctypes.c_size_t(8))
        print(list(values), error)
        sys.exit(1)


def gpu_rank_is_absent(how):
    gpu = Gpu()
    gpu.all_reduce().wait()
    call(world, Op.BARRIER)
    queued = Path(os.environ["GRADKEEL_SOCKET"]).with_name("queued")
    if rank == 1:
        while not queued.exists():
            time.sleep(0.02)
        {"exits": sys.exit, "dies": lambda: signal.raise_signal(signal.SIGKILL)}.get(how, freeze)()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gpu.all_reduce()
    queued.touch()
    gpu.block()


def stuck_stream_behind_a_cpu_call():
    gpu = Gpu()
    if rank == 1:
        gpu.hold()
    gpu.all_reduce()
    call(world, Op.ALLREDUCE, one())
    gpu.block()


def freeze():
    signal.raise_signal(signal.SIGSTOP)


def chain_to_a_lost_worker():
    """Rank 2's last report says that it waits for rank 3, which is healthy."""
    if rank == 3:
        time.sleep(1.2)
        transfer(Op.SEND, 2)
        time.sleep(999)
    elif rank == 2:
        transfer(Op.RECV, 3)
        sidecars = (each for each in psutil.Process().parent().children() if each.name().startswith("gradkeel-side"))
        next(each for each in sidecars if worker_config(each).get("worker") == 2).suspend()
        freeze()
    else:
        time.sleep(1.5 + 2 * rank)
        transfer(Op.RECV, rank + 1)


def skips_batches(count):
    for _ in range(int(count)):
        with contextlib.suppress(RuntimeError):
            call(world, Op.ALLREDUCE, one() * (1 + rank))
        time.sleep(0.1)


def every_process_is_signalled():
    received_signals = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, frame: received_signals.append(number))
    call(world, Op.BARRIER)
    if rank == 0:
        run = psutil.Process().parent().parent()
        for number in (signal.SIGUSR1, signal.SIGTERM):
            for process in [run, *run.children(recursive=True)]:
                process.send_signal(number)
    while signal.SIGTERM not in received_signals:
        time.sleep(0.02)
    time.sleep(0.5)
    call(world, Op.BARRIER)
    print("saved")


def wait_for_a_lock():
    time.sleep(999)


def write_a_checkpoint():
    time.sleep(999)


def every_rank_is_stuck():
    """Before that, ranks 0 and 1 only send and receive for longer than the timeout, while the others idle."""
    for _ in range(40 if rank < 2 else 0):
        time.sleep(0.1)
        transfer(Op.SEND if rank == 0 else Op.RECV, 1 - rank)
    print("stuck", flush=True)
    write_a_checkpoint() if rank == 2 else wait_for_a_lock()


def stuck_in_the_first_attempt():
    if os.environ["GRADKEEL_ATTEMPT"] == "0":
        write_a_checkpoint() if rank == 1 else call(world, Op.BARRIER)
    print("trained")


def leaves_in_the_first_attempt():
    if rank != 1 or os.environ["GRADKEEL_ATTEMPT"] != "0":
        call(world, Op.BARRIER)


if __name__ == "__main__":
    call(world, Op.BARRIER)
    globals()[sys.argv[1]](*sys.argv[2:])
