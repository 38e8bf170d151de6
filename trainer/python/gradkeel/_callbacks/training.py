"""`Training`: the Checkpointer of one call of a trainer's `train` or `fit`, and its hooks in that trainer.

The callbacks use it on the thread that trains. Every rank makes the same calls.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._snapshots.parts import CheckpointError
from ..torch import Checkpointer

_LAYOUT = 1  # of the trainer's own state

# The folder of each training that this process has finished, or None. A script that starts again repeats its trainings
# in the same order, so their numbers tell them apart.
_finished: list[str | None] = []


class Settings(NamedTuple):
    path: str | os.PathLike[str] | None
    persist_every: int | None
    keep: int
    replay_data: bool


def refusal(what: str, remedy: str) -> CheckpointError:
    return CheckpointError(f"gradkeel: CheckpointerCallback cannot save {what}. {remedy}")


@contextlib.contextmanager
def learning_rates_kept(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Iterator[None]:
    """Undoes what is done meanwhile to the schedulers and to the optimizers' settings."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = [copy.deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
    states = [(scheduler, copy.deepcopy(scheduler.state_dict())) for scheduler in schedulers]
    yield
    for scheduler, state in states:
        scheduler.load_state_dict(state)
    for group, kept in zip(groups, settings):
        group.update(kept)


class _TrainerState:
    """Saves what a function returns. It only holds what is restored, as a trainer takes that in several stages."""

    def __init__(self, library: str, collect: Callable[[], dict[str, Any]]) -> None:
        self._kind, self._collect = f"{library} {_LAYOUT}", collect
        self.restored: dict[str, Any] | None = None
        self.has_begun = False  # a restore asks for the present state too, before the trainer has any

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self._kind, **(self._collect() if self.has_begun else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("kind") != self._kind:
            raise CheckpointError(
                f"gradkeel: the trainer's state was saved as {state.get('kind')!r}, and this callback reads "
                f"{self._kind!r}. Use the library and the release of gradkeel that saved it, or another path"
            )
        self.restored = state


class Training:
    def __init__(
        self, settings: Settings, library: str, objects: Mapping[str, Any], collect: Callable[[], dict[str, Any]]
    ) -> None:
        """`collect` returns the trainer's own state, which is saved beside the objects."""
        path = settings.path
        self._folder = os.path.abspath(os.path.expanduser(path)) if path else None
        if self._folder and (earlier := _finished.count(self._folder)):
            path = os.path.join(self._folder, f"training-{earlier + 1}")
        self._state = _TrainerState(library, collect)
        self._checkpointer = Checkpointer(
            {**objects, "trainer": self._state},
            path,
            settings.persist_every,
            keep=settings.keep,
            name=None if path else f"training-{len(_finished) + 1}",
        )
        self._hooks = contextlib.ExitStack()
        self.saved_step = 0  # or the step that training began with

    def restore(self) -> dict[str, Any] | None:
        """Loads the objects, and returns what `collect` had returned. None if there is nothing to restore."""
        self._checkpointer.restore()
        self._state.has_begun = True
        restored, self._state.restored = self._state.restored, None
        return restored

    def save_if_new(self, step: int) -> None:
        """The step changes only with an optimizer's step, so no gradients are being accumulated when it is new."""
        if step != self.saved_step:
            self._checkpointer.save(step)
            self.saved_step = step

    def finish(self, step: int | None) -> None:
        """Saves the end of training, if given its step, and waits until the last save is on disk."""
        if step is not None:
            self._checkpointer.save(step, persist=True)
        self._checkpointer.close()
        _finished.append(self._folder)

    def hook(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until `unhook`, that object's method calls `replacement`, with the original as the first argument."""
        original = getattr(owner, name)
        if name in vars(owner):
            self._hooks.callback(setattr, owner, name, original)
        else:
            self._hooks.callback(delattr, owner, name)
        setattr(owner, name, functools.partial(replacement, original))

    def unhook(self) -> None:
        self._hooks.close()
