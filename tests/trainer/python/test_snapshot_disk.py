"""Saves on disk: writing, completing, pruning, reading and claiming. A part is just bytes here, so no PyTorch runs."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import textwrap
import time
import zlib
from pathlib import Path
from unittest import mock

import pytest

from gradkeel._snapshots import disk
from gradkeel._snapshots.parts import CheckpointError, DiskSettings, Part, Save
from support import jobs

RANKS = 2
CLAIM_FILES = {"gradkeel.lock", "gradkeel-owner.json"}
SYSTEM_CALLS = "open close write fsync fdatasync posix_fadvise replace rename unlink mkdir rmdir listdir fstat".split()  # noqa: SIM905


def save_at(step):
    return Save(step, step, "0123abcd")


def bytes_of(step, rank, size=300):
    return random.Random(f"{step} {rank}").randbytes(size)


def write(settings, step, rank, size=300, ranks=RANKS, **options):
    part = Part("main", save_at(step), rank, ranks, size, settings)
    return disk.write_part(part, memoryview(bytes_of(step, rank, size)), **options)


def write_save(settings, *steps):
    for step, rank in itertools.product(steps, range(RANKS)):
        write(settings, step, rank)


def folder(settings, step):
    return Path(settings.path, str(save_at(step)))


def steps_with_folders(settings):
    return sorted(Save.parse(name).step for name in os.listdir(settings.path) if name not in CLAIM_FILES)


def verified_steps(path):
    """Newest first. Every listed save must hold exactly what was written."""
    saves = disk.list_saves(str(path))
    for stored, rank in itertools.product(saves, range(RANKS)):
        assert stored.open(rank)[:] == bytes_of(stored.save.step, rank)
    return [stored.save.step for stored in saves]


def temporary_files(path):
    return list(Path(path).rglob("*.tmp"))


def make_old(*paths, seconds=7200):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture
def claimed(tmp_path):
    claims = []

    def claim(name="saves", keep=2, owner="ours"):
        settings = DiskSettings(str(tmp_path / name), keep, owner)
        claims.append(disk.Claim(settings, f"job {owner} on this host"))
        return settings

    yield claim
    for each in claims:
        each.release()


@pytest.fixture
def settings(claimed):
    return claimed()


@contextlib.contextmanager
def before_each_system_call(hook):
    """Calls hook(number, name, arguments). The hook's own calls do not count."""
    numbers, inside = itertools.count(), False

    def wrap(name, real):
        def call(*arguments, **options):
            nonlocal inside
            if not inside:
                inside = True
                try:
                    hook(next(numbers), name, arguments)
                finally:
                    inside = False
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in SYSTEM_CALLS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


@pytest.fixture
def no_syncs(monkeypatch):
    """For the tests that write thousands of files. The order of the syncs has a test of its own."""
    for name in "fsync", "fdatasync":
        monkeypatch.setattr(os, name, lambda descriptor: None)


def python(program, *arguments, prefix=(), **options):
    preamble = "import os, sys; from gradkeel._snapshots import disk; from gradkeel._snapshots.parts import *\n"
    command = [*prefix, sys.executable, "-c", preamble + textwrap.dedent(program), *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(jobs.ROOT / "trainer/python")}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, **options
    )


def lines_of(process):
    output, _ = process.communicate(timeout=jobs.TIMEOUT)
    assert process.returncode == 0, output
    return output.splitlines()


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


# Crashes, errors and other processes, at every system call


def before_a_save(claimed, name):
    """Step 3 will displace the only complete save and an incomplete one."""
    settings = claimed(name, keep=1)
    write_save(settings, 1)
    write(settings, 2, 0)
    return settings


def assert_recovers(settings, where):
    assert verified_steps(settings.path) in ([1], [3, 1], [3]), where
    disk.finish_saves(settings)
    assert verified_steps(settings.path) in ([1], [3]), where
    write_save(settings, 3)
    disk.finish_saves(settings)
    assert (verified_steps(settings.path), steps_with_folders(settings)) == ([3], [3]), where
    assert temporary_files(settings.path) == [], where


def test_a_crash_at_any_system_call_leaves_a_verified_save(claimed, tmp_path, no_syncs):
    settings, crashes = before_a_save(claimed, "saves"), []

    def copy_what_a_crash_would_leave(number, name, _):
        crashes.append(shutil.copytree(settings.path, tmp_path / f"{number}-{name}"))

    with before_each_system_call(copy_what_a_crash_would_leave):
        write_save(settings, 3)
    assert {tuple(verified_steps(each)) for each in crashes} == {(1,), (3, 1), (3,)}
    for each in crashes:
        assert_recovers(settings._replace(path=str(each)), each.name)


