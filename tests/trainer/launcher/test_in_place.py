"""Restarts in place under `gradkeel run`, with real processes. tests/cluster has those that need an operator."""

import ctypes
import json
import os
import re
import select
import signal
import sys
import urllib.request

import psutil
import pytest

from support import jobs
from support.jobs import C_RANK, finish, job, run, shell, started, succeeded, wait_for, write
from support.process_tree import sidecars_of

NO_BACKOFF = {**os.environ, "GRADKEEL_BACKOFF_SECONDS": "0"}
PLAIN_RANK = str(jobs.ROOT / "tests/support/plain_rank.py")


def in_place(script, ranks=(1, 2), **spec):
    command = shell(script) if isinstance(script, str) else script
    return job(command, ranks, **{"restartStrategy": "InPlace", "backoffLimit": 3, **spec})


def own_lines(result):
    """What the launcher has said, without the sidecars' logs."""
    return "".join(re.findall(r"^gradkeel: (.*\n)", result.stderr, re.M))


def read_until(stream, pattern, times=1):
    """The matches in the next lines that have one."""
    found = []
    while len(found) < times:
        line = stream.readline()
        assert line, f"the output has ended without {pattern}"
        if match := re.search(pattern, line):
            found.append(match)
    return found


@pytest.mark.parametrize("spec", [{}, {"aggregation": {"mode": "none"}}, {"launch": "perPod"}], ids=str)
def test_a_killed_rank_restarts_every_rank_and_keeps_the_sidecars(tmp_path, spec):
    script = "echo attempt $GRADKEEL_ATTEMPT pid $$$$; exec sleep 999"  # a job file reads $$ as $
    processes = 2 if "launch" in spec else 3
    with started(write(tmp_path, in_place(script, **spec)), env=NO_BACKOFF) as process:
        first = read_until(process.stdout, r"attempt 0 pid (\d+)", processes)
        before = sidecars_of(process)
        os.kill(int(first[-1][1]), signal.SIGKILL)
        read_until(process.stdout, "attempt 1", processes)
        assert not any(psutil.pid_exists(int(each[1])) for each in first)
        assert sidecars_of(process) == before
        assert len(before) == 2
        process.terminate()
        result = finish(process)
    assert result.returncode == 128 + signal.SIGTERM
    assert re.search(r"was killed by signal 9 \(Killed\)\nrestart 1 of 3 \(in place\)\n", own_lines(result))


def test_the_flag_restarts_until_its_limit_and_gives_the_last_code():
    script = f"{C_RANK}; test $RANK = 0 || exit $((GRADKEEL_ATTEMPT + 3)); exec sleep 999"
    result = run("--cpu-ranks", 2, "--max-restarts", 2, "--", *shell(script), env=NO_BACKOFF)
    assert result.returncode == 5
    assert result.stdout.count("[rank 1] sum") == 3
    assert re.findall(r"exited with code \d|restart \d of \d", own_lines(result)) == [
        "exited with code 3",
        "restart 1 of 2",
        "exited with code 4",
        "restart 2 of 2",
        "exited with code 5",
    ]


# Its first four attempts make two saves each. The fifth waits, and the sixth fails at once.
SAVING_RANK = """
import json, os, socket, sys, time
attempt = int(os.environ["GRADKEEL_ATTEMPT"])
sidecar = socket.socket(socket.AF_UNIX)
sidecar.connect(os.environ["GRADKEEL_SOCKET"] + ".snapshots")
replies = sidecar.makefile()
keep = ""
for step in [2 * attempt, 2 * attempt + 1] if attempt < 4 else []:
    part = {"name": "state", "save": str(step), "rank": 0, "step": step, "ranks": 1, "bytes": 8, "note": ""}
    for request in {"op": "begin", "keep": keep}, {"op": "commit", "partner": -1}:
        sidecar.sendall(json.dumps({**part, **request}).encode() + b"\\n")
        assert "error" not in json.loads(replies.readline())
    keep = part["save"]
print("attempt", attempt)
time.sleep(999 if attempt == 4 else 0)
sys.exit(3)
"""


def test_a_save_starts_the_back_off_anew_and_new_sidecars_know_of_it():
    with started("--cpu-ranks", 1, "--max-restarts", 9, "--", sys.executable, "-S", "-c", SAVING_RANK) as process:
        read_until(process.stdout, "attempt 4")
        sidecars_of(process)[0].kill()
        restarts = read_until(process.stderr, r"restart \d of 9 \(.*\)(?:, in (\d+) s)?", 6)
    for restart, longest in zip(restarts, [1, 1, 1, 1, 2, 4], strict=True):
        assert int(restart[1] or 0) <= longest, restart[0]


