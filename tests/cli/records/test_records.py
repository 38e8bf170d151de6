"""The records of real runs, through `gradkeel ls` and `logs`, and the summary with which a run ends."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from support import jobs
from support.gpus import GPU_RANK, Machine
from support.jobs import finish, gradkeel, job, run, shell, started, succeeded, write
from support.records import output_of, recorded_runs, refusal, state_of

FAILS_ONCE = 'echo "out $RANK $GRADKEEL_ATTEMPT"; touch said$RANK; test $RANK$GRADKEEL_ATTEMPT = 10 || exit 0'
FAILS_ONCE += "; until test -e said0; do sleep 0.02; done; printf broken >&2; exit 3"


def named(name, script, ranks=2, *flags):
    return ["--name", name, "--cpu-ranks", ranks, *flags, "--", *shell(script)]


@pytest.mark.parametrize("strategy", ["InPlace", "Recreate"])
def test_each_ranks_output_is_kept_for_each_attempt(tmp_path, strategy):
    document = job(shell(FAILS_ONCE), [1, 1], name="mt", backoffLimit=1, restartStrategy=strategy)
    result = run(write(tmp_path, document), cwd=tmp_path)
    assert re.match(r"gradkeel: run mt-1: Succeeded after [\d.]+ s, with 1 restart\n", result.summary), result.stderr

    assert output_of("logs", "mt-1", "--rank", 1, "--attempt", 0) == "out 1 0\nbroken\n"
    assert output_of("logs", "mt-1", "--rank", 0, "--attempt", 0) == "out 0 0\n"
    latest = gradkeel("logs", "mt-1", "--rank", 1)
    assert (latest.stdout, latest.stderr) == (
        "out 1 1\n",
        "gradkeel: this is attempt 1; --attempt shows an earlier one\n",
    )
    first = output_of("logs", "mt-1", "--attempt", 0)
    assert first.index("[rank 1] out 1 0\n") < first.index("gradkeel: rank 1 exited with code 3")
    assert "has attempts 0 to 1, not 2" in refusal("logs", "mt-1", "--attempt", 2)
    assert "--rank: run mt-1 has ranks 0 to 1, not 2" in refusal("logs", "mt-1", "--rank", 2)


def test_a_record_has_the_command_the_gpus_and_the_outcome(tmp_path):
    sim = Machine(tmp_path, 4)
    result = run("--gpus", "3,2", "--name", "lr=3e-4", "--", GPU_RANK, env=sim.env(), cwd=tmp_path)
    assert re.search(r"peak GPU memory: [\d.]+ .iB \(rank 0\), [\d.]+ .iB \(rank 1\)\n", result.summary), result.stderr
    assert run("--cpu-ranks", 1, "--", "sh", "-c", "exit 7", "\033[2J it's\n").returncode == 7

    good, bad = recorded_runs().values()
    assert (good["name"], good["command"], good["directory"]) == ("lr=3e-4", [GPU_RANK], str(tmp_path))
    assert [(each["rank"], each["index"], each["uuid"]) for each in good["gpus"]] == [
        (0, 3, sim.uuids(3)),
        (1, 2, sim.uuids(2)),
    ]
    assert (good["state"], good["exitCode"], bad["state"], bad["exitCode"]) == ("Succeeded", 0, "Failed", 7)
    header, first, second = (re.split("  +", line) for line in output_of("ls").splitlines())
    first, second = dict(zip(header, first, strict=True)), dict(zip(header, second, strict=True))
    assert (first["GPUS"], first["RANKS"], second["NAME"], second["STATE"]) == ("2-3", "2", "sh-1", "Failed (7)")
    assert second["COMMAND"] == r"sh -c 'exit 7' '?[2J it'\''s '"
    assert re.search(r"Cause +rank 0 exited with code 7", output_of("ls", "sh-1"))
    assert sim.uuids(3) in output_of("ls", "lr=3e-4")


def test_the_summary_has_each_ranks_peak_and_the_rank_that_was_waited_for():
    script = """
import ctypes, time
from gradkeel import _abi
from gradkeel._client import Group, Operation, connect
client = connect()
world = Group(client, "world", range(2), 240_000)
def barrier():
    Operation(world, _abi.Call(size=ctypes.sizeof(_abi.Call), op=_abi.Op.BARRIER), None).wait()