def test_an_error_at_any_system_call_is_named_and_leaves_a_verified_save(claimed, no_syncs):
    for failing in itertools.count():
        settings, failed = before_a_save(claimed, str(failing)), []

        def fail(number, name, arguments, failing=failing, failed=failed):
            if number == failing:
                failed.append(name)
                if name == "close":  # which Linux does whatever it returns
                    os.close(*arguments)
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        message = None
        try:
            with before_each_system_call(fail):
                write_save(settings, 3)
        except CheckpointError as error:
            message = str(error)
        if not failed:
            break
        if message is None:  # pruning passes over a save that it cannot read
            assert verified_steps(settings.path)[0] == 3
        else:
            assert message.startswith("gradkeel: cannot ")
            assert settings.path in message
            assert message.endswith("Input/output error")
        assert temporary_files(settings.path) == []
        assert_recovers(settings, (failing, failed))
    assert failing > 100


@pytest.mark.parametrize("other_step", [3, 4], ids=["the-same-save", "a-newer-save"])
def test_another_process_may_write_complete_and_prune_at_any_system_call(claimed, no_syncs, other_step):
    for instant in itertools.count():
        settings, ran = before_a_save(claimed, str(instant)), []

        def other_process(number, *_, instant=instant, settings=settings, ran=ran):
            if number == instant:
                write_save(settings, other_step)
                ran.append(True)

        with before_each_system_call(other_process):
            there = [write(settings, 3, rank) for rank in range(RANKS)]
        if not ran:
            break
        assert there == [True, True] or other_step == 4, instant
        assert verified_steps(settings.path) == [other_step], instant
        assert temporary_files(settings.path) == [], instant
    assert instant > 100


def test_a_power_cut_cannot_keep_a_later_change_and_lose_an_earlier_one(claimed):
    """A file's bytes are durable once it is synced, and a name once its folder is."""
    settings = before_a_save(claimed, "saves")
    unsynced, seen = set(), []

    def check(_, name, arguments):
        path = os.readlink(f"/proc/self/fd/{arguments[0]}") if isinstance(arguments[0], int) else arguments[0]
        if name == "write":
            unsynced.add(path)
        elif name == "fsync":
            unsynced.discard(path)
        elif name == "mkdir" and not os.path.exists(path):
            unsynced.add(os.path.dirname(path))
        elif name == "replace":
            assert unsynced <= {settings.path}, arguments
            unsynced.add(os.path.dirname(path))
            seen.append(os.path.basename(arguments[1]))
        elif name == "unlink":
            assert not unsynced, path
            if path.endswith("manifest.json"):
                unsynced.add(os.path.dirname(path))
            if path.startswith(str(folder(settings, 1))):
                seen.append("remove " + path.rpartition(".")[2])

    with before_each_system_call(check):
        write_save(settings, 3)
    written = [f"rank-0000{rank}.{kind}" for rank in range(2) for kind in ("safetensors", "receipt")]
    removed = [f"remove {kind}" for kind in ("receipt", "receipt", "json", "safetensors", "safetensors")]
    assert seen == [*written, "manifest.json", *removed]


def test_processes_that_write_the_same_parts_at_once_do_not_get_in_each_others_way(settings):
    program = """
        import random
        settings, rank = DiskSettings(sys.argv[1], 2, "ours"), int(sys.argv[2])
        print(flush=True)
        sys.stdin.read()
        for step in range(30):
            data = random.Random(f"{step} {rank}").randbytes(300)
            disk.write_part(Part("main", Save(step, step, "0123abcd"), rank, 2, 300, settings), memoryview(data))
    """
    writers = [python(program, settings.path, rank) for rank in (0, 0, 1, 1)]
    for each in writers:
        each.stdout.readline()
    for each in writers:
        each.stdin.close()
        each.stdin = None
    for each in writers:
        lines_of(each)
    disk.finish_saves(settings)
    assert verified_steps(settings.path)[0] == 29
    assert temporary_files(settings.path) == []


# Disks that cannot be written

