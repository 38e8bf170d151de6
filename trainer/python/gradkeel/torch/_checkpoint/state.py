"""`TrainingState`: a Checkpointer's objects and the rank's random generators, captured and restored as one.

The thread that calls `save` or `restore` calls it. A restore changes nothing until every rank has checked and read all
that it needs, and if an object then refuses its state, those before it get their old state back.
"""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from ..._snapshots.parts import CheckpointError, tell
from .capture import Capture, identity_of, is_plain
from .objects import Mismatch, Stateful, compare_keys, plain_object, stored_in
from .optimizers import optimizer_object
from .ranks import Ranks, cause_of, describe_ranks
from .reader import Reader, Source


def _random_state(gpus: Sequence[torch.device]) -> dict[str, Any]:
    numpy = sys.modules.get("numpy")
    return {
        "python": random.getstate(),
        "numpy": None if numpy is None else numpy.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(each) for each in gpus],
    }


def _set_random_state(state: dict[str, Any], gpus: Sequence[torch.device]) -> None:
    random.setstate(state["python"])
    if state["numpy"] is not None:
        sys.modules["numpy"].random.set_state(state["numpy"])  # decoding its array has imported NumPy
    torch.set_rng_state(state["torch"])
    for gpu, each in zip(gpus, state["cuda"]):
        torch.cuda.set_rng_state(each, gpu)