def test_a_rank_that_had_succeeded_runs_again(tmp_path):
    script = (
        f"echo ran $GRADKEEL_ATTEMPT; test $RANK = 0 && exec touch {tmp_path}/done; "
        f"until test -e {tmp_path}/done; do sleep 0.05; done; test $GRADKEEL_ATTEMPT = 1"
    )
    lines = succeeded(run(write(tmp_path, in_place(script, [1, 1])), env=NO_BACKOFF))
    assert lines == [f"[rank {rank}] ran {attempt}" for rank in (0, 1) for attempt in (0, 1)]


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [(shell("exit 42"), 42, "exited with code 42"), (["no-such-program"], 2, 'cannot run "no-such-program"')],
)
def test_what_cannot_get_better_is_not_restarted(tmp_path, command, code, message):
    result = run(write(tmp_path, in_place(command, fatalExitCodes=[42])))
    assert result.returncode == code
    assert own_lines(result).count(message) == 1
    assert "restart" not in result.stderr


@pytest.mark.parametrize(("fault", "cause"), [("count", "ranks disagree"), ("skip", "waiting for rank 2")])
def test_a_disagreement_or_a_hang_restarts_with_its_cause_and_right_sums(tmp_path, fault, cause):
    document = in_place([sys.executable, PLAIN_RANK, str(tmp_path)], hangTimeoutSeconds=3)
    with started(write(tmp_path, document), env=NO_BACKOFF) as process:
        read_until(process.stdout, "ready", 3)
        (tmp_path / "next").write_text(fault)
        (tmp_path / "next").rename(tmp_path / "2")
        read_until(process.stdout, "ready", 3)
        assert {each[1] for each in read_until(process.stdout, r"\] (step|wrong|error)", 9)} == {"step"}
        read_until(process.stderr, f"^gradkeel: .*{cause}")
        read_until(process.stderr, "restart 1 of 3")


def test_no_process_port_or_output_of_an_attempt_reaches_the_next(tmp_path):
    script = """
import os, socket, sys, time
server = socket.create_server(("", int(os.environ["MASTER_PORT"])))
if os.environ["GRADKEEL_ATTEMPT"] == "0":
    print("old words", end="")
    for _ in range(2):  # a daemon, which leaves its session and outlives its parent
        if os.fork():
            os._exit(1)
        os.setsid()
    time.sleep(999)
print("bound")
sys.exit(7)
"""
    document = in_place([sys.executable, "-c", script], [1], backoffLimit=1, warmStandby=False)
    result = run(write(tmp_path, document), env=NO_BACKOFF)
    assert result.returncode == 7
    assert result.stdout == "[rank 0] old words\n[rank 0] bound\n"


