"""Saves on disk under crashes, errors, other processes and disks that cannot be written."""

import errno
import itertools
import os
import shutil
import subprocess
import textwrap

import pytest
from disk_saves import (
    RANKS,
    before_each_system_call,
    folder,
    lines_of,
    python,
    save_at,
    steps_with_folders,
    temporary_files,
    verified_steps,
    write,
    write_save,
)

from gradkeel._snapshots import disk
from gradkeel._snapshots.parts import CheckpointError


@pytest.fixture
def no_syncs(monkeypatch):
    """For the tests that write thousands of files. The order of the syncs has a test of its own."""
    for name in "fsync", "fdatasync":
        monkeypatch.setattr(os, name, lambda descriptor: None)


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
