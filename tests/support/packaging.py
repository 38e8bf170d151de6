"""gradkeel as a user gets it: from a repository, into an environment that knows nothing of the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.jobs import DIST, ROOT

READELF = shutil.which("x86_64-conda-linux-gnu-readelf")


def outside(**variables):
    """This environment, without what scripts/dev adds to it."""
    cache = os.environ["GRADKEEL_CACHE"]
    added = ("PYTHONPATH", "CC", "CXX", "CMAKE_PREFIX_PATH")
    kept = {name: value for name, value in os.environ.items() if name not in added and not name.startswith("CCACHE_")}
    path = [folder for folder in kept["PATH"].split(":") if not folder.startswith((str(DIST), f"{cache}/toolchain"))]
    return {**kept, "PATH": ":".join(path), **variables}


def call(*command, env=None, cwd="/"):
    result = subprocess.run(command, env=env or outside(), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result.stdout


def repository_in(folder):
    """A repository of the working tree, so that changes are tested before they are committed."""
    shutil.copytree(
        ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".git", "build", "*_cache", "__pycache__")
    )
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in [["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message", "Snapshot"]]:
        call(*git, *arguments)
    return folder


def wheel_in(folder):
    source = repository_in(folder / "source")
    call(sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder, source)
    shutil.rmtree(source)
    [wheel] = folder.glob("gradkeel-*-py3-none-linux_x86_64.whl")
    return wheel


def install(folder, requirement):
    """The environment borrows the toolchain's PyTorch, which has no gradkeel beside it. Returns the package."""
    call(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder)
    call(folder / "bin/python", "-m", "pip", "install", "--no-cache-dir", requirement)
    return next(folder.glob("lib/python*/site-packages/gradkeel"))


def assert_self_contained(prefix):
    """The programs load nothing but the system's libraries and their own."""
    loaded = re.findall(r"=> (\S+)", call("ldd", *(prefix / "bin").iterdir()))
    assert loaded
    for program in ["gradkeel", "gradkeel-sidecar"]:
        (run_path,) = re.findall(r"rpath: \[(.*)\]", call(READELF, "--dynamic", prefix / "bin" / program))
        assert all(folder.startswith("$ORIGIN/") for folder in run_path.split(":")), run_path
    assert [path for path in loaded if not re.match(f"(/usr)?/lib|{re.escape(str(prefix))}/", path)] == []


def assert_trains_the_example(environment: Path):
    shutil.copy(ROOT / "examples/digits.py", environment)
    activated = outside(PATH=f"{environment}/bin:/usr/bin:/bin")
    command = ["gradkeel", "run", "--cpu-ranks", "2", "--", "python", "digits.py", "--epochs", "5"]
    output = call(*command, env=activated, cwd=environment)
    assert float(re.search(r"accuracy ([\d.]+)% .* with 2 ranks", output)[1]) >= 90
