"""The few calls of CUDA's driver and of NCCL that hang.py needs. PyTorch cannot use simulated GPUs, but these can."""

import ctypes
import os
import socket
import time
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

NCCL_FLOAT32, NCCL_SUM = 7, 0


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


def load(name: str) -> ctypes.CDLL:
    """Looks in LD_LIBRARY_PATH first. The loader would start with Python's own folder, which may have another NCCL."""
    paths = (Path(folder, name) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder)
    return ctypes.CDLL(next((str(path) for path in paths if path.exists()), name))


def call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if result := library[function](*arguments):
        raise RuntimeError(f"{function} returned {result}")


def share_id(nccl: ctypes.CDLL, rank: int, ranks: int) -> UniqueId:
    """Rank 0 makes the communicator's id, and the others fetch it."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if rank == 0:
        made = UniqueId()
        call(nccl, "ncclGetUniqueId", byref(made))
        with socket.create_server(("", address[1])) as server:
            for _ in range(ranks - 1):
                with server.accept()[0] as link:
                    link.sendall(bytes(made))
        return made
    while True:
        try:
            with socket.create_connection(address) as link, link.makefile("rb") as stream:
                return UniqueId.from_buffer_copy(stream.read())
        except (ConnectionRefusedError, socket.gaierror):  # rank 0 has not started yet
            time.sleep(0.05)


class Gpu:
    """This rank's GPU, in a communicator of all the job's ranks."""

    def __init__(self) -> None:
        self._cuda, self._nccl = load("libcuda.so.1"), load("libnccl.so.2")
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device, context, name = c_int(), c_void_p(), ctypes.create_string_buffer(16)
        call(self._cuda, "cuInit", 0)
        call(self._cuda, "cuDeviceGet", byref(device), int(os.environ["LOCAL_RANK"]))
        call(self._cuda, "cuDeviceGetUuid_v2", name, device)
        self.uuid = f"GPU-{uuid.UUID(bytes=name.raw)}"
        call(self._cuda, "cuDevicePrimaryCtxRetain", byref(context), device)
        call(self._cuda, "cuCtxSetCurrent", context)
        self._stream, self._communicator = c_void_p(), c_void_p()
        call(self._cuda, "cuStreamCreate", byref(self._stream), 0)
        call(self._nccl, "ncclCommInitRank", byref(self._communicator), ranks, share_id(self._nccl, rank, ranks), rank)

    def allocate(self, size: int) -> c_uint64:
        address = c_uint64()
        call(self._cuda, "cuMemAlloc_v2", byref(address), c_size_t(size))
        return address

    def all_reduce(self, data: c_uint64, floats: int) -> None:
        """Sums in place, and waits for the result."""
        what = (data, data, c_size_t(floats), NCCL_FLOAT32, NCCL_SUM)
        call(self._nccl, "ncclAllReduce", *what, self._communicator, self._stream)
        call(self._cuda, "cuStreamSynchronize", self._stream)
