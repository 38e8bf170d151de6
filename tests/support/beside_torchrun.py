"""Runs one script under `torchrun` with Gloo and under `gradkeel run --intercept`, to show that the two agree.

    results = agreed_results(tmp_path, '''
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        record(total=total.item())
    ''')
    assert results == [{"total": 2.0}] * 2

The script, and any process that it spawns, has a function `record(**values)`, which notes JSON values for the rank in
$RANK. A run costs an import of PyTorch for each rank, and torchrun's own, so put many checks into one script.
"""

import json
import os
import subprocess
import sys
import textwrap

from support import jobs

# It is a single line, so that a traceback's line numbers are those of a script that starts with a line break.
_DEFINE_RECORD = (
    "record = lambda **values: print(__import__('json').dumps(values), flush=True, "
    "file=open('{RECORDS}/{RANK}'.format_map(__import__('os').environ), 'a'))"
)


def write_script(folder, source):
    path = folder / "script.py"
    path.write_text(_DEFINE_RECORD + "\n" + textwrap.dedent(source).removeprefix("\n"))
    return path


def torchrun_command(ranks, python=sys.executable):
    """It uses only loopback. Gloo does too, in the environment from `recording_in`."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [str(python), "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]


def recording_in(folder, env=None):
    """The environment of a run whose ranks record in this new folder."""
    folder.mkdir()
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "RECORDS": str(folder), **(env or {})}


def recorded_in(folder):
    """A dict of all the values that a rank has recorded, for each rank that has recorded any, in order."""
    files = sorted(folder.iterdir(), key=lambda path: int(path.name))
    return [{k: v for line in each.read_text().splitlines() for k, v in json.loads(line).items()} for each in files]


def under_torchrun(folder, source, ranks=2, flags=(), arguments=(), env=None):
    """The finished process, and what its ranks recorded. It may have failed."""
    command = [*torchrun_command(ranks), *flags, write_script(folder, source), *arguments]
    environment = recording_in(folder / "torchrun", env)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": jobs.TIMEOUT}
    return subprocess.run(list(map(str, command)), env=environment, **options), recorded_in(folder / "torchrun")


def under_gradkeel(folder, source, ranks=2, flags=(), arguments=(), env=None):
    """Likewise."""
    command = ["--cpu-ranks", ranks, "--intercept", *flags, "--", sys.executable, write_script(folder, source)]
    return jobs.run(*command, *arguments, env=recording_in(folder / "gradkeel", env)), recorded_in(folder / "gradkeel")


def agreed_results(folder, source, ranks=2, torchrun_flags=(), gradkeel_flags=(), arguments=(), env=None):
    """Checks that both runs succeed and record the same, and returns that."""
    process, theirs = under_torchrun(folder, source, ranks, torchrun_flags, arguments, env)
    jobs.succeeded(process)
    process, ours = under_gradkeel(folder, source, ranks, gradkeel_flags, arguments, env)
    jobs.succeeded(process)
    assert ours, "the script has recorded nothing"
    assert ours == theirs, f"gradkeel's ranks recorded\n{ours}\nand torchrun's\n{theirs}"
    return ours
