"""Runs a blocking collective on contiguous host memory, with the least work in Python that ctypes allows.

Any thread may call it. A small collective takes about a microsecond in the library, and filling ctypes structures field
by field would take several times that. So the call is packed into memory that is used again, and gets an Operation
only if it has to wait for long.
"""

from __future__ import annotations

import ctypes
import struct

from . import _abi
from ._client import WAIT_SLICE_MS, Group, Operation, check

# A gradkeel_call with no flags, tag, factor or stream, and then its two gradkeel_buffers with no dimensions.
_LAYOUT = struct.Struct("=I4x4i4x2I4x2Q16xq2Q24x2Q24x")
_CALL_SIZE = ctypes.sizeof(_abi.Call)
_pack_into = _LAYOUT.pack_into


class _CallMemory:
    def __init__(self) -> None:
        self.call = (ctypes.c_uint64 * (_LAYOUT.size // 8))()
        self.input = ctypes.addressof(self.call) + _CALL_SIZE
        self.output = self.input + ctypes.sizeof(_abi.Buffer)
        self.work = ctypes.c_void_p()
        # With arguments that are converted already, the function needs no argtypes, which are slow.
        self.arguments = ctypes.byref(self.call), ctypes.c_int64.from_param(WAIT_SLICE_MS), ctypes.byref(self.work)
        self.run_for = _abi.library()["gradkeel_run_for"]


# One is taken out for each call, since another thread or a signal handler may make a call meanwhile.
_unused: list[_CallMemory] = []


def run_blocking(
    group: Group,
    op: int,
    type_number: int,
    reduction: int,
    root: int,
    timeout_ms: int,
    input: int,
    input_bytes: int,
    output: int,
    output_bytes: int,
    owners: object,
) -> None:
    """`input` and `output` are addresses, and `owners` keeps that memory alive. Raises if the call fails."""
    try:
        memory = _unused.pop()
    except IndexError:
        memory = _CallMemory()
    _pack_into(
        memory.call, 0, _CALL_SIZE, op, type_number, reduction, root, 1, 1, memory.input, memory.output, timeout_ms,
        input, input_bytes, output, output_bytes,
    )  # fmt: skip
    call, wait_ms, work = memory.arguments
    try:
        status = memory.run_for(group.handle, call, wait_ms, work)
    finally:
        # Also if a signal handler raises, as the call goes on.
        operation = Operation.begun(group, memory.work, owners) if memory.work else None
    if operation is not None:
        operation.wait()
        return
    _unused.append(memory)
    if status != _abi.OK:
        check(status)
    client = group.client
    if client.collectives or client.unfinished:
        client.drop_finished()
