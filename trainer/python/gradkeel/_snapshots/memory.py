"""The memory that holds a Checkpointer's parts: the sidecar's or, outside a job, the rank's own.

Any thread may call it, and calls take turns. The sidecar's requests are listed in sidecar/snapshot.
"""

from __future__ import annotations

import json
import mmap
import os
import socket
import sys
import threading
from typing import Any, NamedTuple

from .parts import CheckpointError, DiskSettings, Part, Save

_PROTOCOL = 1
_LARGEST_READ = 1 << 16


class Place(NamedTuple):
    """Where a rank runs."""

    job: str
    node: str
    worker: int
    workers: int
    in_place: bool  # the sidecar outlives the job's attempts
    on_cluster: bool
    own_container: bool  # the sidecar is not in the trainer's


class Room(NamedTuple):
    limit: int
    free: int


class Answer(NamedTuple):
    """Another pod's, to a hand-over."""

    kept: bool
    staying: bool  # it has answered, and is not leaving
    why: str  # it has not kept the part


def capacity_for(size: int) -> int:
    """The memory that a part of this size is given, so that it may grow a little."""
    return -(-(size + size // 1024 + (64 << 10)) // mmap.PAGESIZE) * mmap.PAGESIZE


def _key(part: Part) -> dict[str, Any]:
    return {"name": part.name, "save": str(part.save), "rank": part.rank}


def _part_of(label: dict[str, Any]) -> Part:
    disk = DiskSettings(*json.loads(label["note"])) if label["note"] else None
    sizes = label["rank"], label["ranks"], label["bytes"]
    return Part(label["name"], Save.parse(label["save"]), *sizes, disk, label["role"], label["partner"])


class SidecarMemory:
    def __init__(self, socket_path: str) -> None:
        """`socket_path` is the value of GRADKEEL_SOCKET. Raises OSError if no sidecar keeps snapshots there."""
        self._socket_path = socket_path
        self._lock = threading.Lock()
        self._mappings: dict[int, mmap.mmap] = {}  # of this rank's own buffers, the latest last
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.connect(socket_path + ".snapshots")
        except OSError:
            self._socket.close()
            raise
        hello = self._ask("hello")
        if hello["protocol"] != _PROTOCOL:
            raise CheckpointError("gradkeel: this Python package and the job's sidecar are of different releases")
        self.place = Place(**{field: hello[field] for field in Place.__annotations__})

    def ask_for_exit_program(self) -> None:
        """Has the launcher run this package, with this interpreter, before it exits."""
        temporary = f"{self._socket_path}.python.{os.getpid()}"
        with open(temporary, "wb") as file:
            file.write(os.fsencode(sys.executable))
        os.replace(temporary, self._socket_path + ".python")

    def rooms(self, name: str) -> tuple[list[Room], int]:
        """The machine's room and that under each limit of the sidecar, and the bytes that `name` has already."""
        reply = self._ask("room", name=name)
        return [Room(each["limit"], each["free"]) for each in reply["rooms"]], reply["held"]

    def begin(self, part: Part, keep: Save | None) -> mmap.mmap:
        """Memory to write the part into. Of the earlier saves, only `keep` is left."""
        label = {"step": part.save.step, "ranks": part.ranks, "bytes": part.size}
        note = json.dumps(part.disk) if part.disk else ""
        reply = self._ask("begin", **_key(part), **label, note=note, keep=str(keep or ""))
        mapping = self._map(reply, self._mappings.pop(reply["buffer"], None))
        self._mappings = {**dict(list(self._mappings.items())[-1:]), reply["buffer"]: mapping}
        return mapping

    def commit(self, part: Part) -> None:
        """The part is whole. The sidecar sends it to its partner in the background."""
        self._ask("commit", **_key(part), partner=part.partner)

    def wait_for_copy(self, part: Part, seconds: float) -> tuple[str, str]:
        """One of "none", "sending", "done" and "failed", and the reason for the last."""
        reply = self._ask("wait", **_key(part), seconds=seconds)
        return reply["copy"], reply.get("why", "")

    def parts(self) -> list[Part]:
        """The whole ones, of all Checkpointers."""
        return [_part_of(label) for label in self._ask("list")["parts"]]

    def open(self, part: Part) -> mmap.mmap:
        """Memory whose first `part.size` bytes are the part."""
        reply = self._ask("open", **_key(part))
        return self._map(reply, self._mappings.get(reply["buffer"]))

    def leave(self) -> None:
        """Refuses other pods' hand-overs from now on."""
        self._ask("leave")

    def hand_over(self, part: Part, worker: int, send: bool) -> Answer:
        """Asks that worker to answer for the part. Without `send`, it must have the part already."""
        reply = self._ask("hand_over", **_key(part), worker=worker, send=send)
        return Answer(reply["kept"], reply["staying"], reply["why"])

    def report(self, name: str, event: str, step: int, seconds: float = 0.0) -> None:
        self._ask("report", name=name, event=event, step=step, seconds=seconds)

    def close(self) -> None:
        self._socket.close()
        self._mappings = {}

    @staticmethod
    def _map(reply: dict[str, Any], known: mmap.mmap | None) -> mmap.mmap:
        try:
            return known if known is not None else mmap.mmap(reply["descriptor"], reply["capacity"])
        finally:
            os.close(reply["descriptor"])

    def _ask(self, op: str, **fields: Any) -> dict[str, Any]:
        line, descriptors = bytearray(), []
        with self._lock:
            try:
                self._socket.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")
                while not line.endswith(b"\n"):
                    data, received, _, _ = socket.recv_fds(self._socket, _LARGEST_READ, 1)
                    if not data:
                        raise ConnectionResetError("it has hung up")
                    line += data
                    descriptors += received
            except BaseException as error:
                self._socket.close()  # or the next request would get this one's reply
                if isinstance(error, OSError):
                    raise CheckpointError(f"gradkeel: lost the sidecar that keeps the snapshots: {error}") from None
                raise
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise CheckpointError(f"gradkeel: {reply['error']}")
        return {**reply, "descriptor": descriptors[0]} if descriptors else reply


class OwnMemory:
    """Two slots that end with the process. They hold a save still while it is written to disk."""

    place = None

    def __init__(self) -> None:
        self._slots: dict[Save, mmap.mmap] = {}
        self._whole: list[Part] = []

    def begin(self, part: Part, keep: Save | None) -> mmap.mmap:
        self._whole = [each for each in self._whole if each.save == keep]
        unused = [self._slots.pop(save) for save in list(self._slots) if save != keep]
        fitting = next((slot for slot in unused if len(slot) >= part.size), None)
        del unused
        self._slots[part.save] = fitting or mmap.mmap(-1, capacity_for(part.size))
        return self._slots[part.save]

    def commit(self, part: Part) -> None:
        self._whole.append(part)

    def parts(self) -> list[Part]:
        return list(self._whole)

    def open(self, part: Part) -> mmap.mmap:
        return self._slots[part.save]

    def close(self) -> None:
        self._slots, self._whole = {}, []
