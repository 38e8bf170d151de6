"""`empty` and `share_buckets`: tensors in memory that the sidecar shares, which a large all-reduce does not copy.

The training script calls both. Buckets then move on the thread on which DDP reduces them. Shared memory is freed with
the last tensor that views it.
"""

# PyTorch's stubs describe the overloads that callers see, not what its C++ calls a subclass with.
# mypy: disable-error-code="override"

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import _torch_compat as compat
from .._client import connect
from ._process_group import ProcessGroupGradkeel, gradkeel_group
from ._work import Work


def empty(*size: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A CPU tensor, as from `torch.empty`. A large all-reduce of it, or of a contiguous view of it, copies nothing.

    Making one takes a call to the sidecar, so keep it and use it again. It cannot grow.
    """
    like = torch.empty(*size, dtype=dtype, device="meta")
    if like.numel() == 0:
        return torch.empty_like(like, device="cpu")
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(
        _shared_storage(like.nbytes), 0, like.shape, like.stride()
    )


def _shared_storage(size: int) -> Any:
    return torch.frombuffer(connect().allocate(size), dtype=torch.uint8).untyped_storage()


def share_buckets(model: DistributedDataParallel) -> None:
    """Has the model's gradient buckets move into shared memory, each at its second all-reduce.

    Tensors that view a bucket move with it. One that a NumPy array views stays where it is, and is copied.
    """
    if not isinstance(model, DistributedDataParallel):
        raise ValueError(f"gradkeel: share_buckets takes a DistributedDataParallel, not {type(model).__name__}")
    group = gradkeel_group(model.process_group, "share_buckets")
    if compat.has_communication_hook(model):
        raise ValueError("gradkeel: the model has a communication hook, which decides itself what is reduced")
    if model.device_type != "cpu":
        warnings.warn("gradkeel: only buckets on the CPU can be shared, so these are still copied", stacklevel=2)
    elif not compat.can_swap_storage_memory():
        warnings.warn(f"gradkeel: PyTorch {torch.__version__} cannot move buckets, so they are copied", stacklevel=2)
    else:
        # A communication hook would do as well, but it takes over DDP's averaging, which knows of joined ranks.
        _bucket_groups[model] = _BucketGroup(group)
        compat.set_reducer_group(model, _bucket_groups[model])


@compat.hidden_from_compiler
class _BucketGroup(ProcessGroupGradkeel):
    """The same group, for DDP's reducer alone. So any tensor that it all-reduces is DDP's, and is safe to move."""

    def __init__(self, group: ProcessGroupGradkeel) -> None:
        super().__init__(group.client_group, group.rank(), group.size(), group.group_name, group.get_group_store())
        self.asked_backend = group.asked_backend

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        (bucket,) = tensors
        if bucket.layout == torch.strided and bucket.numel() > 0:
            storage = bucket.untyped_storage()
            storage.gradkeel_uses = getattr(storage, "gradkeel_uses", 0) + 1
            # The first step's one bucket holds the whole model, and is then thrown away. One that a NumPy
            # array views is no longer resizable, and must stay.
            if storage.gradkeel_uses == 2 and storage.resizable():
                compat.swap_storage_memory(storage, _shared_storage(storage.nbytes()).copy_(storage))
        return super().allreduce(tensors, opts)


# Keeps each group alive: the reducer holds only its C++ base, and an attribute of the model would be pickled with it.
_bucket_groups: weakref.WeakKeyDictionary[DistributedDataParallel, _BucketGroup] = weakref.WeakKeyDictionary()
