"""What a Checkpointer knows about each kind of object: what to save, what a save must match, and how to load it.

The thread that calls `save` or `restore` calls it. `expect` is given the saved state with a StoredTensor in place of
each tensor. It raises Mismatch, or says which elements this rank needs, and changes nothing in the object.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel

from ... import _torch_compat as compat
from . import dtensors
from .ranks import Ranks
from .reader import StoredTensor
from .regions import Box, Region
from .values import dtype_name

_NAMES_SHOWN = 3
# PyTorch's communication hooks that always give every rank the same gradients.
_REDUCING_HOOKS = {
    "allreduce_hook",
    "fp16_compress_hook",
    "bf16_compress_hook",
    "powerSGD_hook",
    "batched_powerSGD_hook",
}


class Mismatch(Exception):
    """How an object differs from what was saved."""


def describe_tensor(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"


def compare_keys(saved: Iterable[Any], present: Iterable[Any]) -> None:
    def listed(keys: Iterable[Any]) -> str:
        names = sorted(map(repr, keys))
        return ", ".join(names[:_NAMES_SHOWN]) + (
            f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        )

    saved, present = set(saved), set(present)
    differences = [f"the save lacks {listed(present - saved)}"] if present - saved else []
    differences += [f"only the save has {listed(saved - present)}"] if saved - present else []
    if differences:
        raise Mismatch(", and ".join(differences))


def stored_in(value: Any) -> Iterator[StoredTensor]:
    if isinstance(value, StoredTensor):
        yield value
    elif isinstance(value, (dict, list, tuple, collections.deque)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from stored_in(each)


def read_like(stored: StoredTensor, present: Tensor) -> None:
    """Has it read to where `present` is, or only this rank's shard if that is a DTensor."""
    if dtensors.is_dtensor(present):
        box = Box(dtensors.offsets_of(present), tuple(dtensors.local_of(present).shape), stored.order)
        stored.region, stored.place = Region.all_of(box), functools.partial(dtensors.distributed_like, present)
    elif not nn.parameter.is_lazy(present):
        stored.place = functools.partial(Tensor.to, device=present.device)


def leave_on_host(stored: StoredTensor) -> None:
    """For a tensor that load_state_dict copies to its device anyway."""
    stored.place = lambda tensor: tensor


class Stateful:
    """Anything with state_dict() and load_state_dict()."""

    loads_in_place = False  # then a checked state cannot fail to load, and no copy is kept to go back to

    def __init__(self, target: Any, ranks: Ranks) -> None:
        self.target, self.ranks = target, ranks

    def alike_parameters(self) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        """Parameters that the object keeps equal on several ranks, with those ranks."""
        return iter(())

    def may_have_diverged(self) -> bool:
        """Whether the ranks may have updated those from gradients of their own."""
        return False

    def parameters(self) -> Iterable[Tensor]:
        return ()

    def about(self) -> Any:
        """JSON values that are saved for `expect` alone."""
        return None

    def state(self, holders_of: Callable[[Tensor], tuple[int, ...]]) -> Any:
        return self.target.state_dict()

    def expect(self, saved: Any, about: Any) -> None:
        present = self.target.state_dict()
        if isinstance(present, dict):
            if not isinstance(saved, dict):
                raise Mismatch(f"its state is a dict, and a {type(saved).__name__} was saved")
            names = {key for key in present if isinstance(key, str)}  # other keys are data
            compare_keys(saved.keys() & names, names)  # a new object may lack keys that it will have
        self._follow(saved, present, "")

    def _follow(self, saved: Any, present: Any, path: str) -> None:
        """A tensor's length may differ, as a buffer's does while it fills, and a placeholder's whole shape."""
        if isinstance(saved, StoredTensor) and isinstance(present, Tensor) and present.layout == torch.strided:
            is_empty, fixed = present.numel() == 0, 0 if dtensors.is_dtensor(present) else 1
            fits = len(saved.shape) == present.dim() and saved.shape[fixed:] == present.shape[fixed:]
            if not is_empty and (saved.dtype != present.dtype or not (fits or present.dim() == 0)):
                raise Mismatch(f"{path[1:]!r} was saved as {saved}, and is {describe_tensor(present)} now")
            read_like(saved, present)
        elif isinstance(saved, dict) and isinstance(present, dict):
            for key in saved.keys() & present.keys():
                self._follow(saved[key], present[key], f"{path}/{key}")
        elif isinstance(saved, (list, tuple)) and isinstance(present, (list, tuple)):
            for place, pair in enumerate(zip(saved, present)):
                self._follow(*pair, f"{path}/{place}")

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)
        # A data loader puts off loading until it is next used, and then draws a seed. That must come before the random
        # state is restored.
        self.target.state_dict()

    def prepare_undo(self) -> Callable[[], None]:
        return functools.partial(self.target.load_state_dict, copy.deepcopy(self.target.state_dict()))