class TrainingState:
    def __init__(self, objects: Mapping[str, Any], ranks: Ranks, replicated: Collection[str]) -> None:
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise TypeError('gradkeel: a Checkpointer takes its objects by name, as in {"model": model}')
        for name, each in objects.items():
            if not all(callable(getattr(each, method, None)) for method in ("state_dict", "load_state_dict")):
                hint = "; pass the object, and not its state dict" if isinstance(each, Mapping) else ""
                raise TypeError(
                    f"gradkeel: {name!r} is a {type(each).__name__}, "
                    f"which lacks state_dict() or load_state_dict(){hint}"
                )
        if isinstance(replicated, str) or not all(isinstance(objects.get(name), nn.Module) for name in replicated):
            raise ValueError(
                f"gradkeel: replicated must list the names of modules among the objects, not {replicated!r}"
            )
        self._ranks, self._replicated = ranks, set(replicated)
        self._objects: dict[str, Stateful] = {
            name: (optimizer_object if isinstance(each, optim.Optimizer) else plain_object)(each, ranks)
            for name, each in objects.items()
        }

    def _gpus(self) -> list[torch.device]:
        """Those that have the parameters or, if none has, the current one."""
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return []
        used = {each.device: None for known in self._objects.values() for each in known.parameters() if each.is_cuda}
        return list(used) or [torch.device("cuda", torch.cuda.current_device())]

    def _alike_parameters(self) -> list[tuple[Tensor, tuple[int, ...]]]:
        pairs = [pair for each in self._objects.values() for pair in each.alike_parameters()]
        pairs += [(each, self._ranks.all) for name in self._replicated for each in self._objects[name].parameters()]
        return [(each, holders) for each, holders in pairs if is_plain(each)]

    def may_have_diverged(self) -> bool:
        return any(each.may_have_diverged() for each in self._objects.values())

    def capture(self) -> Capture:
        alike = self._alike_parameters()
        by_id = {id(each): holders for each, holders in alike}

        def holders_of(parameter: Tensor) -> tuple[int, ...]:
            return by_id.get(id(parameter), ())

        capture, objects = Capture(self._ranks, {identity_of(each): holders for each, holders in alike}), {}
        for name, each in self._objects.items():
            objects[name] = {"about": each.about(), "state": capture.encode(each.state(holders_of), name)}
        capture.state = {"objects": objects, "random": capture.encode(_random_state(self._gpus()), "random")}
        return capture

    def restore(self, source: Source) -> None:
        """A collective. A rank that the save did not have takes rank 0's own state, but not its random state."""
        generators = _random_state(self._gpus())  # a data loader draws from them when it is asked for its state
        try:
            generators = self._restore_objects(source) or generators
        finally:
            _set_random_state(generators, self._gpus())

    def _restore_objects(self, source: Source) -> dict[str, Any] | None:
        """Returns the rank's saved random state, if it has one."""
        ranks, saved_ranks = self._ranks, len(source.readers)
        is_new = ranks.rank >= saved_ranks
        reader = Reader(source, ranks, 0 if is_new else ranks.rank)
        saved = reader.header.state
        own_names = ranks.each(functools.partial(self._check, reader, source, is_new))[0]
        reader.read()
        states: dict[str, Any] = {}

        def decode() -> None:
            for stored in reader.tensors.values():
                if stored.value is not None:
                    stored.value = (stored.place or functools.partial(self._to_device, stored.device))(stored.value)
            states.update({name: reader.value(saved["objects"][name]["state"]) for name in self._objects})
            generators.extend([] if is_new else [reader.value(saved["random"])])

        generators: list[dict[str, Any]] = []
        ranks.each(decode)
        self._load(states)
        if ranks.rank == 0 and saved_ranks != ranks.size:
            tell(_describe_resize(saved_ranks, ranks.size, own_names))
        return next(iter(generators), None)

    def _to_device(self, device_type: str, tensor: Tensor) -> Tensor:
        if device_type != "cuda" or not torch.cuda.is_available():
            return tensor
        return tensor.to(next(iter(self._gpus()), device_type))

    def _check(self, reader: Reader, source: Source, is_new: bool) -> list[str]:
        """Returns the names of the objects that have state of the rank's own."""
        saved, where = reader.header.state["objects"], f"step {source.save.step} in {source.description}"
        if reader.has_subgroups and len(source.readers) != self._ranks.size:
            raise CheckpointError(
                f"gradkeel: {where} was saved by {len(source.readers)} ranks, in groups with different state, such as "
                f"a pipeline's stages; it cannot be dealt out to {self._ranks.size}"
            )
        subject, own_names = "the Checkpointer's objects differ", []
        try:
            compare_keys(saved, self._objects)
            for name, each in self._objects.items():
                subject, outline = f"{name!r} differs", reader.outline(saved[name]["state"])
                each.expect(outline, saved[name]["about"])
                own = [stored for stored in stored_in(outline) if stored.is_own and stored.shape]
                if own or type(each) is Stateful:
                    own_names.append(name)
        except Mismatch as mismatch:
            raise CheckpointError(f"gradkeel: {subject} from {where}: {mismatch}. Nothing was restored") from None
        if not is_new:
            reader.outline(reader.header.state["random"])
        reader.prepare()
        return own_names

    def _load(self, states: dict[str, Any]) -> None:
        undo: list[Callable[[], None]] = []

        def load(in_place: bool) -> None:
            for name, each in self._objects.items():
                if each.loads_in_place == in_place:
                    undo.extend([] if in_place else [each.prepare_undo()])
                    try:
                        each.load(states.pop(name))
                    except Exception as error:
                        raise RuntimeError(f"gradkeel: {name!r} refused its saved state: {cause_of(error)}") from error

        try:
            self._ranks.each(functools.partial(load, False))
        except CheckpointError:
            for each in reversed(undo):
                each()
            raise
        undo.clear()
        self._ranks.each(functools.partial(load, True))


def _describe_resize(before: int, now: int, own_names: Sequence[str]) -> str:
    start = f"the state of {before} rank{'s' * (before > 1)} has been dealt out to {now}. "
    owned = ", ".join(map(repr, own_names))
    if now < before:
        dropped = f"The random state of {describe_ranks(range(now, before))} is dropped"
        return start + dropped + (f", and so is what was theirs alone in {owned}" if owned else "")
    kept = f"The random state of {describe_ranks(range(before, now))} stays as the script has set it"
    return start + kept + (f", and what is each rank's own in {owned} is copied from rank 0" if owned else "")