def test_under_torchrun_no_key_of_the_rendezvous_reaches_the_next_attempt(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, torch.distributed as dist
dist.init_process_group("gloo")
store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
print("attempt", os.environ["GRADKEEL_ATTEMPT"], "start", store.add(f"starts of {rank}", 1))
dist.barrier()
if (rank, os.environ["GRADKEEL_ATTEMPT"]) == (1, "0"):
    os._exit(3)
dist.barrier()
""")
    command = [sys.executable, "-m", "torch.distributed.run", str(tmp_path / "train.py")]
    document = in_place(command, [1, 1], launch="perPod", aggregation={"mode": "none"}, backoffLimit=1)
    lines = succeeded(run(write(tmp_path, document), env=NO_BACKOFF))
    assert lines == [f"[worker {worker}] attempt {attempt} start 1" for worker in (0, 1) for attempt in (0, 1)]


def test_ranks_get_their_grace_period_and_no_more(tmp_path):
    script = f"""
        test $GRADKEEL_ATTEMPT = 1 && exec cat {tmp_path}/saved
        case $RANK in
          0) trap 'sleep 0.5; echo checkpoint > {tmp_path}/saved; exit' TERM; touch {tmp_path}/0; sleep 999 & wait;;
          1) trap '' TERM; touch {tmp_path}/1; exec sleep 999;;
          2) until test -e {tmp_path}/0 -a -e {tmp_path}/1; do sleep 0.05; done; exit 1;;
        esac"""
    result = run(write(tmp_path, in_place(script, pod={"terminationGracePeriodSeconds": 3})))
    assert succeeded(result) == [f"[rank {rank}] checkpoint" for rank in range(3)]
    assert "rank 1 did not stop when asked, and was killed" in result.stderr


@pytest.mark.parametrize("strategy", ["InPlace", "Recreate"])
def test_a_crash_loop_backs_off_and_a_signal_ends_the_wait(tmp_path, strategy):
    path = write(tmp_path, in_place("exit 1", restartStrategy=strategy))
    with started(path, env={**os.environ, "GRADKEEL_BACKOFF_SECONDS": "300"}) as process:
        assert int(read_until(process.stderr, r"restart 1 of 3 \(.*\), in (\d+) s")[0][1]) > 200
        process.terminate()
        result = finish(process)
    assert result.returncode in (128 + signal.SIGTERM, -signal.SIGTERM)
    assert "exited" not in result.stderr


def test_a_signal_while_a_failed_attempt_stops_leaves_its_cause_and_code(tmp_path):
    script = f"""
        test $RANK = 1 && trap 'echo saving' TERM && touch {tmp_path}/up && while true; do sleep 0.05; done
        until test -e {tmp_path}/up; do sleep 0.05; done; exit 7"""
    with started(write(tmp_path, in_place(script, [2]))) as process:
        read_until(process.stdout, "saving")
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert result.returncode == 7
    assert "rank 0 exited with code 7" in own_lines(result)


def test_ctrl_z_between_attempts_holds_back_the_next(tmp_path):
    path = write(tmp_path, in_place("echo attempt $GRADKEEL_ATTEMPT; test $GRADKEEL_ATTEMPT = 1", [1]))
    environment = {**os.environ, "GRADKEEL_BACKOFF_SECONDS": "4", "GRADKEEL_LOG_LEVEL": "info"}
    with started(path, env=environment) as process:
        read_until(process.stdout, "attempt 0")
        read_until(process.stderr, "restart 1 of 3")
        process.send_signal(signal.SIGTSTP)
        read_until(process.stderr, "attempt 1: serving")
        assert select.select([process.stdout], [], [], 0.5)[0] == []
        process.send_signal(signal.SIGCONT)
        assert succeeded(finish(process)) == ["[rank 0] attempt 1"]


def test_the_deadline_holds_during_the_back_off(tmp_path):
    path = write(tmp_path, in_place("exit 1", activeDeadlineSeconds=2))
    result = run(path, env={**os.environ, "GRADKEEL_BACKOFF_SECONDS": "300"})
    assert result.returncode == 1
    assert "longer than its activeDeadlineSeconds" in result.stderr


@pytest.mark.parametrize("value", ["-1", "301", "1.5", "soon"])
def test_a_back_off_that_is_no_number_of_seconds_is_refused(value):
    result = run(
        "--cpu-ranks", 1, "--max-restarts", 1, "--", "true", env={**os.environ, "GRADKEEL_BACKOFF_SECONDS": value}
    )
    assert result.returncode == 2
    assert f'GRADKEEL_BACKOFF_SECONDS must be a whole number from 0 to 300, not "{value}"' in result.stderr


def test_a_dead_sidecar_is_replaced_and_the_counts_go_on(tmp_path):
    script = "echo attempt $GRADKEEL_ATTEMPT; test $GRADKEEL_ATTEMPT = 1 && exec sleep 999; exit 9"
    with started(write(tmp_path, in_place(script, [1, 1])), env=NO_BACKOFF) as process:
        read_until(process.stdout, "attempt 1", 2)
        sidecars_of(process)[1].kill()
        result = finish(process)
    assert result.returncode == 9
    assert re.findall(r"restart (\d) of 3", result.stderr) == ["1", "2", "3"]
    assert set(re.findall(r"attempt (\d)", result.stdout)) == {"2", "3"}


def test_a_process_that_will_not_die_ends_a_local_run(tmp_path):
    """A killed process stays until its tracer has seen it end, as one that is stuck in a driver does."""
    script = f"setsid sleep 999 & echo orphan $!; until test -e {tmp_path}/traced; do sleep 0.05; done; exit 3"
    document = in_place(script, [1], pod={"terminationGracePeriodSeconds": 0})
    with started(write(tmp_path, document), env=NO_BACKOFF) as process:
        orphan = int(read_until(process.stdout, r"orphan (\d+)")[0][1])
        ptrace_seize = 0x4206
        if ctypes.CDLL(None).ptrace(ptrace_seize, orphan, None, None) != 0:
            pytest.skip("this host allows no ptrace")
        (tmp_path / "traced").touch()
        wait_for(lambda: not sidecars_of(process), "the run to give up")
        while not os.WIFSIGNALED(os.waitpid(orphan, 0)[1]):
            pass
        result = finish(process)
    assert result.returncode == 1
    assert f"process {orphan} (sleep) has not ended 10 s after SIGKILL\n" in result.stderr
    assert "Before that, rank 0 exited with code 3" in result.stderr
    assert "orphan" not in result.stdout


def test_the_coordinator_serves_its_status_and_the_others_do_not(tmp_path):
    script = 'test $RANK$GRADKEEL_ATTEMPT = 10 && echo "no data" && exit 4; echo up $GRADKEEL_ATTEMPT; exec sleep 999'
    with started(write(tmp_path, in_place(script, [1, 1])), env=NO_BACKOFF) as process:
        urls = [each[1] for each in read_until(process.stderr, r"metrics at (\S+)/metrics", 2)]
        read_until(process.stdout, "up 1", 2)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        status = json.load(opener.open(f"{urls[0]}/restarts"))
        with pytest.raises(urllib.error.HTTPError, match="421"):
            opener.open(f"{urls[1]}/restarts")
    assert (status["phase"], status["attempt"]) == ("Running", 1)
    assert status["counts"] == {"failures": 1, "byCause": {"RankFailed": 1}}
    assert status["failures"][0]["member"] == "worker 1"
    assert status["failures"][0]["cause"].startswith("rank 1 exited with code 4\nIts last output:\n  no data")
