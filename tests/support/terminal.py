"""A program on a real pseudo-terminal, as a shell starts it in the foreground, and a user who reads and types."""

import contextlib
import os
import pty
import re
import select
import subprocess
import termios
import time

from support.jobs import TIMEOUT

# For a job's timeouts. It is long enough for a loaded machine, where the ranks do not reach a call together.
TIMEOUT_SECONDS = 3


def stay_past_the_timeouts():
    """That nothing happens for this long is what is tested."""
    time.sleep(TIMEOUT_SECONDS + 1.5)


class Terminal:
    def __init__(self, process, controller, follower):
        self.process = process
        self.screen = ""  # all that has been shown, with plain line ends
        self._controller, self._follower = controller, follower
        self._seen = 0

    def _read(self):
        """False if nothing came for a moment."""
        if not select.select([self._controller], [], [], 0.05)[0]:
            return False
        self.screen += os.read(self._controller, 1 << 16).decode(errors="replace").replace("\r", "")
        return True

    def expect(self, pattern):
        """Waits for it to be shown after the last match, and returns its match."""
        deadline = time.monotonic() + TIMEOUT
        while not (found := re.compile(pattern).search(self.screen, self._seen)):
            is_running = self.process.poll() is None and time.monotonic() < deadline
            assert self._read() or is_running, f"there is no {pattern!r} at the end of:\n{self.screen}"
        self._seen = found.end()
        return found

    def type(self, keys):
        os.write(self._controller, keys.encode())

    def command(self, line):
        """Types a line at pdb's next prompt."""
        self.expect(r"\(Pdb\) ")
        self.type(line + "\n")

    def echoes(self):
        return bool(termios.tcgetattr(self._follower)[3] & termios.ECHO)

    def exit_code(self):
        deadline = time.monotonic() + TIMEOUT
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"it has not ended after:\n{self.screen}"
            self._read()
        while self._read():
            pass
        return self.process.returncode


@contextlib.contextmanager
def on_terminal(*command, env=None):
    controller, follower = pty.openpty()
    termios.tcsetwinsize(follower, (24, 200))
    streams = {"stdin": follower, "stdout": follower, "stderr": follower}
    environment = {**(env or os.environ), "TERM": "xterm", "INPUTRC": os.devnull}
    with subprocess.Popen(["setsid", "--ctty", *map(str, command)], env=environment, **streams) as process:
        try:
            yield Terminal(process, controller, follower)
        finally:
            process.terminate()  # torchrun's ranks would outlive a SIGKILL
            os.close(controller)
            os.close(follower)
