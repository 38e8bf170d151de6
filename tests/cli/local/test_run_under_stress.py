"""`gradkeel run` with odd streams, tight limits and early signals."""

import contextlib
import os
import re
import signal
import sys
import time

import psutil
import pytest

from support.jobs import C_RANK, finish, gradkeel, job, run, shell, started, succeeded, wait_for, write
from support.process_tree import sidecars_of

CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
HOSTILE = "x\x1b]0;title\x07\x1b[2J\r\x9b1my"


def bash(script):
    return ["--cpu-ranks", 1, "--", "bash", "-c", script]


def is_sidecar(process):
    return process.name().startswith("gradkeel-side")


def limited(*limits):
    return {"prefix": ["prlimit", *limits]}


@pytest.mark.parametrize("ending", ["exit 0", "exit 3"])
def test_a_filter_passes_on_the_last_lines_of_a_rank_that_has_exited(tmp_path, ending):
    # The filter starts to read only when the rank has gone, and a leftover keeps its input open.
    late_tee = "while kill -0 $$ 2>/dev/null; do sleep 0.05; done; exec tee log"
    result = run(*bash(f"exec > >({late_tee}); setsid sleep 999 & seq 1000; {ending}"), cwd=tmp_path)
    assert result.stdout.splitlines() == [f"[rank 0] {number}" for number in range(1, 1001)]
    assert (tmp_path / "log").read_text().endswith("\n1000\n")
    assert "warning" not in result.stderr


def test_a_tee_outlives_the_signal_that_stops_its_rank(tmp_path):
    inner = "trap 'echo saved; exit' TERM; echo up; while :; do sleep 0.1; done"
    with started(*bash(f'sh -c "{inner}" | tee log'), cwd=tmp_path) as process:
        assert process.stdout.readline()
        process.terminate()
        assert finish(process).stdout == "[rank 0] saved\n"
    assert (tmp_path / "log").read_text() == "up\nsaved\n"


def test_a_leftover_that_only_looks_like_a_filter_is_killed_with_a_warning():
    code = "import subprocess; subprocess.Popen(['sleep', '999'], stdin=subprocess.PIPE)"
    result = run("--cpu-ranks", 1, "--", sys.executable, "-c", code)
    assert result.returncode == 0
    assert "(sleep) has outlived its rank" in result.stderr


@pytest.mark.parametrize("redirection", [">&- 2>&-", "<&- >&- 2>&-", ">&-", "2>&-", "<&-", "1<&0 2<&0"])
def test_a_run_with_unusable_streams_ends_with_its_ranks_code(tmp_path, redirection):
    script = f"{C_RANK} >result$RANK && seq 20000 && seq 20000 >&2 && test $RANK = 0 || exit 7"
    prefix = shell(f'exec "$0" "$@" {redirection}')
    result = run("--cpu-ranks", 2, "--", *shell(script), prefix=prefix, cwd=tmp_path)
    assert result.returncode == 7
    assert (tmp_path / "result1").read_text().startswith("sum ")


def test_many_ranks_start_under_a_low_soft_limit_on_descriptors():
    lines = succeeded(run("--cpu-ranks", 40, "--", *shell("ulimit -Sn"), **limited("--nofile=32:")))
    assert {line.split()[-1] for line in lines} == {"224"}
    assert len(lines) == 40
    assert succeeded(run(*bash("ulimit -Sn"), **limited("--nofile=500:"))) == ["[rank 0] 500"]


def test_a_hard_limit_on_descriptors_is_named():
    result = run("--cpu-ranks", 40, "--", "sleep", 999, **limited("--nofile=32:32"))
    assert result.returncode != 0
    assert "(ulimit -n) is 32" in result.stderr


@pytest.mark.parametrize(
    ("size", "command"),
    [(0, [C_RANK]), (100_000, [C_RANK]), (1 << 30, ["truncate", "-s", "2G", "file"]), (1 << 30, "python")],
    ids=["gradkeel's own files", "shared memory", "a rank's signal", "a rank's error"],
)
def test_a_file_size_limit_that_ends_the_run_is_named(tmp_path, size, command):
    if command == "python":
        command = [sys.executable, "-c", "open('file', 'w').truncate(2 << 30)"]
    result = run("--cpu-ranks", 2, "--", *command, cwd=tmp_path, **limited(f"--fsize={size}:{size}"))
    assert result.returncode != 0
    assert f"the file size limit (ulimit -f) is {size} bytes" in result.stderr


