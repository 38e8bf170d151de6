"""What scripts expect of their launcher, beside PyTorch's own."""

import json
import os
import subprocess
import sys

import pytest

from support import beside_torchrun, jobs
from support.jobs import job, run, shell, succeeded, write
from support.standbys import Project

# Rank 0 fails once. It keeps the variables that its launcher has added.
RECORDS_VARIABLES = """
import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(3) if os.environ["RANK"] == "0" else time.sleep(999)
open(os.environ["TORCHELASTIC_ERROR_FILE"], "w").close()
record(arguments=sys.argv[1:], variables=dict(os.environ))
"""


def test_a_restarted_rank_has_every_variable_and_argument_that_pytorchs_launcher_gives(tmp_path):
    script = beside_torchrun.write_script(tmp_path, RECORDS_VARIABLES)
    command = [word.replace("distributed.run", "distributed.launch") for word in beside_torchrun.torchrun_command(2)]
    environment = beside_torchrun.recording_in(tmp_path / "theirs")
    command += ["--max-restarts=2", script, "own"]
    succeeded(subprocess.run(command, env=environment, capture_output=True, text=True, timeout=jobs.TIMEOUT))
    flags = ["--cpu-ranks", 2, "--max-restarts", 2, "--pass-local-rank"]
    ours = beside_torchrun.recording_in(tmp_path / "ours", {"GRADKEEL_BACKOFF_SECONDS": "0"})
    succeeded(run(*flags, "--", sys.executable, script, "own", env=ours))

    of_one_run = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    records = [beside_torchrun.recorded_in(tmp_path / name) for name in ("theirs", "ours")]
    for rank, (theirs, ours) in enumerate(zip(*records, strict=True)):
        assert ours["arguments"] == theirs["arguments"] == [f"--local-rank={rank}", "own"]
        added = {name: value for name, value in theirs["variables"].items() if name not in environment}
        assert len(added) >= 16
        assert added.keys() <= ours["variables"].keys()
        different = {name for name, value in added.items() if ours["variables"][name] != value}
        assert different - of_one_run == {"TORCHELASTIC_USE_AGENT_STORE"}
    assert len(records[1]) == 2


def test_a_run_keeps_its_id_when_its_sidecars_are_replaced(tmp_path):
    names = "$TORCHELASTIC_RUN_ID $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS $GROUP_WORLD_SIZE $ROLE_NAME"
    trainer = {"env": [{"name": "ROLE_NAME", "value": "own"}]}
    script = shell(f"test $RANK = 2 || exit 0; echo {names}; test $GRADKEEL_ATTEMPT = 1")
    file = write(tmp_path, job(script, trainer=trainer, backoffLimit=4))
    lines = succeeded(run(file, env={**os.environ, "GRADKEEL_BACKOFF_SECONDS": "0"}))
    run_id = lines[0].split()[2]
    assert len(run_id) == 32
    assert lines == [f"[rank 2] {run_id} {attempt}/4 2 own" for attempt in range(2)]


def test_a_package_that_reads_the_restart_count_at_its_import_stays_warm_and_is_right(tmp_path):
    project = Project(tmp_path)
    project.install("counts", "COUNT = os.environ['TORCHELASTIC_RESTART_COUNT']")
    project.write("train.py", "import counts, probe; probe.report(count=counts.COUNT, counts=counts.WARM)")
    with project.run() as running:
        running.await_standbys()
        report = running.restart_warm()
    assert (report["count"], report["counts"]) == ("1", True)


def test_ranks_from_mp_spawn_use_the_sidecar(tmp_path):
    command = ["--cpu-ranks", 2, "--launch", "perPod", "--intercept", "--", sys.executable, "-m", "support.spawning"]
    succeeded(run(*command, cwd=jobs.ROOT / "tests", env=beside_torchrun.recording_in(tmp_path / "records")))
    assert [(tmp_path / "records" / rank).read_text() for rank in "01"] == ["1.5 ProcessGroupGradkeel"] * 2


def test_a_spawned_process_becomes_only_a_rank_of_its_own_worker(tmp_path):
    code = """
import json, os
from gradkeel._spawned import adopt_rank
def outcome(rank, size):
    try:
        adopt_rank(rank, size)
    except ValueError as error:
        return str(error)
    return [os.environ.pop("RANK"), os.environ.pop("LOCAL_RANK")]
if os.environ["PET_NODE_RANK"] == "1":
    print(json.dumps([outcome(2, 3), outcome(0, 3), outcome(1, 2), outcome(-1, -1)]))
"""
    [line] = succeeded(run(write(tmp_path, job([sys.executable, "-c", code], [1, 2], launch="perPod"))))
    adopted, *refusals = json.loads(line.removeprefix("[worker 1] "))
    assert adopted == ["2", "1"]
    for refusal, given in zip(refusals, ["rank 0 of 3", "rank 1 of 2", "no rank"], strict=True):
        assert f"was given {given}, but this worker has 2 of the job's 3 ranks, from rank 1 on" in refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--launch", "perPod", "--", "true"], "needs --launch perRank"), (["--", *shell("true")], "=$LOCAL_RANK")],
)
def test_a_local_rank_that_would_not_arrive_is_refused(arguments, message):
    result = run("--cpu-ranks", 1, "--pass-local-rank", *arguments)
    assert result.returncode == 2
    assert message in result.stderr
