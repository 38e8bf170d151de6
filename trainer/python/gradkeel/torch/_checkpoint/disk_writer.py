"""`DiskWriter`: a Checkpointer's folder, and the thread that writes this rank's part to it.

The thread that calls `save` calls it, except that `start` may come from the thread that commits a GPU's part. One part
is written at a time, and its memory must stay as it is until `is_writing` is false.
"""

from __future__ import annotations

import functools
import socket
import threading
from collections.abc import Callable
from typing import Any

from ..._snapshots import disk
from ..._snapshots.parts import CheckpointError, DiskSettings, Part
from .ranks import Ranks, cause_of
from .reader import Source
from .snapshots import Snapshots
from .sources import find_in_memory


class DiskWriter:
    def __init__(self, settings: DiskSettings, ranks: Ranks, report: Callable[[str, int], None]) -> None:
        """A collective. It raises unless the folder is writable, shared by all ranks and in no other job's use."""
        self.settings, self._ranks, self._report = settings, ranks, report
        self._claim: disk.Claim | None = None
        self._thread: threading.Thread | None = None
        self._failure: CheckpointError | None = None
        try:
            token = ranks.each(self._take_claim)[0]
            ranks.each(lambda: disk.check_claim(settings, token))
        except BaseException:
            self.release()
            raise

    def _take_claim(self) -> str | None:
        if self._ranks.rank != 0:
            return None
        self._claim = disk.Claim(self.settings, f"{self.settings.owner} on {socket.gethostname()}")
        return self._claim.token

    def saves(self) -> list[disk.StoredSave]:
        """A collective. Newest first."""

        def listed() -> list[disk.StoredSave]:
            if self._ranks.rank != 0:
                return []
            disk.finish_saves(self.settings)
            return disk.list_saves(self.settings.path)

        return self._ranks.each(listed)[0]

    @property
    def is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, part: Part, memory: Any) -> None:
        # A daemon, so that a rank that fails does not hold up the restart.
        thread = threading.Thread(target=self._write, args=(part, memory), name="gradkeel-disk", daemon=True)
        thread.start()
        self._thread = thread

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def write_newest(self, snapshots: Snapshots) -> None:
        """A collective. Writes the newest save that is whole in memory, which an earlier attempt may have made."""
        held = {(each.save, each.rank): each for each in snapshots.parts()}
        source, _ = find_in_memory(self._ranks, list(held.values()), snapshots.memory.open)

        def write(source: Source) -> None:
            self.take_failure()  # of an older save, or of this one, which is tried again
            if disk.has_save_as_new(self.settings.path, source.save):
                return
            for number, reader in enumerate(source.readers):
                if reader == self._ranks.rank and not self.has_failed:
                    self.start(held[source.save, number]._replace(disk=self.settings), source.local[number]())
                    self.wait()

        if source is not None:
            self._ranks.each(functools.partial(write, source))
        self._ranks.raise_together(self.take_failure())
        self.saves()  # completes a save whose ranks did not see each other's files in time

    def write_own_parts(self, snapshots: Snapshots) -> None:
        """With no collective. Other ranks may have got one save further, or not as far, so both slots are written."""
        for part in sorted(snapshots.parts(), reverse=True):
            is_needless = functools.partial(disk.has_save_as_new, self.settings.path, part.save)
            if not is_needless():
                disk.write_part(part, memoryview(snapshots.memory.open(part))[: part.size], is_needless)

    def take_failure(self) -> CheckpointError | None:
        failure, self._failure = self._failure, None
        return failure

    def release(self) -> None:
        if self._claim is not None:
            self._claim.release()

    def _write(self, part: Part, memory: Any) -> None:
        try:
            disk.write_part(part, memoryview(memory)[: part.size])
            if disk.is_complete(self.settings.path, part.save):  # the last rank to finish sees that
                self._report("persisted", part.save.step)
        except Exception as error:
            self._failure = CheckpointError(f"gradkeel: step {part.save.step} is not on disk: {cause_of(error)}")
            self._report("persist_failed", part.save.step)
