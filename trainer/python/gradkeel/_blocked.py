"""Finds out when no Python thread of this process can make a call until one of its collectives ends.

Ranks that wait for each other in different groups are deadlocked only if that holds for them all. A thread that has
waited a while for a collective calls this, between the slices of its wait. In doubt a thread counts as able to go on,
which only leaves a deadlock to the timeout.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from ._torch_compat import HELPER_MODULES, UNTIMED_WAITS

# A thread that has just been woken still looks as if it waited, so one look is not enough.
_LOOKS = 3
# gradkeel's threads that never run the script's code.
_OWN_THREADS = ("gradkeel-stack", "gradkeel-disk", "gradkeel-save", "gradkeel-profiler")


def _can_go_on(innermost: FrameType) -> bool:
    """Whether the thread may run the script's code without another thread's help."""
    place = innermost.f_globals.get("__name__", ""), innermost.f_code.co_name
    if place in UNTIMED_WAITS and innermost.f_locals.get("timeout") == UNTIMED_WAITS[place]:
        return False
    frame: FrameType | None = innermost
    while frame is not None and frame.f_globals.get("__name__") not in HELPER_MODULES:
        frame = frame.f_back
    return frame is None


class BlockedThreads:
    """`declare` is given the awaited works whenever the process is blocked, and none when it may not be."""

    def __init__(self, declare: Callable[[Sequence[Any]], None]) -> None:
        self._declare = declare
        self._awaited: dict[int, Any] = {}  # by thread

    @contextlib.contextmanager
    def waiting_for(self, work: Any) -> Iterator[Callable[[], None]]:
        """For a wait with no deadline. Call what it gives after each slice."""
        thread, looks = threading.get_ident(), 0

        def look() -> None:
            nonlocal looks
            self._awaited[thread] = work  # again, since a signal handler may have waited meanwhile
            awaited = self._awaited.copy()
            looks = looks + 1 if self._all_wait(awaited) else 0
            if looks == 0 or looks >= _LOOKS:
                self._declare(list(awaited.values()) if looks else [])

        self._awaited[thread] = work
        try:
            yield look
        finally:
            self._awaited.pop(thread, None)
            self._declare([])

    @staticmethod
    def _all_wait(awaited: dict[int, Any]) -> bool:
        own = {each.ident for each in threading.enumerate() if each.name in _OWN_THREADS}
        # No local variable may hold the frames: this one's is among them, and would keep them all alive.
        return not any(
            thread not in awaited and thread not in own and _can_go_on(frame)
            for thread, frame in sys._current_frames().items()
        )
