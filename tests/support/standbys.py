"""Runs a script under `gradkeel run --max-restarts`, with tiny installed packages, and kills it when the test says."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from support import jobs
from support.process_tree import descendants_named

# Each package notes who imported it.
PACKAGE = """\
import os
with open("/proc/self/comm") as _name:
    WARM = _name.read().startswith("standby")
open(f"{folder}/imported/{{__name__}}.{{os.getpid()}}", "w").close()
"""

# The user's module `probe`. It writes down what the script saw, and waits until the test kills it or lets it go on.
PROBE = """\
import json, os, time
def report(**facts):
    import last
    name = f"{folder}/reports/{{os.environ['GRADKEEL_ATTEMPT']}}.{{os.environ['RANK']}}"
    with open(name + ".part", "w") as file:
        json.dump({{"pid": os.getpid(), "warm": last.WARM, **facts}}, file, default=repr)
    os.rename(name + ".part", name)
    while not os.path.exists(f"{folder}/reports/go"):
        time.sleep(0.02)
"""


class Project:
    """A user's folder, and a site-packages folder. `report()` imports the installed package `last`."""

    def __init__(self, folder, python=sys.executable):
        self.folder, self.python, self.code = folder, python, folder / "code"
        self.env = {**os.environ, "PYTHONUSERBASE": str(folder / "base"), "GRADKEEL_BACKOFF_SECONDS": "0"}
        self.env.pop("PYTHONNOUSERSITE", None)
        site = subprocess.check_output([python, "-m", "site", "--user-site"], env=self.env, text=True)
        self.site = Path(site.strip())
        self.install("last")
        self.write("probe.py", PROBE.format(folder=folder))

    def write(self, name, text):
        path = self.code / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755)
        return path

    def install(self, module, text=""):
        path = self.site / module.replace(".", "/") / "__init__.py"
        return self.write(path, PACKAGE.format(folder=self.folder) + textwrap.dedent(text))

    @contextlib.contextmanager
    def run(self, *command, ranks=1, restarts=1, flags=(), devices=(), **options):
        """Without a command, it runs train.py."""
        for name in ("reports", "imported"):
            (self.folder / name).mkdir(exist_ok=True)
            for old in (self.folder / name).iterdir():
                old.unlink()
        command = command or (self.python, "train.py")
        with open(self.folder / "stdout", "w") as stdout, open(self.folder / "stderr", "w") as stderr:
            options = {"cwd": self.code, "env": self.env, "stdout": stdout, "stderr": stderr, **options}
            words = [*(devices or ["--cpu-ranks", ranks]), "--max-restarts", restarts, *flags, "--", *command]
            with jobs.started(*words, **options) as process:
                yield Run(self.folder, process, ranks)


class Run:
    def __init__(self, folder, process, ranks):
        self.folder, self.process, self.ranks = folder, process, ranks
        self.attempt = 0

    def text(self, stream="stderr"):
        return (self.folder / stream).read_text()

    def wait_for(self, condition, what):
        def check():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"the run ended without {what}:\n{self.text()}"
            return result

        return jobs.wait_for(check, what)

    def said(self, pattern):
        """Waits for one of gradkeel's own lines."""
        return self.wait_for(lambda: re.search(f"^gradkeel: .*{pattern}", self.text(), re.MULTILINE), pattern)

    def report(self, rank=0):
        """What that rank of the present attempt saw."""
        path = self.folder / f"reports/{self.attempt}.{rank}"
        self.wait_for(path.exists, f"the report {path.name}")
        return json.loads(path.read_text())

    def importers(self, module):
        """The ids of the processes that have imported it."""
        paths = (self.folder / "imported").iterdir()
        return {int(path.suffix[1:]) for path in paths if path.stem == module}

    def standbys(self, name="standby"):
        """Those that are asleep under that name, the oldest first."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == name and process.status() == psutil.STATUS_SLEEPING:
                    found.append(process)
        return sorted(found, key=lambda each: each.create_time())

    def await_standbys(self, module="last", each=1):
        """Waits until every rank has so many that are ready, and all that are ready have imported the module."""

        def check():
            ready = self.standbys()
            places = [standby.environ().get("LOCAL_RANK") for standby in ready]
            enough = all(places.count(place) >= each for place in places) and len(set(places)) == self.ranks
            return enough and {standby.pid for standby in ready} <= self.importers(module) and ready

        self.report()
        return self.wait_for(check, "standbys")

    def restart(self):
        """Kills rank 0, and returns its report from the next attempt."""
        reports = [self.report(rank) for rank in range(self.ranks)]
        os.kill(reports[0]["pid"], signal.SIGKILL)
        self.attempt += 1
        return self.report()

    def restart_warm(self, module="last"):
        self.await_standbys(module)
        # An older standby may be catching up just now, and be the one that is taken.
        standbys = descendants_named(self.process, lambda name: name.startswith("standby"))
        report = self.restart()
        assert report["pid"] in [each.pid for each in standbys], self.text()
        return report

    def finish(self):
        """Lets the script go on, and returns the run's exit code."""
        (self.folder / "reports/go").touch()
        return self.process.wait(jobs.TIMEOUT)
