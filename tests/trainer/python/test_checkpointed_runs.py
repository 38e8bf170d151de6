"""Whole runs that go on from disk. tests/soak/test_checkpoint_soak.py has those that go on from memory."""

import os
import re
import signal
import subprocess
import sys

from gradkeel.torch import load_checkpoint
from support import jobs
from support.checkpointed import PROGRAM, LocalTraining, TrainingRecords
from support.rank_records import process_of

ON_GLOO = ["--backend", "gloo"]


def torchrun(folder, *options):
    records = TrainingRecords(folder)
    command = ["torchrun", "--standalone", "--nproc-per-node", 2, PROGRAM, folder, *ON_GLOO, *options]
    environment = {**os.environ, "GRADKEEL_ATTEMPT": "0"}  # for the records
    result = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=jobs.TIMEOUT
    )
    assert result.returncode == 0, result.stderr
    records.read()
    return records, result.stderr


def assert_has_restored_the_state_of(earlier, later):
    for rank in (0, 1):
        key = 2, later.restored(0), rank
        assert later.states[key] == earlier.states[key]


def test_recreate_sigterm_success_and_torchrun_each_leave_their_last_step_on_disk(tmp_path):
    """One training passes through them all. Without `persist_every` or `close`, only a run's end writes to disk."""
    path = ["--path", tmp_path / "checkpoints"]

    with LocalTraining(tmp_path / "stopped", (1, 1), *path, backoffLimit=1) as stopped:
        records = stopped.records
        process_of(records.of(records.await_saves(), "saved")[1]).kill()
        records.await_saves(0)
        records.check_goes_on(0, 1)
        assert records.restored(1) >= records.last_whole_save(0)
        assert f"gradkeel: restored step {records.restored(1)} from disk ({path[1]}" in stopped.output()
        stopped.process.send_signal(signal.SIGTERM)
        assert stopped.process.wait(jobs.TIMEOUT) == 128 + signal.SIGTERM

    last = max(records.steps(1, "step")) + 3
    under_torchrun, said = torchrun(tmp_path / "torchrun", *path, "--steps", last)
    assert under_torchrun.restored(0) >= records.last_whole_save(1)
    assert_has_restored_the_state_of(records, under_torchrun)
    assert f"gradkeel: restored step {under_torchrun.restored(0)} from disk" in said

    with LocalTraining(tmp_path / "succeeded", (1, 1), *path, "--steps", last + 3, restartStrategy="InPlace") as final:
        assert final.await_success() == last + 3
        assert final.records.restored(0) == last
        assert_has_restored_the_state_of(under_torchrun, final.records)

    assert load_checkpoint(path[1])["scheduler"]["last_epoch"] == last + 3


def test_the_example_goes_on_from_its_folder_with_another_number_of_ranks(tmp_path):
    def losses(ranks, epochs):
        command = [sys.executable, jobs.ROOT / "examples/resume.py", tmp_path, "--epochs", epochs]
        lines = jobs.succeeded(jobs.run("--cpu-ranks", ranks, "--", *command))
        return {int(epoch): float(loss) for epoch, loss in re.findall(r"epoch (\d+) +loss (\S+)", "\n".join(lines))}

    first, second = losses(2, 2), losses(1, 4)
    assert (list(first), list(second)) == ([1, 2], [3, 4])
    assert second[3] < first[2]