def test_a_soft_file_size_limit_costs_only_the_output_past_it(tmp_path):
    with (tmp_path / "log").open("w") as log:
        result = run(*bash(f"seq 50000 && {C_RANK} >&2"), stdout=log, **limited("--fsize=100000:"))
    assert result.returncode == 0
    assert "output is being lost: File too large; the file size limit (ulimit -f) is 100000" in result.stderr
    assert "[rank 0] sum " in result.stderr


def test_gradkeels_own_messages_quote_no_control_character(tmp_path):
    named = write(tmp_path, job(["true"], name=HOSTILE, **{HOSTILE: 1}), "named.json")
    warned = write(tmp_path, job([HOSTILE], trainer={"env": [{"name": HOSTILE, "valueFrom": {"a": 1}}]}), "warned.json")
    valid = write(tmp_path, job(["true"]), f"{HOSTILE}.json")
    aborts = f"from gradkeel._client import connect; connect().abort({HOSTILE!r}); exit(1)"
    for arguments in [
        ["run", named],
        ["run", warned],
        ["run", HOSTILE],
        ["run", "--cpu-ranks", 1, "--", HOSTILE],
        ["run", "--cpu-ranks", 1, "--", sys.executable, "-c", aborts],
        ["validate", named, valid],
        ["render", named],
        [HOSTILE],
    ]:
        result = gradkeel(*arguments)
        assert "]0;title" in result.stderr, arguments
        assert not CONTROL_CHARACTERS.search(result.stdout + result.stderr), arguments


def test_a_ranks_output_keeps_its_control_characters_but_not_where_gradkeel_quotes_it(tmp_path):
    waits = f"while [ ! -e printed ]; do sleep 0.05; done; exec {C_RANK}"
    script = f"test $RANK = 0 && {{ {waits}; }}; printf 'x\\033]0;title\\007\\n'; touch printed; exec sleep 999"
    result = run("--cpu-ranks", 2, "--start-timeout", 1, "--", *shell(script), cwd=tmp_path)
    assert result.stdout == "[rank 1] x\x1b]0;title\x07\n"
    assert "x?]0;title?" in result.stderr
    assert not CONTROL_CHARACTERS.search(result.stderr)


def test_only_a_sidecar_holds_its_listening_socket(tmp_path):
    with started(write(tmp_path, job(shell("echo up; exec sleep 999"), [1, 1]))) as process:
        assert process.stdout.readline()
        run_process = psutil.Process(process.pid)
        family = [run_process, *run_process.children(recursive=True)]
        listening = [each for each in family for one in each.net_connections() if one.status == psutil.CONN_LISTEN]
        assert [is_sidecar(each) for each in listening] == [True] * 4  # for peers, and for metrics


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_ctrl_c_during_start_up_waits_out_no_timeout(tmp_path, strategy):
    # A sidecar's dynamic loader blocks as it opens this. Like one that sets up a GPU, it cannot act on SIGTERM yet.
    os.mkfifo(tmp_path / "library")
    sidecar = {"env": [{"name": "LD_PRELOAD", "value": str(tmp_path / "library")}]}
    file = write(tmp_path, job(["true"], [1, 1], sidecar=sidecar, restartStrategy=strategy))

    def has_sidecars():
        with contextlib.suppress(psutil.NoSuchProcess):
            return len(sidecars_of(process)) == 2

    with started(file, prefix=["env", "--ignore-signal=TERM"]) as process:
        wait_for(has_sidecars, "the sidecars")
        began = time.monotonic()
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert time.monotonic() - began < 10, "that of a handshake is 10 s, and that of a sidecar's stop 15 s"
    assert result.returncode == 128 + signal.SIGINT
    assert "stopped by signal 2" in result.stderr
