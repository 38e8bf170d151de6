"""Finds and reads the saves in a folder. It changes nothing there, so it needs no claim. For any thread."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import zlib
from collections.abc import Iterator, Sequence

from .disk_files import GONE, NotAFile, explained, failure, names_in, opened_to_read, read_small
from .disk_manifest import LARGEST_MANIFEST, VERSION, LaterVersion, PartSummary, decode_manifest
from .parts import CheckpointError, Save

MANIFEST_FILE = "manifest.json"

_READ_SIZE = 1 << 20


class Damaged(CheckpointError):
    """A file of a save is missing, truncated or altered. Trying again will not help."""


def folder_of(path: str, save: Save) -> str:
    return os.path.join(path, str(save))


def part_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


class StoredSave:
    """A save that has a manifest. If that is damaged, `damage` says how and `ranks` is 0."""

    def __init__(self, save: Save, folder: str, parts: Sequence[PartSummary], damage: str | None = None) -> None:
        self.save = save
        self.folder = folder
        self.ranks = len(parts)
        self.damage = damage
        self._parts = parts
        self._verified: set[int] = set()

    def verify(self, rank: int) -> None:
        """Reads the whole part, and raises Damaged unless it is as it was written."""
        with self._opened(rank) as descriptor:
            self._verify(rank, descriptor)

    def open(self, rank: int, *, verified: bool = False) -> mmap.mmap:
        """A private, writable mapping of the part. It verifies the part first, unless this object has done so or
        `verified` says that another rank has."""
        with self._opened(rank) as descriptor:
            if not verified and rank not in self._verified:
                self._verify(rank, descriptor)
            return mmap.mmap(descriptor, self._parts[rank].size, access=mmap.ACCESS_COPY)

    def has_all_parts(self) -> bool:
        """Whether each is there with the right size. Reads none."""
        try:
            for rank in range(self.ranks):
                with self._opened(rank):
                    pass
        except Damaged:
            return False
        return self.damage is None

    @contextlib.contextmanager
    def _opened(self, rank: int) -> Iterator[int]:
        if self.damage:
            raise Damaged(f"gradkeel: {self.damage}")
        if not 0 <= rank < self.ranks:
            raise CheckpointError(f"gradkeel: {self.folder} was saved by {self.ranks} ranks, and has no rank {rank}")
        path, size = os.path.join(self.folder, part_file(rank)), self._parts[rank].size
        try:
            with opened_to_read(path) as (descriptor, status):
                if status.st_size != size or not size:
                    how = "has been altered" if status.st_size > size else "is truncated"
                    raise Damaged(f"gradkeel: {path} {how}: it has {status.st_size} bytes, and was saved with {size}")
                yield descriptor
        except FileNotFoundError:
            raise Damaged(f"gradkeel: {path} is missing") from None
        except NotAFile:
            raise Damaged(f"gradkeel: {path} is not a regular file") from None
        except OSError as error:
            raise failure("read", path, error) from error

    def _verify(self, rank: int, descriptor: int) -> None:
        # Read, not mapped: a disk's error in a mapping is a SIGBUS.
        crc32, buffer = 0, memoryview(bytearray(_READ_SIZE))
        while count := os.readv(descriptor, [buffer]):
            crc32 = zlib.crc32(buffer[:count], crc32)
        if crc32 != self._parts[rank].crc32:
            self._verified.discard(rank)
            path = os.path.join(self.folder, part_file(rank))
            raise Damaged(f"gradkeel: {path} has been altered: its checksum does not match the manifest's")
        self._verified.add(rank)


def saves_in(path: str) -> list[Save]:
    """Those that have a folder, complete or not, newest first."""
    with explained("read", path):
        names = names_in(path)
    saves = []
    for name in names:
        with contextlib.suppress(ValueError):
            saves.append(Save.parse(name))
    return sorted(saves, reverse=True)


def read_save(path: str, save: Save) -> StoredSave | None:
    """None if it has no manifest. Raises if that is of a later version, or cannot be read at the moment."""
    folder = folder_of(path, save)
    manifest = os.path.join(folder, MANIFEST_FILE)
    try:
        if MANIFEST_FILE not in names_in(folder):
            return None
        return StoredSave(save, folder, decode_manifest(read_small(manifest, LARGEST_MANIFEST), save))
    except LaterVersion as later:
        raise CheckpointError(
            f"gradkeel: {manifest} was written by a later version of gradkeel: its format is version {later}, and this "
            f"release reads version {VERSION}. Upgrade gradkeel, or use another `path`"
        ) from None
    except ValueError as error:
        return StoredSave(save, folder, [], f"{manifest} is damaged: {error}")
    except NotAFile:
        return StoredSave(save, folder, [], f"{manifest} is damaged: it is not a regular file")
    except OSError as error:
        if error.errno in (*GONE, errno.ENOTDIR):  # pruned meanwhile, or somebody's file with a save's name
            return None
        raise failure("read", manifest, error) from error


def list_saves(path: str) -> list[StoredSave]:
    """The saves that have a manifest, sound or damaged, newest first."""
    return [stored for save in saves_in(path) if (stored := read_save(path, save))]


def is_complete(path: str, save: Save) -> bool:
    stored = read_save(path, save)
    return stored is not None and stored.damage is None


def has_save_as_new(path: str, save: Save) -> bool:
    """Whether that save or a newer one is complete, with all its files."""
    found = (read_save(path, each) for each in saves_in(path) if each >= save)
    return any(stored and stored.has_all_parts() for stored in found)
