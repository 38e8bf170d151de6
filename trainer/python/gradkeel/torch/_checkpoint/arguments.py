"""Checks a Checkpointer's arguments, and names it. The thread that makes or calls the Checkpointer calls it."""

from __future__ import annotations

import collections
import hashlib
import operator
import os
import re
from typing import Any

import torch.distributed as dist

from .._any_group import AnyGroup, member_group
from .ranks import Ranks

_LARGEST_STEP = 2**53
_LONGEST_NAME = 64
_made: dict[str, int] = collections.Counter()  # by group, those with neither a name nor a path


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= _LARGEST_STEP:
        raise ValueError(f"gradkeel: {name} must be a whole number of at least {least}, not {value!r}")
    return number


def folder_named(path: str | os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    if not text:
        raise ValueError("gradkeel: path is empty; name a folder, or pass None")
    if "://" in text:
        raise ValueError(f"gradkeel: path must be a folder and not a URL, so mount {text!r} as a volume")
    return os.path.abspath(os.path.expanduser(text))


def ranks_of(process_group: Any) -> Ranks:
    if process_group is None and not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") == "1":
        return Ranks()
    return Ranks(AnyGroup(member_group(process_group, "Checkpointer")))


def check_name(name: Any) -> None:
    if name is not None and not (
        isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME
    ):
        raise ValueError(f"gradkeel: name must be a printable string of 1 to {_LONGEST_NAME} bytes, not {name!r}")


def _digest(value: Any) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=4).hexdigest()


def name_for(name: str | None, path: str | None, ranks: Ranks) -> str:
    """What its saves are kept under in memory. It is the same in every attempt, and for the whole job at every size.

    It follows from the path, so that one training never restores what another, with another folder, has left there.
    """
    is_world = not dist.is_initialized() or ranks.size == dist.get_world_size()
    group = "" if is_world else "@" + _digest(ranks.in_job)
    if name is None and path is not None:
        name = re.sub("[^A-Za-z0-9_.-]", "_", os.path.basename(path))[:32] + "-" + _digest(path)
    elif name is None:
        name = f"default-{_made[group] + 1}" if _made[group] else "default"
        _made[group] += 1
    return name + group
