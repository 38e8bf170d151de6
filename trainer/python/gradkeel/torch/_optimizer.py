"""`BalancedOptimizer`: shards an optimizer's state evenly across the ranks. See docs/optimizer.md.

The training script calls it, from one thread. Each element of a trained parameter has one owner, which never changes.
Its state dicts are those of the plain optimizer, so they load under any world size or policy.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from .. import _torch_compat as compat
from .._abi import KEEP_WHOLE
from .._store import Shard
from ._any_group import AnyGroup, member_group
from ._optimizer_owners import owners_on
from ._optimizer_shards import LocalShard, is_dense, is_per_element, memory_order, merge_states
from ._optimizer_sync import StepAfterJoining, agree_on_step, options_of
from ._store_calls import Item

# Optimizers that update each element on its own. Subclasses do not count, since one may take a whole tensor's norm.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)


def _is_trained(parameter: Tensor) -> bool:
    """A float32 master copy has no requires_grad, but the script assigns it a gradient."""
    return parameter.requires_grad or parameter.grad is not None


def _on_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}


def _load(optimizer: optim.Optimizer, states: Mapping[Tensor, dict[str, Any]]) -> None:
    """Replaces all its state, through its own method, which knows each value's type and device."""
    packed = optimizer.state_dict()
    tensors = [each for group in optimizer.param_groups for each in group["params"]]
    packed["state"] = {place: states[each] for place, each in enumerate(tensors) if each in states}
    optimizer.load_state_dict(packed)


