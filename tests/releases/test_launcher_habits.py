"""The slower tests of the debugger and of mp.spawn. The others are in tests/trainer/launcher."""

import os
import shutil
import socket
import subprocess
import sys

from support import beside_torchrun, jobs
from support.jobs import job, run, started, succeeded, write
from support.terminal import TIMEOUT_SECONDS, on_terminal, stay_past_the_timeouts

WITHOUT_PYTORCH = """
import os, pdb, time
from gradkeel import _abi
from gradkeel._client import Group, connect
from support.plain_rank import call
world = Group(connect(), "world", range(2), 3000)
rank = int(os.environ["RANK"])
"""


def test_ranks_from_mp_spawn_in_two_workers_get_what_gloo_gives_under_torchrun(tmp_path):
    script = shutil.copy(jobs.ROOT / "tests/support/spawning.py", tmp_path)
    environment = beside_torchrun.recording_in(tmp_path / "theirs", {"INIT": f"file://{tmp_path}/store"})
    command = [*beside_torchrun.torchrun_command(1), script]
    succeeded(subprocess.run(command, env=environment, capture_output=True, text=True, timeout=jobs.TIMEOUT))
    file = write(tmp_path, job([sys.executable, str(script)], [1, 1], launch="perPod"))
    succeeded(run(file, "--intercept", env=beside_torchrun.recording_in(tmp_path / "ours")))
    for name, group in [("theirs", "ProcessGroup"), ("ours", "ProcessGroupGradkeel")]:
        assert [(tmp_path / name / rank).read_text() for rank in "01"] == [f"1.5 {group}"] * 2


def test_another_machines_timeouts_wait_for_the_debugger_and_then_run_again(tmp_path):
    code = WITHOUT_PYTORCH + "if rank == 1:\n    breakpoint()\n    time.sleep(999)\ncall(world, _abi.Op.BARRIER)"
    file = write(tmp_path, job([sys.executable, "-c", code], [1, 1], restartStrategy="InPlace"))
    environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path), "PYTHONPATH": str(jobs.ROOT / "tests")}
    environment["GRADKEEL_SECRET"] = "a secret for this test"
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        worker = [file, "--master", f"127.0.0.1:{reservation.getsockname()[1]}", "--worker"]
        with (
            started(*worker, 0, env=environment) as first,
            on_terminal("gradkeel", "run", *worker, 1, env=environment) as terminal,
        ):
            terminal.expect("gradkeel: rank 1 is in the debugger, and no timeout runs")
            stay_past_the_timeouts()
            terminal.command("p 6 * 7")
            terminal.expect("42")
            assert first.poll() is None
            terminal.command("continue")
            assert "timed out after 3 s waiting for rank 1" in jobs.finish(first).stderr


def test_a_monitored_barrier_waits_for_a_rank_in_the_debugger():
    code = f"""
import datetime, pdb, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    breakpoint()
dist.monitored_barrier(timeout=datetime.timedelta(seconds={TIMEOUT_SECONDS}))
"""
    with on_terminal("gradkeel", "run", "--cpu-ranks", 3, "--intercept", "--", sys.executable, "-c", code) as terminal:
        terminal.expect("rank 1 is in the debugger")
        stay_past_the_timeouts()
        terminal.command("continue")
        assert terminal.exit_code() == 0, terminal.screen
