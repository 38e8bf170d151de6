"""`gradkeel top` on real local runs."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios

import pytest

from support.gpus import HOLD, Machine, portable_tree
from support.jobs import TIMEOUT, gradkeel, job, started, wait_for, write

MIB = 1 << 20
NO_CLUSTER = {**os.environ, "KUBECONFIG": os.devnull}

# Rank 2 is late for each of five calls, and never makes the sixth.
STRAGGLER = """
import time, torch, torch.distributed as dist, gradkeel.torch
dist.init_process_group("gradkeel")
for call in range(6):
    if dist.get_rank() == 2:
        time.sleep(1 if call < 5 else 999)
    elif call == 5 and dist.get_rank() == 0:
        print("waiting")
    dist.all_reduce(torch.ones(1024))
"""


def top(*arguments):
    result = gradkeel("top", *arguments, env=NO_CLUSTER)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def report(*arguments):
    (only,) = json.loads(top(*arguments, "-o", "json"))["jobs"]
    return only


@contextlib.contextmanager
def gpu_run(folder):
    """Ranks 0 and 1 on GPUs 3 and 1, where they hold 1 GiB and 3 GiB."""
    script = f"import os, sys, time; sys.argv.append(['1024', '3072'][int(os.environ['RANK'])])\n{HOLD}time.sleep(999)"
    command = ["--gpus", "3,1", "--aggregation", "none", "--", sys.executable, "-c", script]
    with started(*command, env=Machine(folder, 4).env()) as process:
        process.url, _ = (process.stdout.readline().split()[-1] for _ in range(2))
        yield process


@contextlib.contextmanager
def on_a_terminal(*arguments):
    keyboard, screen = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = ["setsid", "--ctty", "gradkeel", "top", *map(str, arguments)]
    with subprocess.Popen(command, stdin=screen, stdout=screen, env={**NO_CLUSTER, "TERM": "xterm"}) as process:
        try:
            yield process, keyboard
        finally:
            process.kill()
            os.close(keyboard)
            os.close(screen)


def next_frame(keyboard):
    data = b""
    while not data.endswith(b"\033[J"):
        assert select.select([keyboard], [], [], TIMEOUT)[0], data
        data += os.read(keyboard, 1)
    return data.decode().split("\033[H")[1].split("\033[K\r\n")[:-1]


def echoes(keyboard):
    return bool(termios.tcgetattr(keyboard)[3] & termios.ECHO)


def test_it_names_the_fullest_gpu_and_prints_once_when_piped(tmp_path):
    with gpu_run(tmp_path) as process:
        found, text = report(process.pid), top(process.pid)
        assert report(process.url)["ranks"] == found["ranks"]
    first, second = (rank["memory"] for rank in found["ranks"])
    assert [rank["gpu"] for rank in found["ranks"]] == [3, 1]
    assert (first["used"], second["used"]) == ((1024 + 256) * MIB, (3072 + 256) * MIB)
    assert (found["fullestRank"], found["imbalanceBytes"]) == (1, 2048 * MIB)
    assert sum(second["holders"].values()) == second["used"] == second["total"] - second["free"]
    assert "\033" not in text
    assert re.search(rf"^Fullest +rank 1 \(GPU 1 on \S+\), {second['free'] / 2**30:.2f} GiB free$", text, re.MULTILINE)
    assert re.search(r"^Links +\S+ possible between ranks 0 and 1$", text, re.MULTILINE)
    bars = [len(bar.strip()) for bar in re.findall(r"\[(.{20})\]", text)]
    assert bars == [round(20 * each["used"] / each["total"]) for each in (first, second)]


def test_it_names_the_rank_that_the_others_wait_for_across_workers(tmp_path):
    name = f"late-{os.getpid()}"
    with started(write(tmp_path, job([sys.executable, "-c", STRAGGLER], name=name))) as process:
        assert "waiting" in process.stdout.readline()
        found = wait_for(lambda: (now := report(name))["ranks"][0]["waitingSeconds"] > 0 and now, "rank 0 to wait")
        text = top()
        alone = text[text.index(name) :].split("COLLECTIVE")[0]
    assert (found["stragglerRank"], found["ranks"][2]["waitingSeconds"]) == (2, 0)
    assert (found["collectives"]["allreduce"]["calls"], found["collectives"]["allreduce"]["bytes"]) == (5, 5 * 4096)
    assert re.search(rf"^{name} \(process {process.pid}\): Running\n(.+\n)*Waited for +rank 2 ", text, re.MULTILINE)
    # A CPU rank's bar is its share of the memory that it may use, and not of the largest rank's.
    bars = re.findall(r"\[(.{20})\] +(\d+)% ", alone)
    assert len(bars) == 3
    for (bar, percent), memory in zip(bars, (rank["memory"] for rank in found["ranks"]), strict=True):
        share = memory["used"] / memory["total"]
        assert (len(bar.strip()), int(percent)) == (pytest.approx(20 * share, abs=1), pytest.approx(100 * share, abs=1))
    assert re.search(r"^allreduce +5 +- +4.00 KiB ", text, re.MULTILINE)


def test_on_a_terminal_it_redraws_until_told_to_stop_or_the_run_ends(tmp_path):
    with gpu_run(tmp_path) as run:
        for key, code in [(b"q", 0), (b"\x03", -signal.SIGINT), (None, 0)]:
            with on_a_terminal(run.pid) as (process, keyboard):
                frame = next_frame(keyboard)
                assert max(map(len, frame)) < 80
                assert any(re.match("RANK .* MEMORY .* USED .* LATE", line) for line in frame)
                assert not echoes(keyboard)
                if key:
                    os.write(keyboard, key)
                else:
                    assert next_frame(keyboard) == frame
                    run.terminate()
                    last = wait_for(lambda: "Ended" in (now := next_frame(keyboard))[0] and now, "the last frame")
                    assert any(line.startswith("Fullest") for line in last)
                assert process.wait(TIMEOUT) == code
                assert echoes(keyboard)
    result = gradkeel("top", run.pid, env=NO_CLUSTER)
    assert result.returncode == 2
    assert f"you have no run {run.pid} on this machine" in result.stderr


def test_it_follows_a_run_through_a_restart(tmp_path):
    script = f"echo up; while [ ! -e {tmp_path}/$GRADKEEL_ATTEMPT ]; do sleep 0.1; done; false"
    document = job(["sh", "-c", script], workers=[{"gpus": [0]}], backoffLimit=1)
    with started(write(tmp_path, document), env=Machine(tmp_path, 1).env()) as run:
        assert run.stdout.readline()
        with on_a_terminal(run.pid) as (process, keyboard):
            next_frame(keyboard)
            (tmp_path / "0").touch()
            assert run.stdout.readline()
            frames = [next_frame(keyboard) for _ in range(3)]
            assert frames[-1][0].endswith(": Running")
            assert process.poll() is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a run as another user")
def test_another_users_run_is_not_shown():
    with portable_tree() as tree:
        prefix = [
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "env",
            f"PATH={tree}/bin:/usr/bin:/bin",
        ]
        with started("--cpu-ranks", 1, "--", "sh", "-c", "echo up; sleep 999", prefix=prefix, cwd=tree) as process:
            assert "up" in process.stdout.readline()
            assert gradkeel("top", process.pid, env=NO_CLUSTER).returncode == 2
            assert "No rank has figures yet" in gradkeel("top", process.pid, prefix=prefix, cwd=tree).stdout
