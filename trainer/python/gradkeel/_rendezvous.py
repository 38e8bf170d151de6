"""A barrier through the sidecars, which init_process_group passes before it opens PyTorch's store.

The store can neither say who is missing nor notice that a rank has gone, and a wrong world size makes it wait. The
barrier runs on the thread that calls init_process_group, on a group of its own that is released right after.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

from . import _abi
from . import _torch_compat as compat
from ._client import Group, Operation, connect, derive_errors_from
from ._spawned import adopt_rank


def _wait_for_all_ranks(url: str, rank: int, size: int, timeout: timedelta) -> None:
    query = dict(parse_qsl(urlparse(url).query))
    if rank == -1:
        rank = int(query.get("rank") or -1)
    if size == -1:
        size = int(query.get("world_size") or os.environ.get("WORLD_SIZE") or -1)
    adopt_rank(rank, size)
    client = connect()
    client.check_rank_and_size(client.rank if rank == -1 else rank, client.world_size if size == -1 else size)
    world = Group(client, "init_process_group", range(client.world_size), timeout // timedelta(milliseconds=1))
    barrier = _abi.Call(size=ctypes.sizeof(_abi.Call), flags=_abi.WILL_WAIT, op=_abi.Op.BARRIER)
    Operation(world, barrier, None).wait()


def add_startup_barrier(c10d: Any, is_served: Callable[[str], bool]) -> None:
    """Adds the barrier to each init_process_group whose backend the sidecar serves."""

    def hook(backend: str, url: str, rank: int, size: int, timeout: timedelta) -> None:
        if is_served(backend):
            from torch.distributed import DistBackendError

            derive_errors_from(DistBackendError)  # under interception, gradkeel.torch is imported only later
            _wait_for_all_ranks(url, rank, size, timeout)

    compat.call_before_rendezvous(c10d, hook)