ON_A_SMALL_DISK = """
    import subprocess
    mount = sys.argv[1]
    subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", mount])
    settings = DiskSettings(mount + "/saves", 1, "ours")
    claim = disk.Claim(settings, "job")
    def attempt(function, *arguments):
        try:
            function(*arguments)
        except CheckpointError as error:
            print(error)
    def write(step, kib, ranks=1):
        part = Part("main", Save(step, step, "0123abcd"), 0, ranks, kib << 10, settings)
        attempt(disk.write_part, part, memoryview(bytes(part.size)))
    def show():
        saves = disk.list_saves(settings.path)
        for stored in saves:
            stored.verify(0)
        names = [name for _, _, names in os.walk(mount) for name in names]
        print([stored.save.step for stored in saves], [name for name in names if name.endswith(".tmp")])
"""


def on_a_small_disk(tmp_path, program):
    prefix = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*prefix, "mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this host allows no mount namespace")
    return lines_of(python(textwrap.dedent(ON_A_SMALL_DISK) + textwrap.dedent(program), tmp_path, prefix=prefix))


def test_a_full_disk_is_named_with_the_sizes_and_spoils_nothing(tmp_path):
    program = """
        write(1, 500)
        write(2, 600)
        show()
        space = os.statvfs(mount)
        print(space.f_bavail * space.f_frsize / 1024)
    """
    error, left, free = on_a_small_disk(tmp_path, program)
    file = tmp_path / "saves" / str(save_at(2)) / "rank-00000.safetensors"
    assert error == f"gradkeel: cannot write {file}: the disk is full (600.0 KiB needed, {free} KiB free)"
    assert left == "[1] []"


def test_what_a_crash_has_left_does_not_keep_the_disk_full(tmp_path):
    program = """
        import glob
        write(1, 400)
        write(3, 400, ranks=2)
        write(2, 400)
        for each in glob.glob(settings.path + "/step-000000003*/**", recursive=True):
            os.utime(each, (os.stat(each).st_mtime - 100,) * 2)
        write(2, 400)
        show()
    """
    while_it_may_be_in_use, afterwards = on_a_small_disk(tmp_path, program)
    assert "the disk is full" in while_it_may_be_in_use
    assert afterwards == "[2] []"


def test_a_read_only_disk_is_named_and_can_still_be_read(tmp_path):
    program = """
        write(1, 4)
        claim.release()
        subprocess.check_call(["mount", "-o", "remount,bind,ro", mount])
        write(2, 4)
        attempt(disk.Claim, settings, "job")
        attempt(disk.Claim, settings._replace(path=mount + "/new"), "job")
        attempt(disk.set_aside, disk.list_saves(settings.path)[0])
        show()
    """
    *errors, left = on_a_small_disk(tmp_path, program)
    actions = [
        f"write {tmp_path}/saves/{save_at(2)}/rank-00000.safetensors",
        f"keep checkpoints in {tmp_path}/saves",
        f"keep checkpoints in {tmp_path}/new",
        f"set aside {tmp_path}/saves/{save_at(1)}",
    ]
    assert errors == [f"gradkeel: cannot {action}: the file system is read-only" for action in actions]
    assert left == "[1] []"


@pytest.mark.parametrize("name", ["file", "file/below"])
def test_a_path_that_is_no_folder_is_named(claimed, tmp_path, name):
    (tmp_path / "file").touch()
    for function in claimed, lambda name: disk.list_saves(str(tmp_path / name)):
        with pytest.raises(CheckpointError, match=f"^gradkeel: cannot .* {tmp_path / name}: it.* is not a folder$"):
            function(name)


def test_a_missing_folder_has_no_saves_and_is_not_made(tmp_path):
    assert disk.list_saves(str(tmp_path / "missing")) == []
    assert os.listdir(tmp_path) == []


# Damage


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


# Claims


@contextlib.contextmanager
def claimed_by_a_process(path, owner, description, then=""):
    program = f"claim = disk.Claim(DiskSettings(sys.argv[1], 2, sys.argv[2]), sys.argv[3])\n{then}\n"
    with python(program + "print(flush=True); sys.stdin.read()", path, owner, description) as process:
        assert process.stdout.readline() == "\n"
        yield process


def another_process_can_claim(path):
    program = "disk.Claim(DiskSettings(sys.argv[1], 2, 'another'), 'another job')"
    process = python(program, path, stderr=subprocess.PIPE)
    _, errors = process.communicate(timeout=jobs.TIMEOUT)
    assert process.returncode == 0 or "is in use by" in errors, errors
    return process.returncode == 0


