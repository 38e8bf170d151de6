"""Lets jobs that live at the same time take turns on the machine, so that a drift in its speed affects all alike.

Each rank connects to its job's Unix socket. Before a round it sends a byte, and sleeps until it gets one back. The
process that started the jobs answers one job at a time, once all other jobs' ranks sleep.
"""

from __future__ import annotations

import contextlib
import select
import socket
import subprocess
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def waiting(path: str) -> Iterator[Callable[[], None]]:
    """For a rank: gives the function that waits for its job's next turn. A job that runs alone has an empty path."""
    if not path:
        yield lambda: None
        return
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(path)

        def await_turn() -> None:
            link.sendall(b".")
            if not link.recv(1):
                raise ConnectionError("the benchmark that started this rank has ended")

        yield await_turn


class Ranks:
    """For the process that starts a job: the connections from its ranks. Make it before the job starts."""

    def __init__(self, path: str, count: int) -> None:
        self._count = count
        self._links: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(count)

    def await_start(self, job: subprocess.Popen[bytes]) -> bool:
        """Returns whether all wait for their first turn. If not, the job is ending."""
        while len(self._links) < self._count:
            if select.select([self._listener], [], [], 0.1)[0]:
                self._links.append(self._listener.accept()[0])
            elif job.poll() is not None:
                return False
        return self._await_requests()

    def give_turn(self) -> bool:
        """Returns, once the turn is over, whether all wait for another. If not, the job is ending."""
        try:
            for link in self._links:
                link.sendall(b".")
            return self._await_requests()
        except ConnectionError:
            return False

    def close(self) -> None:
        for each in [self._listener, *self._links]:
            each.close()

    def _await_requests(self) -> bool:
        return all(link.recv(1) for link in self._links)
