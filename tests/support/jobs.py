"""What most Python tests need: job documents, `gradkeel` as a subprocess, and waiting for a condition."""

import contextlib
import json
import re
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "build/release/dist"
C_RANK = str(ROOT / "build/release/tests/allreduce_in_c")  # prints "sum 3 6" on three ranks
TIMEOUT = 240  # only a broken test ever waits this long
# A line of the summary with which `gradkeel run` ends.
SUMMARY_LINE = r"gradkeel: (?:(?:the run|run \S+): \w+ |  (?:peak [\w ]+|waited for|output): )"
# Python for `ip link set lo up`, in a new network namespace.
LOOPBACK_UP = (
    "import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b'lo'.ljust(16, bytes(1)) + b'\\1' + bytes(23))"
)


def job(command, ranks=(1, 2), name="job", trainer=None, pod=None, **spec):
    container = {"name": "trainer", "image": "gradkeel-example:dev", "command": list(command), **(trainer or {})}
    return {
        "apiVersion": "gradkeel.io/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {
            "workers": [{"cpuRanks": count} for count in ranks],
            "template": {"spec": {"containers": [container], **(pod or {})}},
            "backoffLimit": 0,
            **spec,
        },
    }


def extra(name, program):
    """The path of a program of the list NAME.extra.*, which is installed first if need be."""
    return f"{subprocess.check_output([ROOT / 'scripts/setup', 'extra', name], text=True).strip()}/{program}"


def shell(script):
    return ["sh", "-c", script]


def write(folder, document, name="job.json"):
    path = folder / name
    path.write_text(json.dumps(document))
    return path


def wait_for(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def started(*arguments, prefix=(), **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([*prefix, "gradkeel", "run", *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGKILL)


def finish(process, stdin=None):
    """The run's closing summary is in the result's `summary`, and not in its `stderr`."""
    stdout, stderr = process.communicate(stdin, timeout=TIMEOUT)
    summary = re.search(f"(?:^{SUMMARY_LINE}.*\n)+\\Z", stderr or "", re.M)
    result = subprocess.CompletedProcess(
        process.args, process.returncode, stdout, stderr[: summary.start()] if summary else stderr
    )
    result.summary = summary[0] if summary else ""
    return result


def run(*arguments, stdin="", **options):
    with started(*arguments, stdin=subprocess.PIPE, **options) as process:
        return finish(process, stdin)


def gradkeel(*arguments, stdin="", prefix=(), **options):
    """Any command that ends by itself. Its input is text or bytes."""
    result = subprocess.run(
        [*prefix, "gradkeel", *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        timeout=TIMEOUT,
        **options,
    )
    return subprocess.CompletedProcess(result.args, result.returncode, result.stdout.decode(), result.stderr.decode())


def worker_config(sidecar):
    """The document that a psutil.Process was started with. A setting that has its default is not in it."""
    words = sidecar.cmdline()
    return json.loads(words[words.index("--config") + 1])


def succeeded(result):
    """The lines of its output, sorted."""
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return sorted(result.stdout.splitlines())


# Prints "sum 6 of 3" on three ranks.
ALL_REDUCE = """
import torch, torch.distributed as dist, gradkeel.torch
dist.init_process_group("gradkeel")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("sum", total.item(), "of", dist.get_world_size())
"""
