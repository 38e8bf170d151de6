"""Writes saves to a folder, and removes old ones. The layout is in docs/checkpoint-format.md.

Called by a rank's writing thread and by the exit program, in any number of processes at once, which do not talk to
each other. These orders make a crash at any instant harmless:
- a part is durable before its receipt appears, and all receipts are before the manifest, which completes the save;
- a save is removed only once newer ones are durable, receipts first, so that nobody completes it again, and then its
  manifest, so that nobody reads it.
Only files with the names that this module gives are ever removed.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import time
import zlib
from collections.abc import Iterable
from typing import Callable

from . import disk_files as files
from .disk_claim import OWNER_FILE, Claim, check_claim
from .disk_manifest import LARGEST_RECEIPT, PartSummary, decode_receipt, encode_manifest, encode_receipt
from .disk_stored import (
    MANIFEST_FILE,
    Damaged,
    StoredSave,
    folder_of,
    has_save_as_new,
    is_complete,
    list_saves,
    part_file,
    read_save,
    saves_in,
)
from .parts import CheckpointError, DiskSettings, Part, Save

__all__ = [
    "Claim",
    "Damaged",
    "StoredSave",
    "check_claim",
    "finish_saves",
    "folder_of",
    "has_part",
    "has_save_as_new",
    "is_complete",
    "list_saves",
    "progress_of",
    "set_aside",
    "write_part",
]

_WRITE_SIZE = 8 << 20  # large, since the training thread must give up the GIL once for each call
_LARGEST_CACHED = 64 << 20  # the page cache is charged to the container, and dirty pages cannot be reclaimed

# After so many seconds without a write, nobody is taken to be working on an incomplete save or a temporary file.
_ABANDONED_AFTER = 3600.0
_ABANDONED_AFTER_IF_FULL = 60.0

_RECEIPT = re.compile(r"rank-[0-9]{5,}\.receipt")
_PART = re.compile(r"rank-[0-9]{5,}\.safetensors")


class _Stopped(Exception):
    pass


def write_part(part: Part, data: memoryview, should_stop: Callable[[], bool] = lambda: False) -> bool:
    """Writes the part unless it is there, and completes the save if no other part is missing.

    Returns whether the part is there: not if `should_stop` said so, or newer saves have displaced this one.
    `should_stop` is asked every few MiB, and once more after the last byte of `data` has been read.
    """
    settings = part.disk
    assert settings is not None
    check_claim(settings)
    folder = folder_of(settings.path, part.save)
    try:
        if not has_part(part):
            _write_making_room(settings, part, data, should_stop)
        completed = _commit(settings.path, part.save)
    except _Stopped:
        return False
    except OSError as error:
        # Whoever completes a save removes its temporary files, and the older saves that are incomplete.
        if error.errno in files.GONE and has_save_as_new(settings.path, part.save):
            return is_complete(settings.path, part.save)
        raise files.failure("write", os.path.join(folder, part_file(part.rank)), error, data.nbytes) from error
    if completed:
        _prune(settings)
    return has_part(part)


def has_part(part: Part) -> bool:
    """Whether the part is on disk, with its receipt."""
    assert part.disk is not None
    folder = folder_of(part.disk.path, part.save)
    with files.explained("read", folder):
        if part_file(part.rank) not in files.names_in(folder):
            return False
        receipt = _read_receipt(folder, part.save, part.rank)
        status = _status(os.path.join(folder, part_file(part.rank)))
        return receipt is not None and status is not None and status.st_size == receipt[1].size


def progress_of(path: str, save: Save, ranks: Iterable[int]) -> dict[str, int]:
    """Something that changes for as long as those ranks' parts are being written: the sizes of their temporary files,
    and 0 for each finished one."""
    folder, wanted = folder_of(path, save), set(map(part_file, ranks))
    with files.explained("read", folder):
        names = [name for name in files.names_in(folder) if files.final_name(name) in wanted]
        found = {name: None if name in wanted else _status(os.path.join(folder, name)) for name in names}
    return {name: status.st_size if status else 0 for name, status in found.items()}


def finish_saves(settings: DiskSettings) -> None:
    """Completes each save that lacks only its manifest, and prunes."""
    check_claim(settings)
    for save in saves_in(settings.path):
        folder = folder_of(settings.path, save)
        try:
            if MANIFEST_FILE not in files.names_in(folder):
                _commit(settings.path, save)
        except OSError as error:
            if error.errno not in (*files.GONE, errno.ENOTDIR):
                raise files.failure("write", os.path.join(folder, MANIFEST_FILE), error) from error
    _prune(settings)


def set_aside(stored: StoredSave) -> str:
    """Renames a damaged save, so that it is no longer listed, counted or pruned. Returns its new folder."""
    names = (f"{stored.folder}.damaged" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    target = next(name for name in names if not os.path.lexists(name))
    with files.explained("set aside", stored.folder), contextlib.suppress(FileNotFoundError):
        os.rename(stored.folder, target)
        files.sync_folder(os.path.dirname(stored.folder))
    return target


def _receipt_file(rank: int) -> str:
    return f"rank-{rank:05}.receipt"


def _write_making_room(settings: DiskSettings, part: Part, data: memoryview, should_stop: Callable[[], bool]) -> None:
    try:
        _write(settings, part, data, should_stop)
    except OSError as error:
        # What a crash has left could otherwise keep every later save from completing, and so from pruning it.
        if error.errno not in files.FULL or not _prune(settings, _ABANDONED_AFTER_IF_FULL, spared=part.save):
            raise
        _write(settings, part, data, should_stop)


def _write(settings: DiskSettings, part: Part, data: memoryview, should_stop: Callable[[], bool]) -> None:
    folder = folder_of(settings.path, part.save)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    crc32 = 0
    with files.replacing(os.path.join(folder, part_file(part.rank))) as descriptor, data.cast("B") as flat:
        for start in range(0, len(flat), _WRITE_SIZE):
            if should_stop():
                raise _Stopped
            end = min(start + _WRITE_SIZE, len(flat))
            with flat[start:end] as piece:
                crc32 = zlib.crc32(piece, crc32)
                files.write_all(descriptor, piece)
            if end % _LARGEST_CACHED == 0 or end == len(flat):
                os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if should_stop():
            raise _Stopped
        check_claim(settings)  # a large write takes minutes
    files.sync_folder(folder)
    receipt = encode_receipt(part.save, part.rank, part.ranks, PartSummary(data.nbytes, crc32))
    files.write_small(os.path.join(folder, _receipt_file(part.rank)), receipt)
    files.sync_folder(folder)


def _read_receipt(folder: str, save: Save, rank: int) -> tuple[int, PartSummary] | None:
    try:
        return decode_receipt(files.read_small(os.path.join(folder, _receipt_file(rank)), LARGEST_RECEIPT), save, rank)
    except (ValueError, files.NotAFile):
        return None
    except OSError as error:
        if error.errno in files.GONE:
            return None
        raise


def _commit(path: str, save: Save) -> bool:
    """Writes the manifest if all receipts are there. Returns whether the save is complete."""
    if is_complete(path, save):
        return True
    folder = folder_of(path, save)
    names = set(files.names_in(folder))
    first = _read_receipt(folder, save, 0) if _receipt_file(0) in names else None
    if first is None or not all({_receipt_file(rank), part_file(rank)} <= names for rank in range(first[0])):
        return False
    parts = []
    for rank in range(first[0]):
        receipt = _read_receipt(folder, save, rank)
        if receipt is None or receipt[0] != first[0]:
            return False
        parts.append(receipt[1])
    files.write_small(os.path.join(folder, MANIFEST_FILE), encode_manifest(save, parts))
    files.sync_folder(folder)
    files.sync_folder(path)
    return True


def _prune(settings: DiskSettings, abandoned_after: float = _ABANDONED_AFTER, spared: Save | None = None) -> bool:
    """Returns whether it removed anything. A save whose manifest this release cannot read is left alone."""
    kept: list[str] = []
    old: list[str] = []
    temporary: list[str] = []
    with files.explained("remove old saves from", settings.path):
        for save in saves_in(settings.path):
            folder = folder_of(settings.path, save)
            if os.path.islink(folder) or not os.path.isdir(folder):
                continue
            try:
                stored = read_save(settings.path, save)
                if stored is None:
                    names = _own_names(folder)
                    if save != spared and (kept or _is_idle([folder, *_paths(folder, names)], abandoned_after)):
                        old.append(folder)
                    else:
                        temporary += [each for each in _temporary(folder, names) if _is_idle([each], abandoned_after)]
                elif stored.damage is None and len(kept) >= max(settings.keep, 1):
                    old.append(folder)
                elif stored.has_all_parts():
                    kept.append(folder)
                    temporary += _temporary(folder, _own_names(folder))
            except CheckpointError:
                continue
        owners = [name for name in files.names_in(settings.path) if files.final_name(name) == OWNER_FILE]
        temporary += [each for each in _temporary(settings.path, owners) if _is_idle([each], abandoned_after)]

        if old:  # the process that has completed a kept save may have died before it synced it
            for folder in [*kept, settings.path]:
                _unless_gone(files.sync_folder, folder)
        for folder in reversed(old):
            _remove_save(folder)
        for each in temporary:
            _unless_gone(os.unlink, each)
    return bool(old or temporary)


def _remove_save(folder: str) -> None:
    names = sorted(_own_names(folder), key=lambda name: (not _RECEIPT.fullmatch(name), name != MANIFEST_FILE))
    for name in names:
        _unless_gone(os.unlink, os.path.join(folder, name))
        if name == MANIFEST_FILE:
            _unless_gone(files.sync_folder, folder)
    try:
        _unless_gone(os.rmdir, folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # the user's files, or those that NFS keeps for a reader
            raise


def _own_names(folder: str) -> list[str]:
    finals = {name: files.final_name(name) for name in files.names_in(folder)}
    return [
        name
        for name, final in finals.items()
        if final == MANIFEST_FILE or _RECEIPT.fullmatch(final) or _PART.fullmatch(final)
    ]


def _paths(folder: str, names: Iterable[str]) -> list[str]:
    return [os.path.join(folder, name) for name in names]


def _temporary(folder: str, names: Iterable[str]) -> list[str]:
    return _paths(folder, (name for name in names if files.final_name(name) != name))


def _is_idle(paths: Iterable[str], seconds: float) -> bool:
    since = time.time() - seconds
    return all((status := _status(path)) is not None and status.st_mtime < since for path in paths)


def _status(path: str) -> os.stat_result | None:
    try:
        with files.opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:  # `stat` may answer from NFS's cache
            return os.fstat(descriptor)
    except OSError as error:
        if error.errno in files.GONE:
            return None
        raise


def _unless_gone(action: Callable[[str], None], path: str) -> None:
    try:
        action(path)
    except OSError as error:
        if error.errno not in files.GONE:
            raise
