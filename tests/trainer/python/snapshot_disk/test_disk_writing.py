"""Writing, completing and pruning saves on disk."""

import itertools
import json
import os
import zlib
from pathlib import Path

import pytest
from disk_saves import (
    bytes_of,
    folder,
    make_old,
    save_at,
    steps_with_folders,
    temporary_files,
    verified_steps,
    write,
    write_save,
)

from gradkeel._snapshots import disk

# Writing


def test_a_save_is_complete_once_its_last_part_is_written(settings):
    assert write(settings, 5, 1)
    assert not disk.is_complete(settings.path, save_at(5))
    assert disk.list_saves(settings.path) == []

    assert write(settings, 5, 0)
    assert disk.is_complete(settings.path, save_at(5))
    (stored,) = disk.list_saves(settings.path)
    assert (stored.save, stored.folder, stored.ranks, stored.damage) == (save_at(5), str(folder(settings, 5)), 2, None)
    assert (folder(settings, 5) / "rank-00001.safetensors").read_bytes() == bytes_of(5, 1)


def test_the_manifest_is_as_documented(settings):
    write_save(settings, 5)
    manifest = json.loads((folder(settings, 5) / "manifest.json").read_text())
    checksum = manifest.pop("checksum")
    assert manifest == {
        "format": "gradkeel-checkpoint",
        "version": 1,
        "save": "step-000000005-5-0123abcd",
        "step": 5,
        "ranks": 2,
        "parts": [{"bytes": 300, "crc32": f"{zlib.crc32(bytes_of(5, rank)):08x}"} for rank in range(2)],
    }
    assert int(checksum, 16) == zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def test_a_large_part_survives_short_writes_and_leaves_the_page_cache_as_it_goes(settings, monkeypatch):
    monkeypatch.setattr(disk, "_WRITE_SIZE", 1000)
    monkeypatch.setattr(disk, "_LARGEST_CACHED", 4000)
    real_write, dropped_at = os.write, []
    monkeypatch.setattr(os, "write", lambda descriptor, data: real_write(descriptor, data[:333]))
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, *_: dropped_at.append(os.fstat(descriptor).st_size))
    assert write(settings, 1, 0, size=10_001, ranks=1)
    assert disk.list_saves(settings.path)[0].open(0)[:] == bytes_of(1, 0, 10_001)
    assert dropped_at == [4000, 8000, 10_001]


@pytest.mark.parametrize("question", range(4), ids=["at-once", "second", "third", "after-the-last-byte"])
def test_a_stopped_write_leaves_nothing(settings, monkeypatch, question):
    monkeypatch.setattr(disk, "_WRITE_SIZE", 100)
    asked = itertools.count()
    assert not write(settings, 1, 0, should_stop=lambda: next(asked) == question)
    assert os.listdir(folder(settings, 1)) == []


def test_a_part_that_is_there_is_not_written_again_unless_it_is_truncated(settings):
    write(settings, 1, 0)
    file = folder(settings, 1) / "rank-00000.safetensors"
    inode = file.stat().st_ino
    assert write(settings, 1, 0)
    assert file.stat().st_ino == inode

    os.truncate(file, 10)
    write_save(settings, 1)
    assert verified_steps(settings.path) == [1]


def test_a_mapping_is_private(settings):
    write_save(settings, 1)
    disk.list_saves(settings.path)[0].open(0)[:4] = b"mine"
    assert verified_steps(settings.path) == [1]


def test_finish_saves_completes_a_save_that_lacks_only_its_manifest(settings):
    write_save(settings, 1, 2)
    write(settings, 3, 0)
    (folder(settings, 2) / "manifest.json").unlink()
    assert verified_steps(settings.path) == [1]
    disk.finish_saves(settings)
    assert verified_steps(settings.path) == [2, 1]


# Pruning


@pytest.mark.parametrize(("keep", "left"), [(1, [4]), (2, [3, 4]), (3, [2, 3, 4])])
def test_the_newest_saves_are_kept(claimed, keep, left):
    settings = claimed(keep=keep)
    write_save(settings, 1, 2, 3, 4)
    assert steps_with_folders(settings) == left


def test_an_incomplete_save_goes_once_a_newer_one_is_complete(settings):
    for step in 1, 3:
        write(settings, step, 0)
    write_save(settings, 2)
    assert steps_with_folders(settings) == [2, 3]


def test_what_has_been_abandoned_for_an_hour_goes(settings):
    write_save(settings, 1)
    for step in 2, 3:
        write(settings, step, 0)
    suffix = ".0123456789abcdef.tmp"
    in_use = folder(settings, 3) / f"rank-00001.safetensors{suffix}"
    stale = [
        folder(settings, 3) / f"rank-00000.safetensors{suffix}",
        Path(settings.path, f"gradkeel-owner.json{suffix}"),
    ]
    for each in in_use, *stale, folder(settings, 1) / f"manifest.json{suffix}":
        each.touch()
    make_old(*stale, folder(settings, 2), *folder(settings, 2).iterdir())
    disk.finish_saves(settings)
    assert steps_with_folders(settings) == [1, 3]
    assert temporary_files(settings.path) == [in_use]


def test_a_save_older_than_those_kept_is_reported_as_not_there(settings):
    write_save(settings, 8, 9)
    write(settings, 1, 0)
    assert not write(settings, 1, 1)
    assert verified_steps(settings.path) == [9, 8]


def test_a_save_with_a_missing_file_does_not_displace_a_good_one(settings):
    write_save(settings, 1, 2)
    (folder(settings, 2) / "rank-00001.safetensors").unlink()
    write_save(settings, 3)
    assert steps_with_folders(settings) == [1, 2, 3]
    write_save(settings, 4)
    assert steps_with_folders(settings) == [3, 4]


def test_nothing_of_the_users_is_touched(claimed):
    settings, elsewhere = claimed(keep=1), claimed("elsewhere")
    write_save(elsewhere, 2)
    write_save(settings, 1)
    folder(settings, 2).symlink_to(folder(elsewhere, 2))
    Path(settings.path, "step-7").mkdir()
    names = "notes.txt", "model.0123456789abcdef.tmp", "step-7/manifest.json", save_at(0), f"{save_at(1)}/notes.txt"
    theirs = [Path(settings.path, str(name)) for name in names]
    for each in theirs:
        each.write_text("mine")
    make_old(*theirs)
    write_save(settings, 3)
    disk.finish_saves(settings)
    assert [each.read_text() for each in theirs] == ["mine"] * len(theirs)
    assert os.listdir(folder(settings, 1)) == ["notes.txt"]
    assert verified_steps(settings.path) == [3, 2]