@compat.receives_grad_scaler
class BalancedOptimizer(optim.Optimizer, Joinable):
    """In place of ZeroRedundancyOptimizer. Each rank updates its share of the parameters, keeps the state for that
    share alone, and sends the others the result. `optim` is this rank's own optimizer.

    The process group may have any backend. `policy`, `ranks`, `exclude` and `reserved` override the job's placement.
    See docs/optimizer.md.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., optim.Optimizer],
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        *,
        policy: str | None = None,
        ranks: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        reserved: Mapping[int, int | str] | None = None,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise ValueError(
                "gradkeel: BalancedOptimizer cannot step inside DDP; drop overlap_with_ddp, and call step()"
            )
        if optimizer_class is optim.LBFGS:
            raise ValueError("gradkeel: LBFGS works on all parameters at once, so its state cannot be shared out")
        # parameters_as_bucket_view asks that parameters be sent in batches, as they always are here.
        self.process_group = member_group(process_group, "BalancedOptimizer")
        self.rank, self.world_size, self.global_rank = (
            self.process_group.rank(),
            self.process_group.size(),
            dist.get_rank(),
        )
        self._make_optimizer = functools.partial(optimizer_class, **defaults)
        self._is_elementwise = optimizer_class in _ELEMENTWISE
        if not self._is_elementwise and self.rank == 0:
            name = getattr(optimizer_class, "__name__", optimizer_class)
            print(
                f"gradkeel: {name} is not known to work element by element, so it gets whole tensors", file=sys.stderr
            )

        # By a parameter's index in the state dict. A frozen one gets owners only once it is unfrozen.
        self._keys: list[str] = []
        self._orders: dict[int, list[int]] = {}
        self._shards: dict[int, list[Shard]] = {}
        self._local_shards: dict[int, LocalShard] = {}
        self._unplaced_state: dict[int, dict[str, Any]] = {}  # loaded state of parameters without owners
        self._consolidated: dict[int, dict[str, Any]] | None = None
        self._layouts: dict[int, tuple[Any, ...]] = {}
        self._scaler: Any = None
        self._is_built = False
        self.optim = self._make_optimizer([{"params": []}])
        optim.Optimizer.__init__(self, params, dict(self.optim.defaults))
        Joinable.__init__(self)
        gpu = next((each.device for _, each in self._parameters() if each.is_cuda), None)
        self._group = AnyGroup(self.process_group, gpu)
        self._owners = owners_on(self._group, policy, ranks, exclude, reserved)
        self._place_parameters()
        self._is_built = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A collective. Earlier parameters stay with their owners."""
        super().add_param_group(param_group)
        if self._is_built:
            self._place_parameters()

    def owners(self, parameter: Tensor) -> list[Shard]:
        """Who updates which of its elements, in the order that they lie in memory."""
        for index, (_, each) in enumerate(self._parameters()):
            if each is parameter:
                return self._shards.get(index, [])
        raise ValueError("gradkeel: that is not one of the optimizer's parameters")

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None, **kwargs: Any) -> Any:
        """A collective. The gradients must be the same on all ranks, as DistributedDataParallel leaves them."""
        Join.notify_join_context(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._scaler = grad_scaler
        if (grad_scaler is None and not compat.is_under_join(self)) or agree_on_step(self, self._group, grad_scaler):
            self._update(**kwargs)
        return loss

    def _update(self, **kwargs: Any) -> None:
        parameters = [each for _, each in self._parameters()]
        with self._owners.checking():
            for index, layout in self._layouts.items():
                if self._layout_of(parameters[index], index) != layout:
                    raise ValueError(
                        f"the type, device, shape or memory format of parameter {index} has changed; "
                        "make the optimizer after such a change"
                    )
        if any(_is_trained(each) and index not in self._shards for index, each in enumerate(parameters)):
            self._place_parameters()
        self._consolidated = None
        for own, group in zip(self.optim.param_groups, self.param_groups):
            own.update(options_of(group))
        for local in self._local_shards.values():
            local.attach()
        self.optim.step(**kwargs)
        for local in self._local_shards.values():
            local.detach()
        for own, group in zip(self.optim.param_groups, self.param_groups):
            group.update(options_of(own))
        for items in self._items_by_device(self._shards):
            self._owners.share(items)
        self._report_state_bytes()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """A collective that brings all the state to the CPU of the group's rank `to`, for `state_dict()`."""
        if not 0 <= to < self.world_size:
            raise ValueError(f"gradkeel: there is no rank {to}; the group's ranks are 0 to {self.world_size - 1}")
        states = {index: self.optim.state.get(local.tensor) for index, local in self._local_shards.items()}
        own = {index: _on_cpu(state) for index, state in states.items() if state}
        gathered = self._group.gather_objects(own, to)
        if self.rank != to:
            return
        by_rank = dict(zip(self._group.ranks, gathered))
        self._consolidated = copy.deepcopy(self._unplaced_state)
        for index, (_, parameter) in enumerate(self._parameters()):
            parts = [by_rank[shard.rank].pop(index, None) for shard in self._shards.get(index, [])]
            if any(parts) and not all(parts):
                raise RuntimeError(f"gradkeel: parameter {index} has had a gradient on only some of its owners")
            if any(parts):
                self._consolidated[index] = (
                    merge_states(parts, parameter, self._orders[index]) if len(parts) > 1 else parts[0]
                )

    def state_dict(self) -> dict[str, Any]:
        """What the plain optimizer's would be."""
        if self._consolidated is None:
            raise RuntimeError(
                f"gradkeel: call consolidate_state_dict(to={self.rank}) on every rank first, after the last step"
            )
        parameters = self._parameters()
        self.state.update({parameters[index][1]: state for index, state in sorted(self._consolidated.items())})
        try:
            return super().state_dict()
        finally:
            self.state.clear()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("gradkeel: a BalancedOptimizer holds only a share of the state; save its state_dict()")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's share of a plain optimizer's state dict, from any world size or policy."""
        parameters = [each for _, each in self._parameters()]
        saved = [name for group in state_dict["param_groups"] for name in group["params"]]
        states = {index: state_dict["state"][name] for index, name in enumerate(saved) if name in state_dict["state"]}
        for index, state in states.items() if self._is_elementwise and len(saved) == len(parameters) else ():
            for name, value in state.items():
                if is_per_element(name, value) and value.shape != parameters[index].shape:
                    raise ValueError(
                        f"gradkeel: {name} of parameter {index} has the shape {list(value.shape)}, "
                        f"but the parameter has {list(parameters[index].shape)}"
                    )
        own = {
            index: shard.state_from(states[index])
            if (shard := self._local_shards.get(index))
            else copy.deepcopy(_on_cpu(states[index]))
            for index in self.local_indices()
            if index in states
        }
        self.load_local_states({**state_dict, "state": own})

    # Checkpointer uses the next four, so that no rank ever has more than its share. They are keyed by a parameter's
    # index in the state dict, and none is a collective.

    def local_shards(self) -> Mapping[int, LocalShard]:
        return self._local_shards

    def local_indices(self) -> list[int]:
        """The parameters whose state this rank keeps: those that it has a shard of, and those that have no owner."""
        # A tied parameter may be listed twice, and its state is its first listing's.
        first = {id(each): index for index, (_, each) in reversed(list(enumerate(self._parameters())))}
        return sorted(index for index in first.values() if index in self._local_shards or not self._shards.get(index))

    def local_states(self) -> dict[int, dict[str, Any]]:
        states = {index: self.optim.state.get(local.tensor) for index, local in self._local_shards.items()}
        return {index: state for index, state in sorted({**self._unplaced_state, **states}.items()) if state}

    def load_local_states(self, state_dict: dict[str, Any]) -> None:
        """Its "state" is as `local_states` gives it, and is not copied."""
        super().load_state_dict({**state_dict, "state": {}})
        for group in self.param_groups:
            group.update({**self.defaults, **group})
        self._consolidated = None
        states = state_dict["state"]
        self._unplaced_state = {index: _on_cpu(states[index]) for index in states.keys() - self._local_shards.keys()}
        _load(self.optim, {each.tensor: states[i] for i, each in self._local_shards.items() if i in states})
        self._report_state_bytes()

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return StepAfterJoining(self, self._group, self._update, lambda: self._scaler)

    @property
    def join_device(self) -> torch.device:
        return self._group.device_for(self._parameters()[0][1].device)

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    def _parameters(self) -> list[tuple[int, Tensor]]:
        """Each parameter, in the state dict's order, after the number of its group."""
        return [(number, each) for number, group in enumerate(self.param_groups) for each in group["params"]]

    def _place_parameters(self) -> None:
        self._name_parameters()
        parameters = self._parameters()
        seen = {id(parameters[index][1]) for index in self._shards}
        costs: dict[tuple[int, torch.dtype], int] = {}
        new = {}
        for index, (number, parameter) in enumerate(parameters):
            if _is_trained(parameter) and id(parameter) not in seen:
                seen.add(id(parameter))
                if (number, parameter.dtype) not in costs:
                    costs[number, parameter.dtype] = self._state_per_element(self.param_groups[number], parameter)
                new[index] = costs[number, parameter.dtype]
                self._orders[index] = memory_order(parameter)
                self._layouts[index] = self._layout_of(parameter, index)
            elif _is_trained(parameter):
                self._shards.setdefault(index, [])  # tied, and listed twice
        whole = [index for index in new if not self._is_elementwise or not is_dense(parameters[index][1])]
        for indices, flags in ((whole, KEEP_WHOLE), (sorted(new.keys() - whole), 0)):
            for items in self._items_by_device(indices, new):
                self._owners.place(items, flags)

        groups: list[dict[str, Any]] = [{**options_of(group), "params": []} for group in self.param_groups]
        states = {}
        for index in new:
            number, parameter = parameters[index]
            shards = self._shards[index] = list(self._owners.owners(self._keys[index]))
            loaded = self._unplaced_state.pop(index, None) if shards else None
            for shard in (each for each in shards if each.rank == self.global_rank):
                span = slice(shard.offset, shard.offset + shard.count) if len(shards) > 1 else None
                local = self._local_shards[index] = LocalShard(parameter, self._orders[index], span)
                groups[number]["params"].append(local.tensor)
                if loaded:
                    states[local.tensor] = local.state_from(loaded)
        self._extend_local_optimizer(groups, states)
        self._report_state_bytes()

    def _extend_local_optimizer(self, groups: list[dict[str, Any]], states: Mapping[Tensor, dict[str, Any]]) -> None:
        """Gives new shards to the rank's optimizer, with the state that one made for them would start with."""
        fresh = self._make_optimizer(groups)
        if not self._is_built:
            self.optim = fresh
            return
        if states:
            _load(fresh, states)
        for own, group in zip(self.optim.param_groups, groups):
            own["params"] += group["params"]
        for group in groups[len(self.optim.param_groups) :]:
            self.optim.add_param_group(group)
        self.optim.state.update(fresh.state)

    def _layout_of(self, parameter: Tensor, index: int) -> tuple[Any, ...]:
        in_order = (
            parameter.dim() == len(self._orders[index]) and parameter.permute(self._orders[index]).is_contiguous()
        )
        return parameter.dtype, parameter.device, parameter.shape, in_order

    def _state_per_element(self, group: Mapping[str, Any], parameter: Tensor) -> int:
        """Bytes of state, from a trial step on one element. With 0, for none or unknown, placement uses its size."""
        if not self._is_elementwise:
            return 0
        sample = torch.zeros(1, dtype=parameter.dtype, device=parameter.device, requires_grad=True)
        sample.grad = torch.zeros_like(sample)
        trial = self._make_optimizer([{**options_of(group), "params": [sample]}])
        trial.step()
        return sum(value.nbytes for name, value in trial.state[sample].items() if is_per_element(name, value))

    def _name_parameters(self) -> None:
        """Gives each a key: its name, so that placement matches `gradkeel plan`, or else its zero-padded index."""
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        taken = set(self._keys)
        for index in range(len(self._keys), len(self._parameters())):
            key = names[index] if index < len(names) and names[index] not in taken else f"#{index:09}"
            taken.add(key)
            self._keys.append(key)

    def _items_by_device(self, indices: Iterable[int], costs: Mapping[int, int] | None = None) -> list[list[Item]]:
        parameters = self._parameters()
        by_device: dict[str, list[Item]] = {}
        for index in (each for each in indices if each in self._orders):
            tensor = parameters[index][1].detach().permute(self._orders[index])
            item = Item(self._keys[index], output=tensor, cost=costs[index] if costs else 0)
            by_device.setdefault(tensor.device.type, []).append(item)
        return [items for _, items in sorted(by_device.items())]

    def _report_state_bytes(self) -> None:
        values = (value for state in self.optim.state.values() for value in state.values())
        self._owners.report(sum(value.nbytes for value in values if isinstance(value, Tensor)))
