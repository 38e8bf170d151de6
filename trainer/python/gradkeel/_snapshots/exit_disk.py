"""The exit program's writing of one save. The other pods may be doing the same, and are seen only through the folder.

Called by the program's main thread. It writes several parts at once, in threads that end before it returns.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

from . import disk
from .exit_plan import Progress, patience
from .memory import SidecarMemory
from .parts import Part

_WRITTEN_AT_ONCE = 8
_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_LOOKS = 1.0  # of a writing thread, for a newer save


class SaveWriter:
    def __init__(self, sidecar: SidecarMemory, path: str, parts: Sequence[Part]) -> None:
        """`parts` are what this pod holds of one save."""
        self.written: list[Part] = []
        self._sidecar = sidecar
        self._path = path
        self._parts = parts
        self._save, self._ranks = parts[0].save, parts[0].ranks
        self._began = time.monotonic()
        self._longest_pause = 0.0

    def write(self) -> None:
        """Writes this pod's own parts, and then those of other pods that nobody else is writing."""
        self._write_all([part for part in self._parts if part.role == "own"])
        # A pod that has handed a part over still writes it, if it sees in time that this one is leaving too.
        others = [part for part in self._parts if part.role != "own"]
        self._wait_while_written({part.rank for part in others}, 1, lambda: all(map(disk.has_part, others)))
        self._write_all(others)

    def wait_for_other_pods(self) -> None:
        """Returns once the save is complete, or nobody is writing it any more."""
        # Half as long again as the others wait before they write a lost pod's parts.
        self._wait_while_written(set(range(self._ranks)) - {part.rank for part in self._parts}, 1.5, lambda: False)

    def is_done(self) -> bool:
        return disk.has_save_as_new(self._path, self._save)

    def _wait_while_written(self, ranks: Collection[int], factor: float, enough: Callable[[], bool]) -> None:
        progress = Progress({}, self._began)
        while ranks and not enough() and not self.is_done():
            sizes, now = disk.progress_of(self._path, self._save, ranks), time.monotonic()
            progress = progress.updated(sizes, now)
            if now - progress.changed_at >= factor * patience(self._longest_pause):
                return
            time.sleep(_POLL_SECONDS + self._ranks / 1000)  # every pod lists a folder with all ranks' files

    def _write_all(self, parts: Sequence[Part]) -> None:
        if parts and not self.is_done():
            with ThreadPoolExecutor(_WRITTEN_AT_ONCE) as threads:
                list(threads.map(self._write, parts))

    def _write(self, part: Part) -> None:
        asked_at, looked_at = time.monotonic(), -math.inf

        def should_stop() -> bool:
            nonlocal asked_at, looked_at
            now = time.monotonic()
            self._longest_pause, asked_at = max(self._longest_pause, now - asked_at), now
            if now - looked_at >= _SECONDS_BETWEEN_LOOKS:
                looked_at = now
                if self.is_done():
                    return True
            # A rank that could not be killed may yet begin a save. A part is unlisted before its memory changes.
            held = {(each.name, each.save, each.rank) for each in self._sidecar.parts()}
            return (part.name, part.save, part.rank) not in held

        mapping = self._sidecar.open(part)
        was_there = disk.has_part(part)
        if disk.write_part(part, memoryview(mapping)[: part.size], should_stop) and not was_there:
            self.written.append(part)
