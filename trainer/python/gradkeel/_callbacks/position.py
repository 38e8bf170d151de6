"""`Position`: how far an epoch has come in its data, and the way back there for a loader that keeps no state.

A loader's order and its batches depend on random numbers that it draws when its iterator is made, at the first batch,
and at each later batch, which it may prepare one ahead. So the random state is noted at those moments. To resume, a new
iterator passes over the samples of all but the last two batches, and loads those two under the noted states.

The callbacks use it on the thread that trains.
"""

from __future__ import annotations

import array
import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from .._snapshots.parts import CheckpointError, tell

RandomState = dict[str, Any]
_RELOADED_BATCHES = 2


def _generators(owner: Any, path: str) -> Iterator[tuple[str, torch.Generator]]:
    """Those of a loader, its samplers and its data set."""
    attributes = getattr(owner, "__dict__", {})
    if isinstance(attributes.get("generator"), torch.Generator):
        yield path, attributes["generator"]
    for name in ("base_dataloader", "batch_sampler", "sampler", "dataset"):
        if attributes.get(name) is not None and attributes[name] is not owner:
            yield from _generators(attributes[name], f"{path}.{name}")


def _generators_of(loaders: Sequence[Any]) -> dict[str, torch.Generator]:
    return {path: each for place, loader in enumerate(loaders) for path, each in _generators(loader, str(place))}


def random_state(loaders: Sequence[Any] = ()) -> RandomState:
    """Of the host's global generators and the loaders' own."""
    version, words, gauss = random.getstate()
    return {
        "python": (version, array.array("I", words).tobytes(), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "loaders": {path: generator.get_state() for path, generator in _generators_of(loaders).items()},
    }


def set_random_state(state: RandomState | None, loaders: Sequence[Any] = ()) -> None:
    if state is None:
        return
    version, words, gauss = state["python"]
    random.setstate((version, tuple(array.array("I", words)), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for path, generator in _generators_of(loaders).items():
        if path in state["loaders"]:
            generator.set_state(state["loaders"][path])


def keep_random_state() -> Callable[[], None]:
    """Returns a function that goes back to the present state of the global generators, the GPU's included."""
    host = random_state()
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]

    def go_back() -> None:
        set_random_state(host)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu)

    return go_back


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def can_skip_samples(loader: Any) -> bool:
    """Whether each of its batches is one item of its sampler."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
    )


class _SkippingSampler:
    """Stands in for a sampler, and leaves out its first `count` items once."""

    def __init__(self, sampler: Any) -> None:
        self.inner = sampler
        self.count: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        return self._rest(iter(self.inner))

    def _rest(self, items: Iterator[Any]) -> Iterator[Any]:
        # A loader with workers makes two iterators and uses the second, so the count is taken at the first item.
        count, self.count = self.count, 0
        yield from itertools.islice(items, count, None)


@contextlib.contextmanager
def _skipping_sampler(loader: Any) -> Iterator[_SkippingSampler]:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name] = _SkippingSampler(getattr(loader, name))  # a DataLoader refuses setattr
    try:
        yield sampler
    finally:
        vars(loader)[name] = sampler.inner


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


class Position:
    def __init__(self) -> None:
        self.loaders: Sequence[Any] = ()
        self.batches = 0  # that this epoch has taken
        self.resized = False  # at some restart, an epoch had another number of batches than before
        self._reused = False  # the loaders had been iterated before this epoch
        self._random: dict[str, RandomState] = {}

    def note_iterator(self, loaders: Sequence[Any], state: RandomState) -> None:
        """An epoch's iterator has been made, or is about to be, from that random state."""
        self._reused = bool(self.loaders) and self.loaders[0] is loaders[0]
        self.loaders, self.batches, self._random = list(loaders), 0, {"iterator": state}

    def note_batch(self) -> None:
        """A batch is about to be taken."""
        self._random["last_batch"] = random_state(self.loaders)
        self._random.setdefault("first_batch", self._random["last_batch"])

    def state_dict(self, length: int | None) -> dict[str, Any]:
        """`length` is the number of batches in an epoch, where that is known."""
        return {
            "batches": self.batches,
            "length": length,
            "ranks": _ranks(),
            "resized": self.resized,
            "reused": self._reused,
            "random": {**self._random, "now": random_state(self.loaders)},
        }

    def load_state_dict(self, state: dict[str, Any], length: int | None, accumulation: int) -> bool:
        """Returns whether the epoch is cut into batches as it was. If not, it goes on from the same share of it."""
        self.batches, self._reused, self._random = state["batches"], state["reused"], dict(state["random"])
        same = (state["ranks"], state["length"]) == (_ranks(), length)
        self.resized = state["resized"] or not same
        if same:
            return True
        if state["ranks"] != _ranks():
            self.batches = self.batches * state["ranks"] // _ranks()
        elif length and state["length"]:
            self.batches = self.batches * length // state["length"]
        if length:
            self.batches = min(self.batches, length - 1)
        self.batches -= self.batches % accumulation
        if not dist.is_initialized() or dist.get_rank() == 0:
            tell(
                f"the number of ranks or of batches has changed, so the epoch goes on after {self.batches} batches "
                f"of each rank, where it had taken {state['batches']}"
            )
        return False

    def resume(self, loaders: Sequence[Any], iterate: Callable[[], Iterator[Any]], skippable: Any) -> Iterator[Any]:
        """Returns the result of `iterate`, moved to the loaded position.

        `skippable` is the DataLoader whose samples may be passed over. If it is None, every batch is loaded.
        """
        self.loaders = list(loaders)
        skipped = 0 if skippable is None else max(self.batches - _RELOADED_BATCHES, 0)
        with _skipping_sampler(skippable) if skipped else contextlib.nullcontext() as sampler:
            for loader in loaders:
                # Only the first iterator of such a loader draws a seed for its workers.
                if self._reused and getattr(loader, "persistent_workers", False):
                    iter(getattr(loader, "base_dataloader", loader))
            if sampler is not None:
                sampler.count = skipped
            set_random_state(self._random.get("iterator"), loaders)
            iterator = iterate()
            for batch in range(skipped, self.batches):
                if batch == skipped:
                    set_random_state(self._random.get("first_batch"), loaders)
                elif batch == self.batches - 1:
                    set_random_state(self._random.get("last_batch"), loaders)
                try:
                    next(iterator)
                except StopIteration:
                    if self.resized:
                        break
                    raise CheckpointError(
                        f"gradkeel: the saved epoch had taken {self.batches} batches, but the data now ends after "
                        f"{batch}. Train on the same data, or give another path"
                    ) from None
        set_random_state(self._random.get("now"), loaders)
        return iterator

    def resume_stateful(self, loaders: Sequence[Any], read_ahead: Callable[[], None]) -> None:
        """For loaders that have loaded their own state. `read_ahead` loads what had been loaded and not yet taken."""
        self.loaders = list(loaders)
        set_random_state(self._random.get("last_batch"), loaders)
        read_ahead()
        set_random_state(self._random["now"], loaders)

    def resume_generators(self, loaders: Sequence[Any], state: dict[str, Any]) -> None:
        """Puts only the generators back to where they were at that save."""
        self.loaders = list(loaders)
        set_random_state(state["random"]["now"], loaders)
