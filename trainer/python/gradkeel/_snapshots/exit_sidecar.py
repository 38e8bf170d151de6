"""The exit program's connection to its sidecar. Any thread may call it, and calls take turns."""

from __future__ import annotations

from typing import NamedTuple

from .memory import SidecarMemory
from .parts import Part


class Answer(NamedTuple):
    kept: bool
    staying: bool  # the worker has answered, and is not leaving
    why: str


class LeavingSidecar(SidecarMemory):
    def holds(self, part: Part) -> bool:
        """A copy that arrives late may take a part's memory. The part stops being listed before that changes."""
        return any((each.name, each.save, each.rank) == (part.name, part.save, part.rank) for each in self.parts())

    def offer(self, part: Part, worker: int, send: bool) -> Answer:
        """Asks that worker to answer for the part. Without `send`, it must have the part already."""
        reply = self._ask("hand_over", name=part.name, save=str(part.save), rank=part.rank, worker=worker, send=send)
        return Answer(reply["kept"], reply["staying"], reply["why"])
