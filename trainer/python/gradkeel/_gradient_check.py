"""Stops a job at the first gradient that is not finite, and names its rank, step and parameter.

Under GRADKEEL_CHECK_GRADIENTS=on, _startup/sitecustomize.py has `start_checking` called once PyTorch has been imported.
Each backward() then hooks the parameters that it will reach. A hook runs on autograd's thread, before the gradient is
accumulated, and so before DDP or anything else can send it, whatever the backend. See docs/gradients.md.
"""

from __future__ import annotations

import cmath
import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _client
from . import _torch_compat as compat


def _parameters_reached(roots: Sequence[Any]) -> Iterator[tuple[Any, Tensor]]:
    """Each parameter in the graph below these tensors or edges, after the node that accumulates its gradient."""
    waiting: list[Any] = [each.grad_fn if isinstance(each, Tensor) else each.node for each in roots]
    seen: set[Any] = {None}
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.next_functions:
            waiting.extend(each for each, _ in node.next_functions)
        elif isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            yield node, leaf


def _readable_values(tensor: Any) -> Tensor | None:
    """This rank's values. None for a tensor that has none, as in a trial run for shapes, or that may not be read."""
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    if type(tensor) is not Tensor or tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    tensor = tensor.detach()
    values: Tensor = compat.sparse_entries(tensor)[1] if tensor.is_sparse else tensor
    return values if values.layout == torch.strided else None


def _is_finite(values: Tensor) -> bool:
    """The sum is the quickest test, but finite values can also overflow it."""
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def _name_of(parameter: Tensor) -> str:
    """Its name in the outermost module that has it. This searches the whole heap, so that a sound step need not."""
    gc.unfreeze()
    names = []
    for module in (each for each in gc.get_objects() if issubclass(type(each), nn.Module)):
        with contextlib.suppress(AttributeError):  # from a module whose constructor has not run
            if not isinstance(module, nn.parallel.DistributedDataParallel) and compat.compiled_module(module) is None:
                names += [name for name, each in module.named_parameters() if each is parameter]
    shape = list(parameter.shape)
    return repr(max(names, key=lambda name: name.count("."))) if names else f"a parameter of shape {shape}"


def _own_rank() -> str:
    return str(torch.distributed.get_rank()) if torch.distributed.is_initialized() else os.environ.get("RANK", "0")


@compat.hidden_from_compiler
class _GradientCheck:
    def __init__(self) -> None:
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._step = 0
        self._passes_in_step = 0
        self._losses: list[Tensor] | None = None  # of the outermost backward pass, while it runs
        self._has_stepped_in_pass = False
        self._has_announced = False

    def resume_at(self, step: int) -> None:
        self._step, self._passes_in_step = step, 0

    def end_step(self, *_: object) -> None:
        """An optimizer has stepped, or a GradScaler has had the chance to. Several after one pass count once."""
        if self._losses is not None:  # from a parameter's hook, and the rest of the pass belongs to the same step
            self._has_stepped_in_pass = True
        elif self._passes_in_step:
            self.resume_at(self._step + 1)

    def run_backward(self, run: Callable[..., Any], roots: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        if not keywords.get("accumulate_grad"):  # torch.autograd.grad
            return run(roots, *arguments, **keywords)
        is_outermost = self._losses is None  # reentrant activation checkpointing runs one pass within another
        hooks = [node.register_prehook(partial(self._check, each)) for node, each in _parameters_reached(roots)]
        if is_outermost:
            self._passes_in_step += 1
            self._losses = [each for each in map(_readable_values, roots) if each is not None and each.numel() == 1]
        if hooks and not self._has_announced and _own_rank() == "0":
            self._has_announced = True
            print("gradkeel: checking that each rank's gradients are finite", file=sys.stderr, flush=True)
        try:
            return run(roots, *arguments, **keywords)
        finally:
            for hook in hooks:
                hook.remove()
            if is_outermost:
                self._losses = None
                if self._has_stepped_in_pass:
                    self._has_stepped_in_pass = False
                    self.end_step()

    def _check(self, parameter: Tensor, gradients: Sequence[Tensor | None]) -> None:
        values = _readable_values(gradients[0])
        if values is None or _is_finite(values):
            return
        scale = max((each.get_scale() for each in self.scalers), default=None)
        bad_loss = next((each for each in self._losses or () if not _is_finite(each)), None)
        # A GradScaler finds its scale by overflowing. But no scale mends a loss, unless that has itself overflowed.
        if scale is not None and scale >= 1 and (bad_loss is None or bad_loss.dtype == torch.float16):
            return
        when = f"step {self._step}" + (f", backward pass {self._passes_in_step}" if self._passes_in_step > 1 else "")
        reason = (
            f"the gradient of {_name_of(parameter)} is not finite on rank {_own_rank()} in {when}: "
            f"of its {values.numel()} values, {int(values.isnan().sum())} are NaN "
            f"and {int(values.isinf().sum())} infinite"
        )
        if bad_loss is not None:
            reason += f"; the loss is already {bad_loss.item()}"
        elif scale is not None:
            reason += f", although the GradScaler's scale has fallen to {scale:g}"
        _client.abort_if_connected(reason)
        raise _client.GradkeelError(f"gradkeel: {reason}")


_check = _GradientCheck()
resume_at = _check.resume_at  # Checkpointer calls it with the step that it has restored


def start_checking() -> None:
    _client.derive_errors_from(torch.distributed.DistBackendError)
    compat.wrap_backward(_check.run_backward)
    compat.watch_grad_scalers(_check.scalers.add, _check.end_step)
    register_optimizer_step_post_hook(_check.end_step)