class Scheduler(Stateful):
    """Its keys are its attributes, which change with PyTorch's releases, so its class is compared instead."""

    def about(self) -> Any:
        return {"class": type(self.target).__name__}

    def expect(self, saved: Any, about: Any) -> None:
        if about != self.about():
            raise Mismatch(f"it is a {type(self.target).__name__}, and {describe_kind(about)} was saved")


def describe_kind(about: Any) -> str:
    return f"a {about['class']}" if isinstance(about, dict) and "class" in about else "another kind of object"


class Model(Stateful):
    """Its keys are those of the module inside any DistributedDataParallel or torch.compile around it."""

    def __init__(self, target: nn.Module, ranks: Ranks) -> None:
        self._outer = target
        self._replicated = [each for each in target.modules() if isinstance(each, DistributedDataParallel)]
        while (inner := self._inside(target)) is not None:
            target = inner
        super().__init__(target, ranks)

    @staticmethod
    def _inside(module: nn.Module) -> nn.Module | None:
        if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
            inner: nn.Module = module.module
            return inner
        return compat.compiled_module(module)

    def alike_parameters(self) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        for module in self._replicated:
            holders, ignored = self.ranks.shared_with(module.process_group), module.parameters_to_ignore
            yield from ((each, holders) for name, each in module.module.named_parameters() if name not in ignored)

    def may_have_diverged(self) -> bool:
        return any(
            not module.require_forward_param_sync  # as after a forward pass under no_sync()
            or not _REDUCING_HOOKS.issuperset(compat.names_of_communication_hooks(module))
            for module in self._replicated
        )

    def parameters(self) -> Iterable[Tensor]:
        return self._outer.parameters()

    def expect(self, saved: Any, about: Any) -> None:
        present = self.target.state_dict()
        if about is not None or not isinstance(saved, dict):
            raise Mismatch(f"it is a module, and {describe_kind(about)} was saved")
        compare_keys(saved, present)
        self.loads_in_place = not compat.has_own_loading(self.target)
        for key, tensor in present.items():
            stored = saved[key]
            if not isinstance(tensor, Tensor) or compat.is_extra_state(key) or nn.parameter.is_lazy(tensor):
                continue
            if not isinstance(stored, StoredTensor):
                raise Mismatch(f"{key!r} is a tensor, and a {type(stored).__name__} was saved")
            if tensor.is_meta:
                raise Mismatch(f"{key!r} is on the meta device, so it cannot be given values; call to_empty() first")
            # An empty buffer may take its size from what is loaded, as a quantization observer's does.
            fits = stored.shape == tensor.shape or (tensor.numel() == 0 and not self.loads_in_place)
            if tensor.layout == torch.strided and not (fits and stored.dtype == tensor.dtype):
                raise Mismatch(f"{key!r} was saved as {stored}, and is {describe_tensor(tensor)} now")
            read_like(stored, tensor) if dtensors.is_dtensor(tensor) else leave_on_host(stored)

    def load(self, state: Any) -> None:
        state = collections.OrderedDict(state)
        compat.copy_format_versions(self.target.state_dict(), state)
        self.target.load_state_dict(state)

    def prepare_undo(self) -> Callable[[], None]:
        def kept(value: Any) -> Any:
            if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
                return value
            return value.clone() if dtensors.is_dtensor(value) else value.to("cpu", copy=True)

        return functools.partial(self.load, {key: kept(each) for key, each in self.target.state_dict().items()})


def plain_object(target: Any, ranks: Ranks) -> Stateful:
    """For all but optimizers."""
    if isinstance(target, nn.Module):
        return Model(target, ranks)
    return (Scheduler if isinstance(target, optim.lr_scheduler.LRScheduler) else Stateful)(target, ranks)
