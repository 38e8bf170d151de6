"""A rank's side of debugging: at each prompt of pdb it borrows the launcher's input, and no timeout runs meanwhile.

_startup/sitecustomize.py calls `prompt`, on the thread that has reached a breakpoint. The other side is
trainer/launcher/debuggers.h, which describes the messages. Without a launcher, nothing here has any effect.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator

_ANSWER_TIMEOUT = 5.0
_SHORTEST_EXTENSION = 0.05

_this_thread = threading.local()


class _UnbufferedInput(io.FileIO):
    """Reads no further than the line that is asked for, since the next may be for another rank."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, 1) if size else size)


@contextlib.contextmanager
def _request(text: str, timeout: float | None) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
        launcher.settimeout(timeout)
        launcher.connect(os.environ["GRADKEEL_SOCKET"] + ".debugger")
        launcher.send(b"\0" + text.encode(errors="replace"))
        try:
            yield launcher
        finally:
            with contextlib.suppress(OSError):
                launcher.shutdown(socket.SHUT_RDWR)  # a child that was forked meanwhile holds it too


def _is_null_device(descriptor: int) -> bool:
    return os.path.samestat(os.fstat(descriptor), os.stat(os.devnull))


def _lacks_input() -> bool:
    """True in all ranks but 0, and in children of multiprocessing. Any other input is what the user has chosen."""
    try:
        return _is_null_device(sys.stdin.fileno())
    except io.UnsupportedOperation:
        return False
    except (AttributeError, OSError, ValueError):  # it has been closed
        return True


def _read_from(descriptor: int, undo: contextlib.ExitStack) -> None:
    # Python edits lines with readline only on descriptor 0.
    if _is_null_device(0):
        null_device = os.dup(0)
        undo.callback(os.close, null_device)
        undo.callback(os.dup2, null_device, 0)
        descriptor = os.dup2(descriptor, 0)
    undo.callback(setattr, sys, "stdin", sys.stdin)
    sys.stdin = io.TextIOWrapper(_UnbufferedInput(descriptor, closefd=False), sys.getfilesystemencoding())


def _begin_prompt(reads_input: bool, undo: contextlib.ExitStack) -> None:
    name = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
    launcher = undo.enter_context(_request(f"{'prompt' if reads_input else 'pause'} {name}", None))
    if not reads_input:
        return
    for descriptor in socket.recv_fds(launcher, 1, 1)[1]:
        os.set_inheritable(descriptor, False)
        undo.callback(os.close, descriptor)
        if _lacks_input():
            _read_from(descriptor, undo)


@contextlib.contextmanager
def prompt(reads_input: bool) -> Iterator[None]:
    """Waits until no other rank has the input. A debugger that has its own, such as a socket, does not wait."""
    with contextlib.ExitStack() as undo:
        if not getattr(_this_thread, "is_at_prompt", False):  # pdb's command `debug` nests prompts
            _this_thread.is_at_prompt = True
            undo.callback(setattr, _this_thread, "is_at_prompt", False)
            with contextlib.suppress(KeyError, OSError):
                _begin_prompt(reads_input, undo)
        yield


def _seconds_since_debugging() -> float:
    try:
        with _request("since", _ANSWER_TIMEOUT) as launcher:
            return int(launcher.recv(64)[1:]) / 1000
    except (KeyError, OSError, ValueError):
        return math.inf


def extended_deadline(timeout_seconds: float) -> float | None:
    """For a wait whose time is up: a later deadline on `time.monotonic`, if a rank was being debugged in that time.

    A wait that is typed at the prompt gets none, since it would never end.
    """
    left = 0 if getattr(_this_thread, "is_at_prompt", False) else timeout_seconds - _seconds_since_debugging()
    return time.monotonic() + max(left, _SHORTEST_EXTENSION) if left > 0 else None
