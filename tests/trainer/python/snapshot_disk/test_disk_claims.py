"""Only one job at a time writes to a folder of saves."""

import contextlib
import errno
import fcntl
import os
import shutil
import subprocess
from unittest import mock

import pytest
from disk_saves import (
    folder,
    python,
    steps_with_folders,
    verified_steps,
    write,
    write_save,
)

from gradkeel._snapshots import disk
from gradkeel._snapshots.parts import CheckpointError, DiskSettings
from support import jobs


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
