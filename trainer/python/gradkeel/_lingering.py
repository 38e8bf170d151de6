"""Ends a process whose main thread has died of an error, while other threads keep it alive.

A group's timeout fails the job only through the exit of the rank that got it. But Python waits at its exit for every
thread that is not a daemon, so with the late rank stuck too, nothing would ever end the job.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time

GRACE_SECONDS = 30.0  # for exit handlers, such as a logger's last upload


def _end_after_main_thread() -> None:
    threading.main_thread().join()
    if hasattr(sys, "last_value"):  # an exception has ended it
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)


@functools.cache
def end_if_uncaught() -> None:
    """Call it before raising an error that the script may not catch."""
    with contextlib.suppress(RuntimeError):  # no thread can start, which must not hide that error
        threading.Thread(target=_end_after_main_thread, name="gradkeel-exit", daemon=True).start()
