"""Runs clang-tidy on each file of a build that has not passed with the same inputs before.

tidy.py BUILD_FOLDER CACHE_FOLDER

Most of a file's time goes into its headers, so files of one folder and object are first checked as one text. If that
fails, for a finding or because their names collide, each is checked alone, and only that result counts. A batch
misses one finding: a `using` declaration that only a later file of the batch uses.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
UNITY_FILE = re.compile(r"/Unity/unity_\w+\.(c|cxx)$")  # as CMake names them

Entry = dict[str, str]  # of compile_commands.json


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def files_read(build: Path) -> dict[str, list[str]]:
    """For each object file, its source and all the headers that the compiler read for it."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    records = (record.splitlines() for record in listing.strip().split("\n\n"))
    return {head.split(": #deps")[0]: [line.strip() for line in lines] for head, *lines in records}


def for_each_source(entry: Entry) -> list[Entry]:
    """A unity file only includes sources. Each gets its command."""
    unit = entry["file"]
    if not UNITY_FILE.search(unit):
        return [entry]
    sources = re.findall(r'^#include "(.*)"', Path(unit).read_text(), re.M)
    return [{**entry, "file": source, "command": entry["command"].replace(unit, source)} for source in sources]


def prepare_for_clang(entries: list[Entry], folder: Path) -> None:
    """Writes the build's commands with Clang's own precompiled headers in place of GCC's."""
    gccs = re.compile(r" -include \S+cmake_pch\.hxx")

    @functools.cache
    def header_for(*flags: str) -> Path:  # Clang refuses a header that was made with other flags
        header = folder / f"standard{''.join(flags)}.pch"
        compiler = ["clang-22", "--target=x86_64-conda-linux-gnu", "-fpch-instantiate-templates"]
        subprocess.run([*compiler, *flags, "-x", "c++-header", ROOT / "cmake/standard.h", "-o", header], check=True)
        return header

    def for_clang(command: str) -> str:
        flags = [word for word in command.split() if word.startswith(("-O", "-std", "-fPIC", "-fstack"))]
        return gccs.sub(lambda _: f" -include-pch {header_for(*flags)}", command)

    commands = [{**entry, "command": for_clang(entry["command"])} for entry in entries]
    (folder / "compile_commands.json").write_text(json.dumps(commands))


def in_batches(entries: list[Entry]) -> list[list[Entry]]:
    """The files of a batch share their folder, and the object that they are compiled into."""
    alike = defaultdict(list)
    for entry in entries:
        alike[os.path.dirname(entry["file"]), entry["output"]].append(entry)
    return list(alike.values())


def run_tidy(batch: list[Entry], scratch: Path) -> subprocess.CompletedProcess[str]:
    """clang-tidy reads the whole batch under the first file's name, since some checks ignore included files."""
    first = batch[0]["file"]
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        text, overlay = Path(folder, "text"), Path(folder, "overlay.json")
        text.write_bytes(b"\n".join(Path(entry["file"]).read_bytes() for entry in batch))
        replaced = {"type": "file", "name": first, "external-contents": str(text)}
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": [replaced]}))
        command = ["clang-tidy", "--quiet", "-p", str(scratch), f"--vfsoverlay={overlay}", first]
        return subprocess.run(command, capture_output=True, text=True)


def passing(batch: list[Entry], scratch: Path) -> list[Entry]:
    """The files of the batch that pass. It prints the findings in the others."""
    result = run_tidy(batch, scratch)
    if result.returncode == 0:
        return batch
    if len(batch) > 1:
        return [entry for entry in batch if passing([entry], scratch)]
    print(result.stdout or result.stderr, flush=True)
    return []


def main(build: Path, cache: Path, scratch: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    inputs = files_read(build)
    setting = [subprocess.check_output(["clang-tidy", "--version"], text=True), digest_of(ROOT / ".clang-tidy")]
    setting.append(digest_of(ROOT / "cmake/standard.h"))

    def mark_of_passing(entry: Entry) -> Path:
        names = inputs[os.path.relpath(build / entry["output"], build)]
        sources = [digest_of(build / name) for name in names if not UNITY_FILE.search(name)]  # it names the checkout
        key = json.dumps([setting, entry["command"].replace(str(ROOT), ""), sources])
        return cache / hashlib.sha256(key.encode()).hexdigest()

    def count_failures(batch: list[Entry]) -> int:
        passed = passing(batch, scratch)
        for entry in passed:
            mark_of_passing(entry).touch()
        return len(batch) - len(passed)

    units = json.loads((build / "compile_commands.json").read_text())
    entries = [entry for unit in units for entry in for_each_source(unit)]
    unchecked = [entry for entry in entries if not mark_of_passing(entry).exists()]
    prepare_for_clang(entries, scratch)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = sum(pool.map(count_failures, in_batches(unchecked)))
    print(f"clang-tidy found problems in {failures} of {len(entries)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(temporary)))
