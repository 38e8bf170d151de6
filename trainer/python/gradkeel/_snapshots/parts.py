"""The names of saves and of their parts. A part is one rank's share of one save. Plain values, for any thread."""

from __future__ import annotations

import sys
from typing import NamedTuple


class CheckpointError(RuntimeError):
    """The training state cannot be saved or restored. The message names the cause."""


class Save(NamedTuple):
    """One call of `save`, on all ranks. The greater of two is the newer."""

    step: int
    serial: int  # counts the saves, and goes on from the restored one. A step may be saved twice
    run: str  # eight random hexadecimal digits, new at each start, so that parts of two starts are never mixed

    def __str__(self) -> str:
        return f"step-{self.step:09}-{self.serial}-{self.run}"

    @classmethod
    def parse(cls, text: str) -> Save:
        """Raises ValueError unless `str` gives that text."""
        _, step, serial, run = text.split("-")
        save = cls(int(step), int(serial), run)
        if str(save) != text or len(run) != 8 or run.strip("0123456789abcdef"):
            raise ValueError(f"{text!r} names no save")
        return save


class DiskSettings(NamedTuple):
    path: str  # absolute
    keep: int  # how many complete saves stay
    owner: str  # the same in every attempt of one Checkpointer of one job, and for no other


class Part(NamedTuple):
    name: str  # its Checkpointer's
    save: Save
    rank: int  # in the Checkpointer's group
    ranks: int
    size: int  # in bytes
    disk: DiskSettings | None = None
    role: str = "own"  # a partner's is a "copy", and "handed_over" once that partner has left
    partner: int = -1  # the worker that has been sent a copy


def tell(text: str) -> None:
    print(f"gradkeel: {text}\n", end="", file=sys.stderr, flush=True)


def describe_bytes(size: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while size >= 1024 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{size:.0f} B" if units[0] == "B" else f"{size:.1f} {units[0]}"
