"""The optimizers' part of objects.py.

Every optimizer is saved in the form of a plain one's state dict. One whose ranks each keep a share of the state saves
only that share, and gathers nothing.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, optim

from .._optimizer import BalancedOptimizer
from .._optimizer_shards import LocalShard, is_per_element, is_single_value
from . import dtensors
from .objects import Mismatch, Stateful, describe_kind, describe_tensor, leave_on_host, read_like, stored_in
from .ranks import Ranks
from .reader import StoredTensor
from .regions import Box, Region
from .values import Marked, Scattered


def _keep_types(loaded: Mapping[Any, Any], saved: Mapping[Any, Any]) -> None:
    """load_state_dict casts state to its parameter's type, which would round a float32 copy of a bfloat16 weight."""
    for key, values in loaded.items():
        for name, each in saved[key].items() if type(values) is dict and type(saved.get(key)) is dict else ():
            now = values.get(name)
            if isinstance(each, Tensor) and isinstance(now, Tensor) and each.dtype != now.dtype:
                values[name] = each.to(now.device)


class Optimizer(Stateful):
    def parameters(self) -> Iterable[Tensor]:
        return [each for group in self.target.param_groups for each in group["params"]]

    def updater(self) -> Any:
        """The optimizer whose step changes the state."""
        return self.target

    def about(self) -> Any:
        groups = [[describe_tensor(each) for each in group["params"]] for group in self.target.param_groups]
        return {"class": type(self.updater()).__name__, "parameters": groups}

    def _by_key(self, state: Any) -> dict[Any, Tensor]:
        """The parameters, by their keys in a state dict. Empty if that is not in PyTorch's form."""
        if not isinstance(state, dict) or not isinstance(state.get("state"), dict) or "param_groups" not in state:
            return {}
        return dict(zip((key for group in state["param_groups"] for key in group["params"]), self.parameters()))

    def state(self, holders_of: Callable[[Tensor], tuple[int, ...]]) -> Any:
        state = self.target.state_dict()
        parameters = self._by_key(state)

        def marked(values: Any, parameter: Tensor | None) -> Any:
            if parameter is None or type(values) is not dict:
                return values
            holders = holders_of(parameter)
            return {
                name: Marked(each, holders if each.dim() > 0 else (), optimizer=self.target)
                if isinstance(each, Tensor)
                else each
                for name, each in values.items()
            }

        if not parameters:
            return state
        return {**state, "state": {key: marked(each, parameters.get(key)) for key, each in state["state"].items()}}

    def expect(self, saved: Any, about: Any) -> None:
        self._compare(about)
        for key, parameter in self._by_key(saved).items():
            for stored in stored_in(saved["state"].get(key)):
                self._expect_tensor(stored, parameter)

    def _compare(self, about: Any) -> None:
        own = self.about()
        if not isinstance(about, dict) or about.get("class") != own["class"] or "parameters" not in about:
            raise Mismatch(f"it is a {own['class']}, and {describe_kind(about)} was saved")
        sizes = [[len(group) for group in each["parameters"]] for each in (about, own)]
        if sizes[0] != sizes[1]:
            raise Mismatch(f"it was saved with groups of {sizes[0]} parameters, and has {sizes[1]} now")
        for number, groups in enumerate(zip(about["parameters"], own["parameters"])):
            for place, (before, now) in enumerate(zip(*groups)):
                if before != now:
                    raise Mismatch(f"parameter {place} of group {number} was {before}, and is {now} now")

    @staticmethod
    def _expect_tensor(stored: StoredTensor, parameter: Tensor) -> None:
        if not dtensors.is_dtensor(parameter) or (stored.placements is None and not stored.shape):
            leave_on_host(stored)
        elif stored.shape == parameter.shape:
            read_like(stored, parameter)
        elif stored.placements is not None:  # such as a factored second moment
            read_like(stored, dtensors.empty_on_mesh_of(parameter, stored.shape, stored.placements))

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)
        if parameters := self._by_key(state):
            _keep_types({key: self.target.state.get(each) for key, each in parameters.items()}, state["state"])

    def prepare_undo(self) -> Callable[[], None]:
        return functools.partial(self.load, copy.deepcopy(self.target.state_dict()))


