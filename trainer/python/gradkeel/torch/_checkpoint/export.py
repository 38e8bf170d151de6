"""`load_checkpoint`: plain state dicts from a Checkpointer's folder, with no job running. Any thread may call it."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from ..._snapshots import disk
from ..._snapshots.parts import CheckpointError, Save
from .objects import Mismatch, compare_keys
from .ranks import Ranks
from .reader import Reader
from .sources import find_on_disk


def load_checkpoint(
    path: str | os.PathLike[str], step: int | None = None, rank: int = 0, names: Collection[str] | None = None
) -> dict[str, Any]:
    """By object, the state dicts of the newest whole save, or of that step, with whole tensors on the CPU.

    `path` is a Checkpointer's, or one save's folder in it. State that differs between ranks, such as batch norm's
    statistics, is that of `rank`. With `names`, only those objects are read. Nothing on disk is changed.
    """
    path = os.path.abspath(os.path.expanduser(path))
    saves = _saves_at(path)
    wanted = [each for each in saves if step in (None, each.save.step)]
    source = find_on_disk(Ranks(), wanted, lambda _: None)
    if source is None:
        steps = ", ".join(str(each.save.step) for each in reversed(saves))
        cause = f"has no save of step {step}, only of {steps}" if saves else "has no complete save"
        raise CheckpointError(f"gradkeel: {path} {cause if os.path.isdir(path) else 'is not a folder'}")
    if not 0 <= rank < len(source.readers):
        raise CheckpointError(f"gradkeel: step {source.save.step} has ranks 0 to {len(source.readers) - 1}, not {rank}")
    reader = Reader(source, Ranks(), rank)
    objects = reader.header.state["objects"]
    names = objects if names is None else [names] if isinstance(names, str) else names
    try:
        compare_keys(objects.keys() & set(names), names)
    except Mismatch as mismatch:
        raise CheckpointError(f"gradkeel: {mismatch}; it has {', '.join(map(repr, objects))}") from None
    for name in names:
        reader.outline(objects[name]["state"])
    reader.prepare()
    reader.read()
    return {name: reader.value(objects[name]["state"]) for name in names}


def _saves_at(path: str) -> list[disk.StoredSave]:
    try:
        save = Save.parse(os.path.basename(path))
    except ValueError:
        return disk.list_saves(path)
    return [each for each in disk.list_saves(os.path.dirname(path)) if each.save == save]