began = time.monotonic()
barrier()
if client.rank == 1:
    held = b"x" * (200 << 20)
    del held
    time.sleep(1 + 2 * (time.monotonic() - began))
barrier()
"""
    result = run("--cpu-ranks", 2, "--", sys.executable, "-c", script)
    assert succeeded(result) == []
    small, large = re.search(
        r"peak memory: ([\d.]+) MiB \(rank 0\), ([\d.]+) MiB \(rank 1\)\n", result.summary
    ).groups()
    assert float(small) < 100 < 200 < float(large) < 300
    assert "gradkeel:   waited for: rank 1 (" in result.summary


def test_following_shows_lines_as_they_come_through_a_restart_and_ends_with_the_run():
    script = 'echo "begun $GRADKEEL_ATTEMPT"; read line; echo "got $line"; test $GRADKEEL_ATTEMPT = 1'
    with started(*named("a", script, 1, "--max-restarts", 1), stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        assert state_of("a") == "Running"
        assert "(process " in output_of("top", "a", "--once")
        with subprocess.Popen(
            ["gradkeel", "logs", "a", "--rank", "0", "-f"], stdout=subprocess.PIPE, text=True
        ) as logs:
            assert logs.stdout.readline() == "begun 0\n"
            assert finish(process, "x\ny\n").returncode == 0
            assert logs.stdout.read() == "got x\nbegun 1\ngot y\n"
        assert logs.returncode == 0


@pytest.mark.parametrize("killed", ["gradkeel", "supervisor", "both"])
def test_a_run_that_is_killed_keeps_its_output_and_is_listed_as_killed(killed):
    with started(*named("a", "echo up; exec sleep 999", 1)) as process:
        process.stdout.readline()
        top = psutil.Process(process.pid)
        victims = {"gradkeel": [top], "supervisor": top.children(), "both": [*top.children(), top]}[killed]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for each in victims:
                each.send_signal(number)
        assert output_of("logs", "a", "--rank", 0, "-f") == "up\n"
    assert state_of("a") == "Killed"
    assert "SIGKILL" in output_of("ls", "a")


def test_a_run_that_is_told_to_stop_is_listed_as_stopped():
    with started(*named("a", "trap 'exit 0' TERM; echo up; while :; do sleep 0.1; done", 1)) as process:
        process.stdout.readline()
        process.terminate()
        assert finish(process).summary.startswith("gradkeel: run a: Stopped after ")
    assert state_of("a") == "Stopped"


def test_under_per_pod_a_ranks_output_is_its_workers():
    assert "(worker 0)" in run(*named("a", "echo all", 2, "--launch", "perPod")).summary
    result = gradkeel("logs", "a", "--rank", 1)
    assert result.stdout == "all\n"
    assert "that of worker 0 (ranks 0-1)" in result.stderr


def test_records_are_private_whatever_the_umask_and_default_to_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    succeeded(run(*named("a", "echo secret"), umask=0, cwd=tmp_path))
    made = list((tmp_path / "home").rglob("*"))
    assert tmp_path / "home/.local/state/gradkeel/runs/a/worker-0/attempt-0/rank-1.0.log" in made
    assert {each.stat().st_mode & 0o077 for each in made} == {0}


def test_the_number_of_records_is_bounded(store):
    succeeded(run(*named("old", "true", 1)))
    for number in range(205):
        shutil.copytree(store / "old", store / f"copy-{number}")
    succeeded(run(*named("new", "true", 1)))
    assert len(os.listdir(store)) == 200
    assert state_of("new") == "Succeeded"


def test_runs_that_start_together_get_names_of_their_own():
    with contextlib.ExitStack() as stack:
        for each in [stack.enter_context(started("--cpu-ranks", 1, "--", "true")) for _ in range(5)]:
            succeeded(finish(each))
    assert sorted(recorded_runs()) == [f"true-{number}" for number in range(1, 6)]
    assert gradkeel("logs", "true").stderr == "gradkeel: this is run true-5, the latest of true\n"


def test_a_home_that_cannot_be_written_gets_only_a_warning(tmp_path):
    (tmp_path / "state").write_text("a file")
    result = run(*named("a", "echo trained", 1))
    assert succeeded(result) == ["[rank 0] trained"]
    assert result.stderr.count("warning: this run is not recorded: cannot create") == 1
    assert result.summary.startswith("gradkeel: the run: Succeeded")


def test_a_disk_that_fills_gets_only_a_warning_and_the_outcome_is_still_recorded(tmp_path):
    (tmp_path / "state").mkdir()
    script = 'mount -t tmpfs -o size=256k none "$XDG_STATE_HOME" && "$@" && gradkeel ls a && gradkeel logs a | head -2'
    result = run(*named("a", "seq 100000", 1), prefix=["unshare", "--map-root-user", "--mount", *shell(script), "sh"])
    assert result.returncode == 0, result.stderr
    assert len(re.findall("warning: the record of this run is incomplete: .*No space left", result.stderr)) == 1
    assert re.search(
        r"\] 100000\nName +a\nState +Succeeded.*\nOutput lost .*\[rank 0\] 1\n", result.stdout[-2000:], re.S
    )


def test_bad_names_are_refused_with_their_cause(store):
    for name, cause in [("a/b", "has a slash"), ("..", "does not start with"), ("a\033b", "has a character other")]:
        for arguments in (["run", *named(name, "true")], ["logs", name], ["stacks", name], ["ls", name]):
            message = refusal(*arguments)
            assert cause in message
            assert "\033" not in message
    assert "is empty" in refusal("run", *named("", "true"))
    assert "longer than 100" in refusal("run", *named("a" * 101, "true"))

    # A run that is refused leaves its name free.
    assert "cannot run" in refusal("run", "--name", "train", "--cpu-ranks", 1, "--", "/no/such/program")
    succeeded(run(*named("train", "echo first", 1)))
    assert f"already a run called train; choose another name, or remove {store}/train" in refusal(
        "run", *named("train", "echo second", 1)
    )
    assert output_of("logs", "train", "--rank", 0) == "first\n"
    for command in ("logs", "stacks", "ls"):
        assert "you have no run called trian; did you mean train?" in refusal(command, "trian")
    assert "run train has ended (Succeeded)" in refusal("stacks", "train")


def test_a_damaged_record_is_named_and_spoils_no_other(store):
    for name in ("a", "b"):
        succeeded(run(*named(name, "echo hello", 1)))
    (store / "a/worker-0/run.json").write_text('{"format": 1, "comm')
    for command in ("logs", "stacks", "ls"):
        assert "record of run a is damaged or unreadable: worker-0/run.json: it is not a JSON" in refusal(command, "a")
    listing = gradkeel("ls")
    assert (listing.returncode, [line.split()[0] for line in listing.stdout.splitlines()]) == (2, ["NAME", "b"])
    assert f"remove {store}/a" in listing.stderr

    with (store / "b/worker-0/attempt-0/rank-0.0.log").open("a") as log:
        log.write("garbage\n")
    logs = gradkeel("logs", "b", "--rank", 0)
    assert (logs.returncode, logs.stdout) == (2, "hello\n")
    assert "rank-0.0.log is damaged" in logs.stderr
    succeeded(run(*named("c", "true", 1)))


def test_slurms_tasks_share_one_record_in_a_shared_home():
    def step(number, *flags, **variables):
        with socket.socket() as reservation, contextlib.ExitStack() as stack:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            shared = {
                **os.environ,
                "SLURM_JOB_ID": "7",
                "SLURM_STEP_ID": str(number),
                "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
                "SLURM_STEP_NUM_TASKS": "2",
                "SLURM_STEP_RESV_PORTS": str(reservation.getsockname()[1]),
                **variables,
            }
            arguments = [*flags, "--cpu-ranks", 2, "--", jobs.C_RANK]
            tasks = [stack.enter_context(started(*arguments, env={**shared, "SLURM_PROCID": each})) for each in "01"]
            return [finish(each).returncode for each in tasks]

    assert step(0) == step(1, "--name", "mt") == step(0, "--name", "mt", SLURM_RESTART_COUNT="1") == [0, 0]
    assert step(2, "--name", "mt") == [2, 2]
    runs = recorded_runs()
    assert [(name, each["state"], each["slurmStep"]) for name, each in runs.items()] == [
        ("allreduce_in_c-1", "Succeeded", "7.0"),
        ("mt", "Succeeded", "7.1"),
        ("mt.requeue-1", "Succeeded", "7.0"),
    ]
    assert [each["rank"] for each in runs["mt"]["figures"]] == [0, 1, 2, 3]
    assert sorted(re.findall(r"^\[rank (\d)\] sum", output_of("logs", "mt"), re.M)) == list("0123")
