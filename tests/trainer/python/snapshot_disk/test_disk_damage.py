"""Reading saves on disk that are damaged."""

import errno
import json
import os
import random
import shutil
import zlib
from pathlib import Path

import pytest
from disk_saves import (
    before_each_system_call,
    bytes_of,
    folder,
    save_at,
    steps_with_folders,
    verified_steps,
    write,
    write_save,
)

from gradkeel._snapshots import disk
from gradkeel._snapshots.parts import CheckpointError


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def replace_with_a_pipe(file):
    file.unlink()
    os.mkfifo(file)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda file: os.truncate(file, 299), "is truncated: it has 299 bytes, and was saved with 300"),
        (lambda file: os.truncate(file, 0), "is truncated: it has 0 bytes"),
        (lambda file: os.truncate(file, 301), "has been altered: it has 301 bytes"),
        (flip_a_bit, "has been altered: its checksum"),
        (lambda file: shutil.copy(file.with_name("rank-00000.safetensors"), file), "has been altered: its checksum"),
        (replace_with_a_pipe, "is not a regular file"),
    ],
    ids=["missing", "truncated", "empty", "longer", "one-bit", "another-ranks", "pipe"],
)
def test_a_damaged_part_is_named(settings, damage, cause):
    write_save(settings, 1)
    file = folder(settings, 1) / "rank-00001.safetensors"
    damage(file)
    (stored,) = disk.list_saves(settings.path)
    stored.verify(0)
    for function in stored.verify, stored.open:
        with pytest.raises(disk.Damaged, match=f"^gradkeel: {file} {cause}"):
            function(1)


def test_a_part_is_read_once_for_its_checksum(settings, monkeypatch):
    write_save(settings, 1)
    (stored,) = disk.list_saves(settings.path)
    stored.verify(0)
    monkeypatch.delattr(os, "readv")
    assert stored.open(0)[:] == bytes_of(1, 0)
    assert stored.open(1, verified=True)[:] == bytes_of(1, 1)


@pytest.mark.parametrize(("number", "cause"), [(errno.EIO, "Input/output error"), (errno.EACCES, "permission denied")])
def test_an_error_that_may_pass_is_not_taken_for_damage(settings, number, cause):
    write_save(settings, 1)
    (stored,) = disk.list_saves(settings.path)

    def fail(_, name, __):
        if name == "open":
            raise OSError(number, os.strerror(number))

    for function in lambda: stored.verify(0), lambda: stored.open(0), lambda: disk.list_saves(settings.path):
        with (
            pytest.raises(CheckpointError, match=f"^gradkeel: cannot read {stored.folder}/.*: {cause}") as raised,
            before_each_system_call(fail),
        ):
            function()
        assert not isinstance(raised.value, disk.Damaged)


def test_a_rank_that_the_save_lacks_is_no_damage(settings):
    write_save(settings, 1)
    for rank in -1, 2:
        with pytest.raises(CheckpointError, match=f"was saved by 2 ranks, and has no rank {rank}$") as raised:
            disk.list_saves(settings.path)[0].open(rank)
        assert not isinstance(raised.value, disk.Damaged)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: os.truncate(file, 50), "truncated or altered"),
        (lambda file: file.write_text(file.read_text().replace("300", "301")), "its checksum does not match"),
        (lambda file: file.write_text("[" * 100_000), "not a JSON object"),
        (lambda file: file.write_text('{"version": ' + "9" * 100_000 + "}"), "not a JSON object"),
        (lambda file: os.truncate(file, 1 << 40), "larger than 16.0 MiB"),
        (lambda file: shutil.copy(file.parent.with_name(str(save_at(1))) / file.name, file), "another save"),
        (replace_with_a_pipe, "not a regular file"),
    ],
    ids=["truncated", "altered", "deep", "long-number", "huge", "another-saves", "pipe"],
)
def test_a_damaged_manifest_is_listed_with_the_cause_and_never_pruned(settings, damage, cause):
    write_save(settings, 1, 2)
    file = folder(settings, 2) / "manifest.json"
    damage(file)
    damaged, good = disk.list_saves(settings.path)
    assert (damaged.save, good.damage) == (save_at(2), None)
    assert damaged.damage.startswith(f"{file} is damaged: ")
    assert not disk.is_complete(settings.path, save_at(2))
    with pytest.raises(disk.Damaged, match=cause):
        damaged.open(0)

    write_save(settings, 3)
    assert steps_with_folders(settings) == [1, 2, 3]
    write_save(settings, 4, 5)
    assert steps_with_folders(settings) == [2, 4, 5]
    file.unlink()  # a sparse terabyte, for one


