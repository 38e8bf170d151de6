"""Keeps two jobs from writing their saves to one folder. For any thread.

The lock refuses a second job while the first runs. The owner's file is checked before every write, so where there is
no lock (a file system without them, or two Checkpointers of one process) the later claim wins and the earlier one's
writes fail. Exit programs share a lock on another byte of the file, for which a new owner waits.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from .disk_files import NotAFile, explained, names_in, opened, printable, read_small, write_small
from .parts import CheckpointError, DiskSettings, tell

LOCK_FILE = "gradkeel.lock"
OWNER_FILE = "gradkeel-owner.json"

_LARGEST_OWNER_FILE = 64 << 10
_CLAIM_BYTE, _LAST_WRITE_BYTE = 0, 1
_LONGEST_WAIT = 300.0  # seconds, and less than the other ranks wait in a collective
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)

# Closing any descriptor of a file drops all of the process's POSIX locks on it. So the descriptors of a file, found by
# device and inode, stay open until its last claim is released.
_descriptors: dict[tuple[int, int], dict[int, bool]] = {}  # whether each is still in use
_descriptors_lock = threading.RLock()


class _Owner(NamedTuple):
    owner: str
    description: str
    token: str


class Claim:
    """Made by the group's first rank, and held until `release` or the end of its process."""

    def __init__(self, settings: DiskSettings, description: str) -> None:
        self.token = os.urandom(16).hex()
        self._held: tuple[tuple[int, int], int] | None = None
        try:
            with explained("keep checkpoints in", settings.path):
                os.makedirs(settings.path, exist_ok=True)
                if not self._lock(os.path.join(settings.path, LOCK_FILE)):
                    holder = _read_owner(settings.path)
                    # The same owner's lock is that of an earlier attempt, on a lost node, and has yet to expire.
                    if holder is None or holder.owner != settings.owner:
                        raise _in_use(settings.path, holder)
                self._await_last_write(settings)
                owner = _Owner(settings.owner, description, self.token)
                write_small(os.path.join(settings.path, OWNER_FILE), json.dumps(owner._asdict()).encode() + b"\n")
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Lets another job claim the folder. Until one does, this owner may still write to it."""
        with _descriptors_lock:
            if self._held is None:
                return
            (file, descriptor), self._held = self._held, None
            _descriptors[file][descriptor] = False
            if not any(_descriptors[file].values()):
                for each in _descriptors.pop(file):
                    with contextlib.suppress(OSError):  # it is closed all the same
                        os.close(each)

    def _lock(self, path: str) -> bool:
        """False if another process holds the lock."""
        with _descriptors_lock:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            status = os.fstat(descriptor)
            self._held = (status.st_dev, status.st_ino), descriptor
            _descriptors.setdefault(self._held[0], {})[descriptor] = True
        return _try_lock(descriptor, fcntl.LOCK_EX, _CLAIM_BYTE)

    def _await_last_write(self, settings: DiskSettings) -> None:
        """As when a job is deleted and applied again, while its old pods are still writing."""
        assert self._held is not None
        holder, descriptor = _read_owner(settings.path), self._held[1]
        if holder is None or holder.owner == settings.owner:
            return
        deadline = None
        while not _try_lock(descriptor, fcntl.LOCK_EX, _LAST_WRITE_BYTE):
            if deadline is None:
                deadline = time.monotonic() + _LONGEST_WAIT
                tell(f"waiting for {printable(holder.description)} to write its last save to {settings.path}")
            if time.monotonic() > deadline:
                raise _in_use(settings.path, holder)
            time.sleep(0.1)
        _try_lock(descriptor, fcntl.LOCK_UN, _LAST_WRITE_BYTE)


def _try_lock(descriptor: int, kind: int, byte: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        if error.errno not in _NO_LOCKS:
            raise
    return True


@contextlib.contextmanager
def last_write(path: str) -> Iterator[None]:
    """For the exit program. Meanwhile no other job claims the folder. If that is unusable, the write says why."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = stack.enter_context(opened(os.path.join(path, LOCK_FILE), os.O_RDONLY))
            _try_lock(descriptor, fcntl.LOCK_SH, _LAST_WRITE_BYTE)
        yield


def check_claim(settings: DiskSettings, token: str | None = None) -> None:
    """Raises if the folder has another owner now or, given the claim's token, is not the folder that was claimed."""
    with explained("keep checkpoints in", settings.path):
        found = _read_owner(settings.path)
    if token is not None and (found is None or found.token != token):
        other = f", or {printable(found.description)} uses it too" if found and found.owner != settings.owner else ""
        raise CheckpointError(
            f"gradkeel: {settings.path} on {os.uname().nodename} is not the folder that the first rank sees{other}. "
            "`path` must be shared by all ranks, as a ReadWriteMany volume is, and by no other job"
        )
    if found is None:
        raise CheckpointError(
            f"gradkeel: cannot keep checkpoints in {settings.path}: its {OWNER_FILE} has been removed or altered "
            "while the job ran"
        )
    if found.owner != settings.owner:
        raise _in_use(settings.path, found)


def _read_owner(path: str) -> _Owner | None:
    if OWNER_FILE not in names_in(path):
        return None
    try:
        fields = json.loads(read_small(os.path.join(path, OWNER_FILE), _LARGEST_OWNER_FILE))
        return _Owner(*(str(fields[name]) for name in _Owner._fields))
    except (FileNotFoundError, NotAFile, ValueError, KeyError, TypeError, RecursionError):
        return None


def _in_use(path: str, holder: _Owner | None) -> CheckpointError:
    who = f" ({printable(holder.description)})" if holder else ""
    return CheckpointError(
        f"gradkeel: {path} is in use by another job or Checkpointer{who}. Give each one a `path` of its own"
    )
