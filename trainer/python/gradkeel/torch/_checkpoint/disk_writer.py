"""`DiskWriter`: a Checkpointer's folder, and the thread that writes this rank's part to it.

The thread that calls `save` calls it, except that `start` may come from the thread that commits a GPU's part. One part
is written at a time, and its memory must stay as it is until `is_writing` is false.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from typing import Any

from ..._snapshots import disk
from ..._snapshots.parts import CheckpointError, DiskSettings, Part
from .ranks import Ranks, cause_of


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