def test_a_second_job_is_refused_by_name_until_the_first_has_ended(claimed, tmp_path):
    path = tmp_path / "saves"
    with claimed_by_a_process(path, "theirs", "job team/first on node-1\x1b[2J") as first:
        with pytest.raises(CheckpointError) as raised:
            claimed()
        assert str(raised.value) == (
            f"gradkeel: {path} is in use by another job or Checkpointer (job team/first on node-1\\x1b[2J). "
            "Give each one a `path` of its own"
        )
        write_save(DiskSettings(str(path), 2, "theirs"), 1)
        first.kill()
    write_save(claimed(), 2)
    assert verified_steps(path) == [2, 1]


def test_a_new_job_waits_for_the_last_write_of_the_one_before(claimed, tmp_path, monkeypatch, capsys):
    path = tmp_path / "saves"
    exiting = "claim.release()\nfrom gradkeel._snapshots.disk_claim import last_write\n"
    exiting += "(writing := last_write(sys.argv[1])).__enter__()"
    with claimed_by_a_process(path, "theirs", "job first", then=exiting) as first:

        def meanwhile(_):
            write_save(DiskSettings(str(path), 2, "theirs"), 1)
            first.kill()
            first.wait()

        monkeypatch.setattr("gradkeel._snapshots.disk_claim.time", mock.Mock(monotonic=lambda: 0, sleep=meanwhile))
        claimed()
    assert "waiting for job first to write its last save" in capsys.readouterr().err
    assert verified_steps(path) == [1]


def test_the_lock_of_an_earlier_attempt_does_not_stop_the_same_job(claimed, tmp_path):
    with claimed_by_a_process(tmp_path / "saves", "ours", "on a lost node"):
        write_save(claimed(), 1)
    assert verified_steps(tmp_path / "saves") == [1]


def test_a_forked_child_does_not_keep_the_claim(claimed, tmp_path):
    fork = "os.fork() or (sys.stdin.read(), os._exit(0))"  # as a data loader's worker outlives a killed rank
    with claimed_by_a_process(tmp_path / "saves", "theirs", "first", then=fork) as first:
        first.kill()
        first.wait()
        claimed()


@pytest.mark.parametrize("locks", [True, False], ids=["one-process", "no-locks"])
def test_where_the_lock_cannot_help_the_earlier_claim_stops_writing(claimed, tmp_path, monkeypatch, locks):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    if not locks:
        monkeypatch.setattr(fcntl, "lockf", no_locks)
    earlier = claimed(owner="earlier")
    write_save(earlier, 1)
    later = claimed(owner="later")
    for function in lambda: write(earlier, 2, 0), lambda: disk.finish_saves(earlier):
        with pytest.raises(CheckpointError, match=r"in use by another job or Checkpointer \(job later on this host\)"):
            function()
    write_save(later, 3)
    assert steps_with_folders(later) == [1, 3]


def test_a_claim_that_is_lost_during_a_write_stops_it(settings, claimed):
    with pytest.raises(CheckpointError, match="in use by another job"):
        write(settings, 1, 0, should_stop=lambda: not claimed(owner="later"))
    assert os.listdir(folder(settings, 1)) == []


def test_the_lock_lasts_until_the_last_claim_of_a_process_is_released(tmp_path):
    settings = DiskSettings(str(tmp_path), 2, "ours")
    first, second = disk.Claim(settings, "first"), disk.Claim(settings, "second")
    first.release()
    first.release()
    assert not another_process_can_claim(tmp_path)
    second.release()
    write_save(settings, 1)  # as the exit program does
    assert another_process_can_claim(tmp_path)


def test_a_rank_that_sees_another_folder_is_told_that_the_path_must_be_shared(tmp_path):
    settings = DiskSettings(str(tmp_path / "shared"), 2, "ours")
    earlier = disk.Claim(settings._replace(path=str(tmp_path / "of-an-earlier-attempt")), "job")
    claim = disk.Claim(settings, "job")
    disk.check_claim(settings, claim.token)
    for name in "missing", "of-an-earlier-attempt":
        with pytest.raises(CheckpointError, match=f"^gradkeel: {tmp_path / name} on .*`path` must be shared by all"):
            disk.check_claim(settings._replace(path=str(tmp_path / name)), claim.token)
    earlier.release()
    claim.release()


def test_a_folder_that_is_removed_under_the_job_is_named(settings):
    shutil.rmtree(settings.path)
    with pytest.raises(CheckpointError, match=f"{settings.path}: its gradkeel-owner.json has been removed"):
        write(settings, 1, 0)