class ShardedOptimizer(Optimizer):
    """ZeroRedundancyOptimizer, whose `optim` is this rank's own optimizer, for whole parameters."""

    def updater(self) -> Any:
        return self.target.optim

    def alike_parameters(self) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        holders = self.ranks.shared_with(self.target.process_group)
        return ((each, holders) for each in self.parameters())

    def _owned(self) -> dict[int, Tensor]:
        """By their index in the state dict. A tied parameter that is listed twice has its first."""
        own = {id(each) for group in self.target.optim.param_groups for each in group["params"]}
        first = {id(each): (index, each) for index, each in reversed(list(enumerate(self.parameters())))}
        return dict(sorted(found for key, found in first.items() if key in own))

    def _own_states(self) -> dict[int, dict[str, Any]]:
        states = self.target.optim.state
        return {index: states[each] for index, each in self._owned().items() if states.get(each)}

    def _with_groups(self, states: Any) -> dict[str, Any]:
        return {**optim.Optimizer.state_dict(self.target), "state": states}

    def _span_of(self, index: int, name: str, value: Tensor) -> Region | None:
        return None

    def state(self, holders_of: Callable[[Tensor], tuple[int, ...]]) -> Any:
        owners = self.ranks.shared_with(self.target.process_group)
        entries = {
            index: {
                name: Marked(each, owners=owners, span=self._span_of(index, name, each), optimizer=self.updater())
                if isinstance(each, Tensor)
                else each
                for name, each in values.items()
            }
            for index, values in self._own_states().items()
        }
        return self._with_groups(Scattered(entries, owners))

    def _needed(self) -> Iterable[int]:
        return self._owned()

    def expect(self, saved: Any, about: Any) -> None:
        super().expect(saved, about)
        needed = set(self._needed())
        for index in saved["state"].keys() - needed:
            for stored in stored_in(saved["state"][index]):
                stored.region = None

    def load(self, state: Any) -> None:
        needed = set(self._needed())
        self._load_share({**state, "state": {key: each for key, each in state["state"].items() if key in needed}})

    def _load_share(self, state: dict[str, Any]) -> None:
        self.target.optim.state.clear()
        self.target.load_state_dict(state)
        self.target.state.clear()  # a second copy, which nothing reads

    def prepare_undo(self) -> Callable[[], None]:
        return functools.partial(self._load_share, copy.deepcopy(self._with_groups(self._own_states())))


class Balanced(ShardedOptimizer):
    """BalancedOptimizer, whose ranks may each own a flat run of a parameter."""

    target: BalancedOptimizer

    def _own_states(self) -> dict[int, dict[str, Any]]:
        return self.target.local_states()

    def _run_of(self, index: int) -> Region | None:
        shard: LocalShard | None = self.target.local_shards().get(index)
        if shard is None or shard.span is None:
            return None
        return Region(Box.whole(shard.parameter.shape, shard.order), shard.span.start, shard.span.stop)

    def _span_of(self, index: int, name: str, value: Tensor) -> Region | None:
        return self._run_of(index) if is_per_element(name, value) else None

    def _needed(self) -> Iterable[int]:
        return self.target.local_indices()

    def expect(self, saved: Any, about: Any) -> None:
        super().expect(saved, about)
        for index, values in saved["state"].items():
            run = self._run_of(index)
            for name, stored in values.items() if run is not None else ():
                if isinstance(stored, StoredTensor) and not is_single_value(name):
                    stored.region, stored.is_flat = run, True

    def _load_share(self, state: dict[str, Any]) -> None:
        self.target.load_local_states(state)
        _keep_types(self.target.local_states(), state["state"])


def optimizer_object(target: optim.Optimizer, ranks: Ranks) -> Optimizer:
    if isinstance(target, BalancedOptimizer):
        return Balanced(target, ranks)
    sharding = sys.modules.get("torch.distributed.optim")
    is_sharded = sharding is not None and isinstance(target, sharding.ZeroRedundancyOptimizer)
    return (ShardedOptimizer if is_sharded else Optimizer)(target, ranks)
