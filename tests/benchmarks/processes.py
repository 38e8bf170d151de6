"""Starts the job that a benchmark disturbs."""

import contextlib
import os
import subprocess
import tempfile


@contextlib.contextmanager
def logged_process(command, variables):
    """Stops it at the end. An assertion that fails meanwhile gets the end of its output."""
    environment = {**os.environ, **variables}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        except AssertionError as error:
            log.seek(0)
            error.add_note(log.read()[-4000:])
            raise
        finally:
            process.terminate()
