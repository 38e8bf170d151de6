"""Small files that appear whole or not at all, and file system errors put into words. For any thread."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator

from .parts import CheckpointError, describe_bytes

FULL = (errno.ENOSPC, errno.EDQUOT)
GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives the second for a file that another machine has removed

_TEMPORARY = re.compile(r"(.+)\.[0-9a-f]{16}\.tmp")


class NotAFile(OSError):
    """Something else has the file's name: a folder, a pipe or a device."""


def temporary_for(path: str) -> str:
    """Random, because processes of different pods have the same ids."""
    return f"{path}.{os.urandom(8).hex()}.tmp"


def final_name(name: str) -> str:
    """The name that a temporary file is to get. Any other name is returned as it is."""
    match = _TEMPORARY.fullmatch(name)
    return match[1] if match else name


def names_in(folder: str) -> list[str]:
    """Empty for a missing folder. Listing also makes an NFS client forget that a name was missing a moment ago."""
    try:
        return os.listdir(folder)
    except OSError as error:
        if error.errno in GONE:
            return []
        raise


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def opened_to_read(path: str) -> Iterator[tuple[int, os.stat_result]]:
    """A descriptor and the file's status. NFS fetches that afresh at `open`, whereas `stat` may answer from a cache."""
    with opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:  # or a pipe would block
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise NotAFile(errno.EINVAL, "not a regular file", path)
        yield descriptor, status


def read_small(path: str, largest: int) -> bytes:
    """Raises ValueError for a larger file."""
    with opened_to_read(path) as (descriptor, status), open(descriptor, "rb", closefd=False) as file:
        if status.st_size > largest:
            raise ValueError(f"it is larger than {describe_bytes(largest)}")
        return file.read(status.st_size)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


@contextlib.contextmanager
def replacing(path: str) -> Iterator[int]:
    """A descriptor of a temporary file. It is synced and renamed to `path`, or removed if the block raises."""
    temporary = temporary_for(path)
    try:
        with opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            yield descriptor
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def write_small(path: str, data: bytes) -> None:
    with replacing(path) as descriptor:
        write_all(descriptor, data)


def sync_folder(folder: str) -> None:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # SMB and some FUSE file systems cannot
                raise


def printable(text: str) -> str:
    """For text from a file, which must not steer a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def failure(action: str, path: str, error: OSError, needed: int = 0) -> CheckpointError:
    """The error for "cannot `action` `path`". `needed` is the size of what was being written, if that is known."""
    cause = {
        errno.ENOSPC: "the disk is full",
        errno.EDQUOT: "the disk quota is used up",
        errno.EROFS: "the file system is read-only",
        errno.EACCES: f"permission denied to user {os.geteuid()}",
        errno.ENOTDIR: "it, or something above it, is not a folder",
        errno.EEXIST: "it is not a folder",
        errno.EFBIG: "the file is larger than the file system or `ulimit -f` allows",
    }.get(error.errno or 0, error.strerror or str(error))
    sizes = [f"{describe_bytes(needed)} needed"] if needed and error.errno in (*FULL, errno.EFBIG) else []
    if error.errno == errno.ENOSPC:
        with contextlib.suppress(OSError):
            space = os.statvfs(_nearest_folder(path))
            sizes.append(f"{describe_bytes(space.f_bavail * space.f_frsize)} free")
            if space.f_files and not space.f_favail:
                sizes.append("no inodes free")
    return CheckpointError(f"gradkeel: cannot {action} {path}: {cause}" + (f" ({', '.join(sizes)})" if sizes else ""))


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns an OSError into a CheckpointError."""
    try:
        yield
    except OSError as error:
        raise failure(action, path, error) from error


def _nearest_folder(path: str) -> str:
    path = os.path.abspath(path)
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
