"""Interception: serves through the sidecar the groups that a script asks of NCCL or Gloo.

_startup/sitecustomize.py calls each `adapt_` function once, on the thread that imports PyTorch. PyTorch is then half
imported, so nothing here imports it until a group is made.
"""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import weakref
from typing import Any

from . import _torch_compat as compat
from ._rendezvous import add_startup_barrier

# Holds the id of the process that has joined the sidecar. Its children inherit RANK, but are not intercepted.
_RANK_PROCESS = "GRADKEEL_INTERCEPTED_PID"
_DEFAULT = "undefined"

_wants_real_gloo = contextvars.ContextVar("wants_real_gloo", default=False)


def _is_served(backend: str) -> bool:
    """`backend` is a name, or pairs such as "cpu:gloo,cuda:nccl"."""
    names = {pair.rpartition(":")[2].strip() for pair in backend.lower().split(",")}
    is_the_rank = os.environ.get(_RANK_PROCESS, str(os.getpid())) == str(os.getpid())
    return names <= {"nccl", "gloo", _DEFAULT} and is_the_rank and not _wants_real_gloo.get()


@functools.cache
def _announce(backend: str) -> None:
    if os.environ.get("RANK") == "0":
        asked = "the default backend" if backend == _DEFAULT else f'"{backend}"'
        print(f"gradkeel: intercepted {asked}; its collectives run through the sidecar", file=sys.stderr, flush=True)


def _choose_backend(asked: str) -> str | None:
    if not _is_served(asked):
        return None
    from .torch._process_group import BACKEND  # the import registers it

    return BACKEND


def _on_intercepted(asked: str, group: Any) -> None:
    if group is not None:
        group.asked_backend = str(asked)
    os.environ[_RANK_PROCESS] = str(os.getpid())
    _announce(asked)


def adapt_groups(c10d: Any) -> None:
    """Gives the gradkeel backend to each group that asks for NCCL, Gloo or the default."""
    compat.redirect_new_groups(c10d, _choose_backend, _on_intercepted)
    add_startup_barrier(c10d, _is_served)


def check_gradients(torch: Any) -> None:
    """It needs no interception. PyTorch is wholly imported by now."""
    from ._gradient_check import start_checking

    start_checking()


def adapt_checkpoints(saver: Any) -> None:
    """Gives async_save a real Gloo group of the same ranks, in place of a gradkeel one.

    Its thread makes collectives on the script's group while training goes on, and a group needs its calls in one order.
    They carry only the checkpoint's plan, so Gloo costs little.
    """
    gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def choose_group(asked: Any) -> Any:
        import torch.distributed as dist

        from .torch import ProcessGroupGradkeel

        group = asked or dist.group.WORLD
        if not isinstance(group, ProcessGroupGradkeel):
            return asked
        if group not in gloo_groups:
            gloo_groups[group] = _new_gloo_group(group)
        return gloo_groups[group]

    compat.redirect_async_save(saver, choose_group)


def _new_gloo_group(group: Any) -> Any:
    import torch.distributed as dist

    ranks = dist.get_process_group_ranks(group)
    token = _wants_real_gloo.set(True)
    try:
        return dist.new_group(ranks, backend="gloo", use_local_synchronization=len(ranks) < dist.get_world_size())
    finally:
        _wants_real_gloo.reset(token)
