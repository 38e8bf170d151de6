"""Finds and loads libgradkeel.so, and repeats the declarations of gradkeel.h for ctypes.

_client.py, _blocking_call.py, _store.py and _plan.py make the calls, from any thread.
Each number and field here must match the header.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

OK, PENDING, INVALID, FAILED = range(4)
ANY_SOURCE = -1
WILL_WAIT = 1
ON_GPU = 2
KEEP_WHOLE = 4
KEEP_TIMEOUT = 8


class Op(enum.IntEnum):
    ALLREDUCE = 0
    REDUCE = 1
    BROADCAST = 2
    ALLGATHER = 3
    REDUCE_SCATTER = 4
    GATHER = 5
    SCATTER = 6
    ALLTOALL = 7
    BARRIER = 8
    SEND = 9
    RECV = 10


class StoreOp(enum.IntEnum):
    INIT = 0
    PUSH = 1
    PULL = 2
    PUSHPULL = 3
    PLACE = 4
    SHARE = 5


class Buffer(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_uint64),
        ("dims", c_uint64),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("flags", c_uint32),
        ("op", c_int32),
        ("type", c_int32),
        ("reduction", c_int32),
        ("peer", c_int32),
        ("tag", c_int32),
        ("input_count", c_uint32),
        ("output_count", c_uint32),
        ("inputs", POINTER(Buffer)),
        ("outputs", POINTER(Buffer)),
        ("factor", c_double),
        ("stream", c_void_p),
        ("timeout_ms", c_int64),
    )


class Placement(ctypes.Structure):
    _fields_ = (("policy", c_char_p), ("ranks", c_char_p), ("exclude", c_char_p), ("reserved", c_char_p))


class Key(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("number", c_int64))


class Entry(ctypes.Structure):
    _fields_ = (
        ("key", Key),
        ("type", c_int32),
        ("item_bytes", c_uint32),
        ("cost", c_uint32),
        ("dims", c_uint32),
        ("shape", POINTER(c_int64)),
        ("input", Buffer),
        ("output", Buffer),
    )


class StoreCall(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("flags", c_uint32),
        ("op", c_int32),
        ("entry_count", c_uint32),
        ("entries", POINTER(Entry)),
        ("stream", c_void_p),
        ("refusal", c_char_p),
    )


class Shard(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("offset", c_uint64), ("count", c_uint64))


AllGather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_uint64)


class PlanOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("rank", c_int32),
        ("world_size", c_int32),
        ("rank_count", c_uint32),
        ("ranks", POINTER(c_int)),
        ("name", c_char_p),
        ("number", c_uint64),
        ("placement", Placement),
        ("socket_path", c_char_p),
        ("all_gather", AllGather),
        ("context", c_void_p),
    )


_HANDLE_OUT = POINTER(c_void_p)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "gradkeel_last_error": (c_char_p,),
    "gradkeel_connect": (c_int, c_char_p, c_int, _HANDLE_OUT),
    "gradkeel_rank": (c_int, c_void_p),
    "gradkeel_world_size": (c_int, c_void_p),
    "gradkeel_gpu": (c_char_p, c_void_p),
    "gradkeel_abort": (None, c_void_p, c_char_p),
    "gradkeel_await_inquiry": (c_int, c_void_p),
    "gradkeel_answer_inquiry": (c_int, c_void_p, c_char_p),
    "gradkeel_group_create": (c_int, c_void_p, c_char_p, POINTER(c_int), c_size_t, c_int64, _HANDLE_OUT),
    "gradkeel_group_set_timeout": (None, c_void_p, c_int64),
    "gradkeel_group_set_independent": (None, c_void_p),
    "gradkeel_group_free_resources": (None, c_void_p),
    "gradkeel_group_release": (None, c_void_p),
    "gradkeel_submit": (c_int, c_void_p, POINTER(Call), _HANDLE_OUT),
    "gradkeel_wait": (c_int, c_void_p, c_int64),
    "gradkeel_set_blocked": (c_int, c_void_p, POINTER(c_void_p), c_size_t),
    "gradkeel_stream_wait": (c_int, c_void_p, c_void_p),
    "gradkeel_work_source": (c_int, c_void_p),
    "gradkeel_work_release": (None, c_void_p),
    "gradkeel_alloc": (c_int, c_void_p, c_uint64, _HANDLE_OUT),
    "gradkeel_free": (c_int, c_void_p, c_void_p),
    "gradkeel_copy": (None, c_void_p, c_void_p, c_uint64),
    "gradkeel_store_create": (c_int, c_void_p, c_char_p, POINTER(Placement), _HANDLE_OUT),
    "gradkeel_store_submit": (c_int, c_void_p, POINTER(StoreCall), _HANDLE_OUT),
    "gradkeel_store_owners": (c_int, c_void_p, Key, POINTER(POINTER(Shard)), POINTER(c_size_t)),
    "gradkeel_store_report": (c_int, c_void_p, c_uint64),
    "gradkeel_store_release": (None, c_void_p),
    "gradkeel_reserved": (c_int, c_void_p, c_int, POINTER(c_uint64)),
    "gradkeel_plan_create": (c_int, POINTER(PlanOptions), _HANDLE_OUT),
    "gradkeel_plan_submit": (c_int, c_void_p, POINTER(StoreCall), c_uint64),
    "gradkeel_plan_owners": (c_int, c_void_p, Key, POINTER(POINTER(Shard)), POINTER(c_size_t)),
    "gradkeel_plan_report": (c_int, c_void_p, c_uint64),
    "gradkeel_plan_reserved": (c_int, c_void_p, c_int, POINTER(c_uint64)),
    "gradkeel_plan_release": (None, c_void_p),
}


def install_prefix() -> str:
    """The folder that holds bin/, lib/ and python/. A wheel carries it inside the package."""
    package = os.path.dirname(os.path.abspath(__file__))
    in_wheel = os.path.join(package, "_dist")
    return in_wheel if os.path.isdir(in_wheel) else os.path.dirname(os.path.dirname(package))


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the client library that was installed with this package. Its calls release the GIL."""
    loaded = ctypes.CDLL(os.path.join(install_prefix(), "lib", "libgradkeel.so"))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