def test_a_save_that_is_set_aside_is_neither_listed_nor_counted_nor_pruned(settings):
    write_save(settings, 1)
    for suffix in ".damaged", ".damaged-2":
        write_save(settings, 2)
        assert disk.set_aside(disk.list_saves(settings.path)[0]) == f"{folder(settings, 2)}{suffix}"
    write_save(settings, 3)
    assert verified_steps(settings.path) == [3, 1]
    write_save(settings, 4, 5)
    assert len(os.listdir(f"{folder(settings, 2)}.damaged")) == 5


def test_a_later_version_is_refused_and_never_pruned(settings):
    write_save(settings, 1, 2)
    file = folder(settings, 1) / "manifest.json"
    file.write_text('{"version": 2, "everything else": "has changed"}')
    with pytest.raises(CheckpointError, match=f"^gradkeel: {file} was written by a later version .* 2, ") as raised:
        disk.list_saves(settings.path)
    assert not isinstance(raised.value, disk.Damaged)
    write_save(settings, 3, 4)
    disk.finish_saves(settings)
    assert steps_with_folders(settings) == [1, 3, 4]


def mutated_bytes(generator, data):
    start = generator.randrange(len(data))
    inserted = generator.choice([b"", generator.randbytes(1), b"7", b'"', b"-", b"e9", b"\x1b[2J", data[start:][:20]])
    return data[:start] + inserted + data[start + generator.choice([0, 1, 1, 5, len(data)]) :]


def mutated_fields(generator, data):
    """With a checksum that matches, so that the checks behind it are reached."""
    fields = json.loads(data)
    del fields["checksum"]
    within = generator.choice([fields, fields, fields["parts"], fields["parts"][1]])
    key = generator.choice(list(within) if isinstance(within, dict) else [0, 1])
    values = [
        None,
        True,
        -1,
        0,
        1,
        2,
        1.0,
        10**19,
        float("nan"),
        "",
        "../x",
        "\x1b[2J",
        "\ud800",
        "0" * 8,
        [],
        [[]],
        {},
    ]
    within[key] = generator.choice(values)
    if generator.random() < 0.2:
        del within[key]
    checksum = zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    return json.dumps({**fields, "checksum": f"{checksum:08x}"}).encode()


@pytest.mark.parametrize("mutate", [mutated_bytes, mutated_fields])
def test_a_mutated_manifest_gives_the_right_bytes_or_a_clear_error(settings, mutate):
    write_save(settings, 1)
    file = folder(settings, 1) / "manifest.json"
    original, generator, errors = file.read_bytes(), random.Random(14), []
    for _ in range(1500):
        file.unlink()
        file.write_bytes(mutate(generator, original))
        try:
            assert verified_steps(settings.path) == [1]
        except CheckpointError as error:
            errors.append(error)
    assert len(errors) > 1000
    for error in errors:
        assert str(error).startswith(f"gradkeel: {file.parent}/")
        assert str(error).isprintable()
        assert isinstance(error, disk.Damaged) or "later version" in str(error)


def test_a_damaged_receipt_completes_nothing_and_is_written_again(settings):
    write(settings, 1, 0)
    flip_a_bit(folder(settings, 1) / "rank-00000.receipt")
    write(settings, 1, 1)
    assert verified_steps(settings.path) == []
    write(settings, 1, 0)
    assert verified_steps(settings.path) == [1]
