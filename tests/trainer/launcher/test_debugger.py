"""pdb in any rank, through a real terminal."""

import signal
import sys

from support import beside_torchrun, jobs
from support.jobs import job, run, started, succeeded, write
from support.terminal import TIMEOUT_SECONDS, on_terminal, stay_past_the_timeouts

WITH_PYTORCH = """
import datetime, pdb, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
value = torch.tensor([rank + 1])
dist.breakpoint(rank=1)
dist.all_reduce(value)
record(first=value.item())
if rank == 1:
    breakpoint()
dist.all_reduce(value, async_op=True).wait(datetime.timedelta(seconds=float(sys.argv[1])))
record(second=value.item())
dist.destroy_process_group()
"""


def python(code):
    return [sys.executable, "-c", code]


def test_both_kinds_of_breakpoint_work_on_rank_1_as_under_torchrun(tmp_path):
    script = beside_torchrun.write_script(tmp_path, WITH_PYTORCH)
    timeouts = ["--hang-timeout", TIMEOUT_SECONDS, "--stall-timeout", TIMEOUT_SECONDS]
    ours = ["gradkeel", "run", "--cpu-ranks", 2, "--intercept", *timeouts, "--", sys.executable]
    commands = {
        "torchrun": [*beside_torchrun.torchrun_command(2), script, jobs.TIMEOUT],
        "gradkeel": [*ours, script, TIMEOUT_SECONDS],
    }
    for name, command in commands.items():
        with on_terminal(*command, env=beside_torchrun.recording_in(tmp_path / name)) as terminal:
            terminal.command("up")
            terminal.command("p f'rank is {rank}', value.add_(10)")
            terminal.expect(r"\('rank is 1', tensor\(\[12\]\)\)")
            terminal.command("continue")
            terminal.command("p value.add_(100)")
            terminal.expect(r"tensor\(\[113\]\)")
            if name == "gradkeel":
                stay_past_the_timeouts()
            terminal.command("continue")
            assert terminal.exit_code() == 0, terminal.screen
        assert beside_torchrun.recorded_in(tmp_path / name) == [{"first": 13, "second": 126}] * 2


def test_ranks_take_turns_and_ctrl_c_ends_the_run_with_the_terminal_as_it_was(tmp_path):
    code = "import os; rank = os.environ['RANK']; os.write(2, b'\\r10%')\n" + "breakpoint()\npass\n" * 2
    file = write(tmp_path, job(python(code), [3], pod={"terminationGracePeriodSeconds": 999}))
    with on_terminal("gradkeel", "run", file) as terminal:
        seen = []
        while len(set(seen)) < 3:
            rank = terminal.expect(r"\[rank (\d)\] \S*\(Pdb\) ")[1]
            terminal.type("p 'I am ' + rank\n")
            terminal.expect(f"I am {rank}")
            seen.append(rank)
            if len(set(seen)) < 3:
                terminal.command("continue")
        terminal.expect(r"\(Pdb\) ")
        assert not terminal.echoes(), "readline edits the line"
        terminal.type("\x03")
        assert terminal.exit_code() in (128 + signal.SIGINT, 128 + signal.SIGTERM, 1)
        assert terminal.echoes()
        assert "stopped by signal 2" in terminal.screen


def test_commands_may_come_from_a_pipe_and_reach_a_child_of_multiprocessing():
    code = """
import multiprocessing, os
def child(number):
    breakpoint()
    print("done", number)
if os.environ["RANK"] == "1":
    for number in (5, 6):
        process = multiprocessing.get_context("fork").Process(target=child, args=[number])
        process.start()
        process.join()
"""
    result = run("--cpu-ranks", 2, "--", *python(code), stdin="p number * 11\nc\np number * 11\nc\n")
    assert [word for word in " ".join(succeeded(result)).split() if word.isdigit()] == ["55", "66", "5", "6"]


def test_a_breakpoint_without_input_says_so():
    with started("--cpu-ranks", 1, "--", *python("breakpoint()\npass")) as process:
        result = jobs.finish(process)
    assert result.returncode == 1
    assert "rank 0 has reached a breakpoint, but has no input" in result.stderr
