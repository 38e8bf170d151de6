"""What the tests of saves on disk share. A part is just bytes here, so no PyTorch runs."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from gradkeel._snapshots import disk
from gradkeel._snapshots.parts import Part, Save
from support import jobs

RANKS = 2
CLAIM_FILES = {"gradkeel.lock", "gradkeel-owner.json"}
SYSTEM_CALLS = "open close write fsync fdatasync posix_fadvise replace rename unlink mkdir rmdir listdir fstat".split()  # noqa: SIM905


def save_at(step):
    return Save(step, step, "0123abcd")


def bytes_of(step, rank, size=300):
    return random.Random(f"{step} {rank}").randbytes(size)


def write(settings, step, rank, size=300, ranks=RANKS, **options):
    part = Part("main", save_at(step), rank, ranks, size, settings)
    return disk.write_part(part, memoryview(bytes_of(step, rank, size)), **options)


def write_save(settings, *steps):
    for step, rank in itertools.product(steps, range(RANKS)):
        write(settings, step, rank)


def folder(settings, step):
    return Path(settings.path, str(save_at(step)))


def steps_with_folders(settings):
    return sorted(Save.parse(name).step for name in os.listdir(settings.path) if name not in CLAIM_FILES)


def verified_steps(path):
    """Newest first. Every listed save must hold exactly what was written."""
    saves = disk.list_saves(str(path))
    for stored, rank in itertools.product(saves, range(RANKS)):
        assert stored.open(rank)[:] == bytes_of(stored.save.step, rank)
    return [stored.save.step for stored in saves]


def temporary_files(path):
    return list(Path(path).rglob("*.tmp"))


def make_old(*paths, seconds=7200):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


@contextlib.contextmanager
def before_each_system_call(hook):
    """Calls hook(number, name, arguments). The hook's own calls do not count."""
    numbers, inside = itertools.count(), False

    def wrap(name, real):
        def call(*arguments, **options):
            nonlocal inside
            if not inside:
                inside = True
                try:
                    hook(next(numbers), name, arguments)
                finally:
                    inside = False
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in SYSTEM_CALLS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


def python(program, *arguments, prefix=(), **options):
    preamble = "import os, sys; from gradkeel._snapshots import disk; from gradkeel._snapshots.parts import *\n"
    command = [*prefix, sys.executable, "-c", preamble + textwrap.dedent(program), *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(jobs.ROOT / "trainer/python")}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, **options
    )


def lines_of(process):
    output, _ = process.communicate(timeout=jobs.TIMEOUT)
    assert process.returncode == 0, output
    return output.splitlines()
