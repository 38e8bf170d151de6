"""`python -m gradkeel._snapshots [--job-goes-on]`, which only the launcher runs. See exit.py."""

from __future__ import annotations

import os
import signal
import sys

from . import exit as exit_program
from .memory import SidecarMemory
from .parts import CheckpointError, tell


def main(arguments: list[str]) -> int:
    # Slurm and systemd signal every process of a job. The launcher ends this one with SIGKILL when time is up.
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)

    socket_path = os.environ.get("GRADKEEL_SOCKET")
    if arguments not in ([], ["--job-goes-on"]) or not socket_path:
        tell("usage: GRADKEEL_SOCKET=PATH python -m gradkeel._snapshots [--job-goes-on]")
        return 2

    def connect() -> SidecarMemory:
        try:
            return SidecarMemory(socket_path)
        except OSError as error:
            raise CheckpointError(f"gradkeel: cannot reach the sidecar's snapshots at {socket_path}: {error}") from None

    try:
        return 0 if exit_program.run(connect, job_goes_on=bool(arguments)) else 1
    except CheckpointError as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
