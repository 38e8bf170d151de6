"""Describes a collective's tensors and reduction as a call of the C interface.

The process group calls it on its caller's thread. It keeps no state, and only `run_if_plain` starts anything. A
ValueError from here leaves the job as it was.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import AllreduceOptions, ReduceOp

from .. import _torch_compat as compat
from .._abi import ON_GPU, Buffer, Call, Op
from .._blocking_call import run_blocking
from .._client import Group
from . import _cuda

REDUCING = frozenset([Op.ALLREDUCE, Op.REDUCE, Op.REDUCE_SCATTER])
ROOTED = frozenset([Op.REDUCE, Op.BROADCAST, Op.GATHER, Op.SCATTER])
UNSET = timedelta(0)

_BYTES = 0
_TYPES = {
    torch.float64: 1,
    torch.float32: 2,
    torch.float16: 3,
    torch.bfloat16: 4,
    torch.complex128: 5,
    torch.complex64: 6,
    torch.complex32: 7,
    torch.int64: 8,
    torch.int32: 9,
    torch.int16: 10,
    torch.int8: 11,
    torch.uint8: 12,
    torch.bool: 13,
}
_REDUCTIONS = {
    getattr(ReduceOp.RedOpType, name): number
    for number, name in enumerate(["SUM", "PREMUL_SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
}
_PREMUL_SUM = 1
_SUM: Any = ReduceOp.SUM
_CALL_SIZE = ctypes.sizeof(Call)
_MILLISECOND = timedelta(milliseconds=1)


def type_of(dtype: torch.dtype) -> int:
    return _TYPES.get(dtype, _BYTES)


def buffer_of(tensor: torch.Tensor) -> Buffer:
    if not tensor.is_cpu and not tensor.is_cuda:
        raise ValueError(f"gradkeel: tensors must be on the CPU or a CUDA GPU, but one is on {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(
            "gradkeel: quantized tensors are not supported, and sparse ones only in all_reduce, in the COO layout; "
            "pass a dense one"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("gradkeel: cannot write to a conjugated or negated view; call resolve_conj() or resolve_neg()")
    item = tensor.element_size()
    if tensor.is_contiguous():
        return Buffer(tensor.data_ptr(), tensor.numel() * item)
    array = ctypes.c_int64 * tensor.dim()
    strides = array(*(stride * item for stride in tensor.stride()))
    return Buffer(tensor.data_ptr(), tensor.numel() * item, tensor.dim(), array(*tensor.shape), strides)


def milliseconds(timeout: timedelta) -> int:
    return timeout // _MILLISECOND


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values are its bytes, one after the other in host memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
    )


def run_if_plain(group: Group, op: Op, input: torch.Tensor, output: torch.Tensor, opts: Any) -> bool:
    """Runs a blocking call on plain tensors, in a fraction of the time that any other takes. False for any other."""
    if getattr(opts, "asyncOp", True):
        return False
    number = _TYPES.get(input.dtype)
    if number is None or not is_plain(input):
        return False
    reduction = 0
    if op in REDUCING and not (reduce_op := opts.reduceOp) == _SUM:  # noqa: SIM201 (only == takes this type)
        reduction = _REDUCTIONS[reduce_op.op]
        if reduction == _PREMUL_SUM:
            return False
    address, size = output_address, output_size = input.data_ptr(), input.nbytes
    if output is not input:
        if output.dtype != input.dtype or not is_plain(output):
            return False
        output_address, output_size = output.data_ptr(), output.nbytes
    timeout = opts.timeout
    timeout_ms = milliseconds(timeout) if timeout > UNSET else 0
    root = opts.rootRank if op in ROOTED else 0
    run_blocking(
        group, op, number, reduction, root, timeout_ms, address, size, output_address, output_size, (input, output)
    )
    return True


def describe_plain_sum(tensor: torch.Tensor, opts: Any) -> Call | None:
    """DDP's all-reduce, in a fraction of the time that `describe` takes. None for any other."""
    number = _TYPES.get(tensor.dtype)
    if number is None or type(opts) is not AllreduceOptions or not (opts.reduceOp == _SUM and is_plain(tensor)):
        return None
    buffer = ctypes.pointer(Buffer(tensor.data_ptr(), tensor.nbytes))
    timeout_ms = max(0, milliseconds(opts.timeout))
    return Call(_CALL_SIZE, 0, Op.ALLREDUCE, number, 0, 0, 0, 1, 1, buffer, buffer, 0.0, None, timeout_ms)


def describe(
    op: Op, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], reduce_op: Any, peer: int, tag: int
) -> tuple[Call, list[torch.Tensor]]:
    """Returns the call, and the tensors that must outlive it."""
    tensors = [each.resolve_conj().resolve_neg() if each.is_conj() or each.is_neg() else each for each in inputs]
    tensors += outputs
    dtype = tensors[0].dtype if tensors else torch.uint8
    for tensor in tensors:
        if tensor.dtype != dtype:
            raise ValueError(f"gradkeel: {op.name.lower()} needs tensors of one type, not {dtype} and {tensor.dtype}")
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"gradkeel: {op.name.lower()} needs tensors on one device, not {tensors[0].device} and {tensor.device}"
            )
    buffers = [buffer_of(tensor) for tensor in tensors]
    count = len(inputs)
    call = Call(
        _CALL_SIZE, 0, op, type_of(dtype), 0, peer, tag, count, len(outputs),
        (Buffer * count)(*buffers[:count]), (Buffer * len(outputs))(*buffers[count:]),
    )  # fmt: skip
    if tensors and tensors[0].is_cuda:
        call.flags, call.stream = ON_GPU, _cuda.current_stream(tensors[0].device)
    if reduce_op is not None:
        if call.type == _BYTES:
            raise ValueError(f"gradkeel: {dtype} can be moved but not reduced; convert it to a wider type first")
        call.reduction = _REDUCTIONS[reduce_op.op]
        if call.reduction == _PREMUL_SUM:
            call.factor = compat.premul_sum_factor(reduce_op)
    return call, tensors
