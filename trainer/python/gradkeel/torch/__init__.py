"""Importing this registers the `gradkeel` backend of torch.distributed.

import gradkeel.torch
torch.distributed.init_process_group("gradkeel")
"""

# ruff: noqa: E402  (the warning must come before the imports that an unsupported PyTorch would fail)

import torch.distributed

from .. import _torch_compat

_torch_compat.warn_if_unsupported(torch.__version__)

from .._client import derive_errors_from
from .._rendezvous import add_startup_barrier
from .._snapshots.parts import CheckpointError
from .._store import Shard
from ._checkpoint.checkpointer import Checkpointer
from ._checkpoint.export import load_checkpoint
from ._kvstore import KVStore
from ._optimizer import BalancedOptimizer
from ._process_group import BACKEND, ProcessGroupGradkeel, create_process_group
from ._shared import empty, share_buckets
from ._split import split_model

__all__ = [
    "BalancedOptimizer",
    "CheckpointError",
    "Checkpointer",
    "KVStore",
    "ProcessGroupGradkeel",
    "Shard",
    "empty",
    "load_checkpoint",
    "share_buckets",
    "split_model",
]

derive_errors_from(torch.distributed.DistBackendError)
torch.distributed.Backend.register_backend(BACKEND, create_process_group, extended_api=True, devices=["cpu", "cuda"])
add_startup_barrier(torch.distributed.distributed_c10d, lambda backend: BACKEND in backend)
_torch_compat.exempt_from_flight_recorder(torch.distributed.distributed_c10d, BACKEND)
_torch_compat.redirect_set_pg_timeout(torch.distributed.distributed_c10d, ProcessGroupGradkeel)
