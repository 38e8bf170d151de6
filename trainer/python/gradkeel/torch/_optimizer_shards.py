"""A rank's shard of a parameter, and how the optimizer's state is cut into shards and put together again.

BalancedOptimizer calls it, on its caller's thread. Nothing here communicates. Offsets count elements in the order that
they lie in memory, so the shard of a dense parameter is a view of it.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# State that PyTorch's element-wise optimizers keep once per parameter. All the rest has a value per element.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})


def is_single_value(name: str) -> bool:
    return name in _SCALARS


def is_per_element(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not is_single_value(name)


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, outermost in memory first. In that order a channels-last tensor is contiguous too."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    return tensor.permute(memory_order(tensor)).is_contiguous()


class LocalShard:
    """What this rank's optimizer updates: `tensor` is a flat view of `span` or, without one, the whole parameter."""

    def __init__(self, parameter: Tensor, order: list[int], span: slice | None) -> None:
        self.parameter, self.order, self.span = parameter, order, span
        self.tensor = parameter if span is None else self._slice(parameter.detach()).requires_grad_()

    def _slice(self, whole: Tensor) -> Tensor:
        return whole.permute(self.order).reshape(-1)[self.span]

    def attach(self) -> None:
        """Points at the parameter's present memory and gradient."""
        if self.span is None:
            return
        self.tensor.data = self._slice(self.parameter.detach())
        gradient = self.parameter.grad
        self.tensor.grad = None if gradient is None else self._slice(gradient.detach().to_dense())

    def detach(self) -> None:
        """Drops the view of the gradient, which would keep all of the gradient alive."""
        if self.span is not None:
            self.tensor.grad = None

    def state_from(self, state: dict[str, Any]) -> dict[str, Any]:
        """A copy of its part of the plain optimizer's state."""
        if self.span is None:
            return copy.deepcopy(state)
        return {
            name: self._slice(value).clone() if is_per_element(name, value) else copy.deepcopy(value)
            for name, value in state.items()
        }


def merge_states(parts: Sequence[dict[str, Any]], parameter: Tensor, order: list[int]) -> dict[str, Any]:
    """The plain optimizer's state, from that of a split parameter's shards in order."""
    undo = [order.index(dimension) for dimension in range(len(order))]

    def whole(name: str) -> Tensor:
        return torch.cat([part[name] for part in parts]).view(parameter.permute(order).shape).permute(undo)

    return {name: whole(name) if is_per_element(name, value) else value for name, value in parts[0].items()}
