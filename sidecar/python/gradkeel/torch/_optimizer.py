"""An optimizer whose state is level across ranks."""

from __future__ import annotations

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from .._abi import KEEP_WHOLE, StoreOp
from .._store import Shard, Store, placement_of
from ._shards import Piece, is_dense, is_per_element, join, memory_order
from ._store_calls import Item, gradkeel_group, run

# Exactly these: a subclass may take a norm.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)

# Only through that keyword can a rank's scaler be told of another's overflow.
warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself", FutureWarning)


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _on_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.cpu() if isinstance(value, Tensor) else value for name, value in state.items()}


class BalancedOptimizer(optim.Optimizer, Joinable):
    """In place of ZeroRedundancyOptimizer. Each rank updates its share of the parameters, keeps the state for that
    share alone, and sends the others the result. `optim` is this rank's own optimizer.

    `policy`, `ranks`, `exclude` and `reserved` override the job's placement. See docs/optimizer.md.
    """

    _step_supports_amp_scaling = True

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
        # parameters_as_bucket_view asks that parameters travel together, as they always do here.
        self.process_group = gradkeel_group(process_group, "BalancedOptimizer")
        self.rank, self.world_size, self.global_rank = (
            self.process_group.rank(),
            self.process_group.size(),
            dist.get_rank(),
        )
        placement = placement_of(policy, ranks, exclude, reserved)
        self._store = Store(self.process_group.client_group, "BalancedOptimizer", placement)
        self._make = functools.partial(optimizer_class, **defaults)
        self._splits = optimizer_class in _ELEMENTWISE
        if not self._splits and self.rank == 0:
            name = getattr(optimizer_class, "__name__", optimizer_class)
            print(
                f"gradkeel: {name} is not known to work element by element, so it gets whole tensors", file=sys.stderr
            )

        # By a parameter's place in the state dict. A frozen one is given owners only if it thaws.
        self._keys: list[str] = []
        self._orders: dict[int, list[int]] = {}
        self._shards: dict[int, list[Shard]] = {}
        self._pieces: dict[int, Piece] = {}
        self._dormant: dict[int, dict[str, Any]] = {}  # loaded state of parameters without owners
        self._consolidated: dict[int, dict[str, Any]] | None = None
        self._is_built = False
        self.optim = self._make([{"params": []}])
        optim.Optimizer.__init__(self, params, dict(self.optim.defaults))
        Joinable.__init__(self)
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
        if (grad_scaler is not None or self._join_config.enable) and self._overflows_anywhere(grad_scaler):
            return loss
        if self._join_config.enable:
            self._catch_up(has_joined=False)
        self._update(**kwargs)
        return loss

    def _update(self, **kwargs: Any) -> None:
        if any(each.requires_grad and index not in self._shards for index, (_, each) in enumerate(self._parameters())):
            self._place_parameters()
        self._consolidated = None
        for own, group in zip(self.optim.param_groups, self.param_groups):
            own.update(_options(group))
        for piece in self._pieces.values():
            piece.attach()
        self.optim.step(**kwargs)
        for piece in self._pieces.values():
            piece.detach()
        for own, group in zip(self.optim.param_groups, self.param_groups):
            group.update(_options(own))
        self._run(StoreOp.SHARE, self._shards)
        self._report()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """A collective that brings all the state to the CPU of the group's rank `to`, for `state_dict()`."""
        if not 0 <= to < self.world_size:
            raise ValueError(f"gradkeel: there is no rank {to}; the group's ranks are 0 to {self.world_size - 1}")
        states = {index: self.optim.state.get(piece.tensor) for index, piece in self._pieces.items()}
        own = {index: _on_cpu(state) for index, state in states.items() if state}
        gathered: list[Any] | None = [None] * self.world_size if self.rank == to else None
        dist.gather_object(own, gathered, dist.get_global_rank(self.process_group, to), self.process_group)
        self._consolidated = None
        if gathered is None:
            return
        by_rank = dict(zip(dist.get_process_group_ranks(self.process_group), gathered))
        self._consolidated = copy.deepcopy(self._dormant)
        for index, (_, parameter) in enumerate(self._parameters()):
            parts = [by_rank[shard.rank].pop(index, None) for shard in self._shards.get(index, [])]
            if any(parts) and not all(parts):
                raise RuntimeError(f"gradkeel: parameter {index} has had a gradient on only some of its owners")
            if any(parts):
                self._consolidated[index] = join(parts, parameter, self._orders[index]) if len(parts) > 1 else parts[0]

    def state_dict(self) -> dict[str, Any]:
        """What the plain optimizer's would be."""
        if self._consolidated is None:
            raise RuntimeError(
                f"gradkeel: call consolidate_state_dict(to={self.rank}) on every rank first, after the last step"
            )
        return {**super().state_dict(), "state": dict(sorted(self._consolidated.items()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's share of a plain optimizer's state dict, from any world size or policy."""
        parameters = [each for _, each in self._parameters()]
        saved = [name for group in state_dict["param_groups"] for name in group["params"]]
        states = {index: state_dict["state"][name] for index, name in enumerate(saved) if name in state_dict["state"]}
        for index, state in states.items() if self._splits and len(saved) == len(parameters) else ():
            for name, value in state.items():
                if is_per_element(name, value) and value.shape != parameters[index].shape:
                    raise ValueError(
                        f"gradkeel: {name} of parameter {index} has the shape {list(value.shape)}, "
                        f"but the parameter has {list(parameters[index].shape)}"
                    )
        super().load_state_dict({**state_dict, "state": {}})
        for group in self.param_groups:
            group.update({**self.defaults, **group})
        self._consolidated = None
        self._dormant = {i: copy.deepcopy(_on_cpu(state)) for i, state in states.items() if not self._shards.get(i)}
        self._rebuild(
            {index: piece.share_of(states[index]) for index, piece in self._pieces.items() if index in states}
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """A rank that has run out of inputs goes on updating its share."""
        hook = JoinHook()
        hook.main_hook = self._step_after_joining  # type: ignore[method-assign]
        return hook

    @property
    def join_device(self) -> torch.device:
        return self._parameters()[0][1].device

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    def _step_after_joining(self) -> None:
        if not self._overflows_anywhere(None):
            self._catch_up(has_joined=True)
            self._update()

    def _catch_up(self, has_joined: bool) -> None:
        """DDP leaves a rank that has joined with old gradients, so one that is still training sends it its own."""
        group = self.process_group
        census = torch.tensor([int(has_joined), -1 if has_joined else self.global_rank])
        dist.all_reduce(census, dist.ReduceOp.MAX, group)
        any_joined, source = census.tolist()
        if not any_joined:
            return
        parameters = [each for _, each in self._parameters()]
        news: list[Any] = [[_options(each) for each in self.param_groups], [each.grad is None for each in parameters]]
        dist.broadcast_object_list(news, source, group)
        for parameter, has_none in zip(parameters, news[1]):
            gradient = None
            if not has_none:
                own = None if has_joined else parameter.grad
                gradient = torch.empty_like(parameter) if own is None else own.to_dense()
                dist.broadcast(gradient, source, group)
            if has_joined:
                parameter.grad = gradient
        for own_group, options in zip(self.param_groups, news[0]) if has_joined else ():
            own_group.update(options)

    def _parameters(self) -> list[tuple[int, Tensor]]:
        """With the number of each one's group."""
        return [(number, each) for number, group in enumerate(self.param_groups) for each in group["params"]]

    def _place_parameters(self) -> None:
        self._name_parameters()
        parameters = self._parameters()
        seen = {id(parameters[index][1]) for index in self._shards}
        costs: dict[tuple[int, torch.dtype], int] = {}
        new = {}
        for index, (number, parameter) in enumerate(parameters):
            if parameter.requires_grad and id(parameter) not in seen:
                seen.add(id(parameter))
                if (number, parameter.dtype) not in costs:
                    costs[number, parameter.dtype] = self._state_per_element(self.param_groups[number], parameter)
                new[index] = costs[number, parameter.dtype]
                self._orders[index] = memory_order(parameter)
            elif parameter.requires_grad:
                self._shards.setdefault(index, [])  # tied, and listed twice
        can_split = self._splits and all(is_dense(parameters[index][1]) for index in new)
        self._run(StoreOp.PLACE, new, 0 if can_split else KEEP_WHOLE, new)

        states = {index: self.optim.state.get(piece.tensor) for index, piece in self._pieces.items()}
        for index in new:
            shards = self._shards[index] = list(self._store.owners(self._keys[index]))
            loaded = self._dormant.pop(index, None) if shards else None
            for shard in (each for each in shards if each.rank == self.global_rank):
                span = slice(shard.offset, shard.offset + shard.count) if len(shards) > 1 else None
                piece = self._pieces[index] = Piece(parameters[index][1], self._orders[index], span)
                states[index] = loaded and piece.share_of(loaded)
        self._rebuild({index: state for index, state in states.items() if state})

    def _state_per_element(self, group: Mapping[str, Any], parameter: Tensor) -> int:
        """Measured on a parameter of one element. 0, for its own size, where there is none or no telling."""
        if not self._splits:
            return 0
        sample = torch.zeros(1, dtype=parameter.dtype, device=parameter.device, requires_grad=True)
        sample.grad = torch.zeros_like(sample)
        trial = self._make([{**_options(group), "params": [sample]}])
        trial.step()
        return sum(value.nbytes for name, value in trial.state[sample].items() if is_per_element(name, value))

    def _rebuild(self, states: Mapping[int, dict[str, Any]]) -> None:
        """Makes the rank's optimizer anew, since some set state up only in their constructor."""
        groups: list[dict[str, Any]] = [{**_options(group), "params": []} for group in self.param_groups]
        parameters = self._parameters()
        indices = sorted(self._pieces)
        for index in indices:
            groups[parameters[index][0]]["params"].append(self._pieces[index].tensor)
        self.optim = self._make(groups)
        if states:
            fresh = self.optim.state_dict()
            fresh["state"].update({place: states[index] for place, index in enumerate(indices) if index in states})
            self.optim.load_state_dict(fresh)
        self._report()

    def _name_parameters(self) -> None:
        """Their own names, where they have them, give the plan of `gradkeel plan`. Numbers keep the model's order."""
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        taken = set(self._keys)
        for index in range(len(self._keys), len(self._parameters())):
            key = names[index] if index < len(names) and names[index] not in taken else f"#{index:09}"
            taken.add(key)
            self._keys.append(key)

    def _run(self, op: StoreOp, indices: Iterable[int], flags: int = 0, costs: Mapping[int, int] | None = None) -> None:
        parameters = self._parameters()
        by_device: dict[str, list[Item]] = {}
        for index in (each for each in indices if each in self._orders):
            tensor = parameters[index][1].detach().permute(self._orders[index])
            item = Item(self._keys[index], output=tensor, cost=costs[index] if costs else 0)
            by_device.setdefault(tensor.device.type, []).append(item)
        for _, items in sorted(by_device.items()):
            run(self._store, op, items, flags)

    def _overflows_anywhere(self, scaler: Any) -> bool:
        """Also tells this rank's scaler, so that all ranks keep one scale."""
        flags = []
        if scaler is not None:
            record = scaler._per_optimizer_states[id(self)]
            if record["stage"].name == "READY":
                scaler.unscale_(self)
            flags = list(record["found_inf_per_device"].values())
        anywhere = torch.tensor(float(any(flag.item() for flag in flags)))
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, self.process_group)
        for flag in flags:
            flag.copy_(anywhere)
        return bool(anywhere)

    def _report(self) -> None:
        values = (value for state in self.optim.state.values() for value in state.values())
        self._store.report(sum(value.nbytes for value in values if isinstance(value, Tensor)))
