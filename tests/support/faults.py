"""A job of plain_rank.py ranks under `gradkeel run`, and ways to inject faults into it, for tests and the soak.

A thread reads the job's output into a queue. Everything else runs on the caller's thread.
"""

import collections
import contextlib
import dataclasses
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil

from support import jobs
from support.process_tree import sidecars_of

Event = collections.namedtuple("Event", "rank kind time pid text")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@dataclasses.dataclass
class AttemptEnd:
    errors: dict  # by rank, the event of its exception
    cause: str  # what the launcher said


class FaultyJob(contextlib.ExitStack):
    def __init__(self, folder, layout, env=None, program=("plain_rank.py",), **spec):
        """`program` is a file beside this one, and the arguments that follow its folder."""
        super().__init__()
        self.folder, self.layout, self.size = folder, layout, sum(layout)
        command = [sys.executable, "-S", str(jobs.ROOT / "tests/support" / program[0]), str(folder), *program[1:]]
        document = jobs.job(command, layout, **spec)
        environment = {**os.environ, **(env or {})}
        self.process = self.enter_context(
            jobs.started(jobs.write(folder, document), stderr=subprocess.STDOUT, env=environment)
        )
        self.log, self.events, self.ranks = [], [], {}
        self._lines = queue.Queue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        self.callback(self._reader.join)
        self.callback(self.process.kill)

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line.rstrip("\n"))
        self._lines.put(None)

    def read_until(self, condition, what):
        """Reads the job's output until the condition holds, or to its end if the condition is None."""
        deadline = time.monotonic() + jobs.TIMEOUT
        while condition is None or not condition():
            try:
                line = self._lines.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise AssertionError(f"hung before {what}:\n{self.tail()}") from None
            if line is None:
                assert condition is None, f"ended before {what}:\n{self.tail()}"
                return
            if found := re.fullmatch(r"\[rank (\d+)\] (\S+) ([\d.]+) (\d+) (.*)", line):
                event = Event(int(found[1]), found[2], float(found[3]), int(found[4]), found[5])
                assert event.kind != "wrong", f"rank {event.rank} got a wrong result: {event.text}\n{self.tail()}"
                self.events.append(event)
                if event.kind == "step":
                    continue
            if not re.match(jobs.SUMMARY_LINE, line):
                self.log.append(line)

    def tail(self):
        return "\n".join(self.log[-60:])

    def of_kind(self, *kinds):
        return {event.rank: event for event in self.events if event.kind in kinds}

    def await_training(self):
        """Waits until every rank of an attempt is ready, and returns the time at which the last one was."""
        self.log.clear()
        self.events.clear()
        self.read_until(lambda: len(self.of_kind("ready")) == self.size, "every rank was ready")
        self.ranks = {rank: psutil.Process(event.pid) for rank, event in self.of_kind("ready").items()}
        self.descendants = psutil.Process(self.process.pid).children(recursive=True)
        self.sidecars = sorted(sidecars_of(self.process), key=lambda each: jobs.worker_config(each).get("worker", 0))
        return max(event.time for event in self.of_kind("ready").values())

    def await_progress(self):
        now = time.monotonic()
        self.read_until(lambda: any(each.kind == "step" and each.time > now for each in self.events[-1:]), "a step")

    def await_restart(self):
        self.read_until(lambda: self.log and "gradkeel: restart " in self.log[-1], "the restart")
        return self._attempt_end()

    def await_end(self):
        self.read_until(None, "the end")
        self.process.wait(jobs.TIMEOUT)
        return self._attempt_end()

    def _attempt_end(self):
        assert not [each for each in self.descendants if is_alive(each)], "a process has outlived its attempt"
        said = [line for line in self.log if line.startswith("gradkeel: ") and " has metrics at " not in line]
        return AttemptEnd(self.of_kind("error", "error-after-change"), "\n".join(line[10:] for line in said))

    def inject(self, rank, fault):
        """Tells a rank to commit one of the faults in plain_rank.py. Returns the time at which it did."""
        self.events.clear()
        (self.folder / "draft").write_text(fault)
        (self.folder / "draft").rename(self.folder / str(rank))
        self.read_until(lambda: rank in self.of_kind("fault"), f"rank {rank} read its fault")
        return self.of_kind("fault")[rank].time

    def peer_port(self, worker):
        return int(jobs.worker_config(self.sidecars[worker])["peers"].split(",")[worker].rpartition(":")[2])

    def send_garbage(self, worker, garbage):
        """Sends the bytes to a sidecar's peer port, and closes the connection."""
        with socket.create_connection(("127.0.0.1", self.peer_port(worker))) as link, contextlib.suppress(OSError):
            link.sendall(garbage)


def send_signal(process, number=signal.SIGKILL):
    """Returns the time at which it was sent."""
    now = time.monotonic()
    process.send_signal(number)
    return now
