"""`Snapshots`: one rank's two slots, in its sidecar or in its own memory, and its partner's copies of them.

The thread that calls `save` calls it. Only `commit` and `report` may come from another.
"""

from __future__ import annotations

import contextlib
import os
import time

from ..._snapshots.memory import OwnMemory, Place, SidecarMemory, capacity_for
from ..._snapshots.parts import CheckpointError, Part, tell
from .pods import Usage, choose_partners, find_shortage
from .ranks import Ranks

# `save` waits for the network out of an allowance. So it rides out a hiccup, and a slow link cannot slow the training.
_LARGEST_ALLOWANCE = 2.0  # seconds
_ALLOWANCE_PER_SECOND = 0.01
_LONGEST_WAIT = 10.0  # of one request


def _connect() -> SidecarMemory | OwnMemory:
    path = os.environ.get("GRADKEEL_SOCKET")
    if not path:
        return OwnMemory()
    try:
        return SidecarMemory(path)
    except OSError as error:
        raise CheckpointError(
            f"gradkeel: no sidecar keeps snapshots at {path}.snapshots ({error.strerror}); "
            "is its image of an older release?"
        ) from None


class Snapshots:
    def __init__(self, name: str, ranks: Ranks) -> None:
        """A collective."""
        self.name, self._ranks = name, ranks
        self.memory: SidecarMemory | OwnMemory

        def connect() -> Place | None:
            self.memory = _connect()
            return self.memory.place

        self._places = [each for each in ranks.each(connect) if each is not None]
        self.place = self.memory.place
        self.outlives_attempt = len(self._places) == ranks.size and all(each.in_place for each in self._places)
        self._partners = choose_partners(self._places) if self.outlives_attempt else {}
        self.partner = -1 if self.place is None else self._partners.get(self.place.worker, -1)
        self._checked_capacity = 0
        self._allowance, self._allowance_time = _LARGEST_ALLOWANCE, time.monotonic()
        self.copies_fail = False

    def arrange_exit(self, has_path: bool) -> None:
        """Has the launcher run the exit program, if that may have something to write or to hand over."""
        memory = self.memory
        if isinstance(memory, SidecarMemory) and (has_path or (memory.place.in_place and memory.place.on_cluster)):
            memory.ask_for_exit_program()

    def parts(self) -> list[Part]:
        return [each for each in self.memory.parts() if each.name == self.name]

    def has_outgrown(self, size: int) -> bool:
        return size > self._checked_capacity

    def check_room(self, size: int) -> None:
        """A collective. Raises, and says how much is lacking, unless every pod has room for parts of these sizes."""
        memory = self.memory
        usages = self._ranks.each(
            lambda: Usage(size, *memory.rooms(self.name)) if isinstance(memory, SidecarMemory) else None
        )
        shortage = find_shortage(self._places, [each for each in usages if each is not None], self._partners)
        if shortage is not None:
            raise CheckpointError(f"gradkeel: {shortage}")
        self._checked_capacity = capacity_for(size)

    def is_still_copying(self, part: Part, must_wait: bool) -> bool:
        """Waits for the partner's copy: until it has ended, or else for as long as the allowance lasts."""
        if self.partner < 0 or not isinstance(self.memory, SidecarMemory):
            return False
        began = time.monotonic()
        self._allowance = min(
            _LARGEST_ALLOWANCE, self._allowance + (began - self._allowance_time) * _ALLOWANCE_PER_SECOND
        )
        state, why = self.memory.wait_for_copy(part, 0.0 if must_wait else max(self._allowance, 0.0))
        while must_wait and state == "sending":
            state, why = self.memory.wait_for_copy(part, _LONGEST_WAIT)
        self._allowance_time = time.monotonic()
        if not must_wait:
            self._allowance = max(0.0, self._allowance - (self._allowance_time - began))
        if state == "failed" and not self.copies_fail:
            tell(
                f"warning: worker {self.partner} has no copy of step {part.save.step}, "
                f"so it would be lost with this pod: {why}"
            )
        if state != "sending":
            self.copies_fail = state == "failed"
        return state == "sending"

    def report(self, event: str, step: int, seconds: float = 0.0) -> None:
        """For the metrics. If the sidecar has gone, the next save says so."""
        if isinstance(self.memory, SidecarMemory):
            with contextlib.suppress(CheckpointError):
                self.memory.report(self.name, event, step, seconds)
