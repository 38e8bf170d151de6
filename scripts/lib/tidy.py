"""Runs clang-tidy on each file of a build that has not passed with the same inputs before.

tidy.py BUILD_FOLDER CACHE_FOLDER
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def files_read(build: Path) -> dict[str, list[str]]:
    """For each object file, its source and all the headers that the compiler read for it."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    records = (record.splitlines() for record in listing.strip().split("\n\n"))
    return {head.split(": #deps")[0]: [line.strip() for line in lines] for head, *lines in records}


def prepare_for_clang(entries: list[dict[str, str]], folder: Path) -> None:
    """Writes the build's commands with Clang's own precompiled header in place of GCC's."""
    gccs = re.compile(r" -include \S+cmake_pch\.hxx")
    sample = next(entry["command"] for entry in entries if gccs.search(entry["command"]))
    flags = [word for word in sample.split() if word.startswith(("-O", "-std", "-fPIC", "-fstack"))]
    header = folder / "standard.pch"
    compiler = ["clang-22", "--target=x86_64-conda-linux-gnu", "-fpch-instantiate-templates"]
    subprocess.run([*compiler, *flags, "-x", "c++-header", ROOT / "cmake/standard.h", "-o", header], check=True)
    commands = [{**entry, "command": gccs.sub(f" -include-pch {header}", entry["command"])} for entry in entries]
    (folder / "compile_commands.json").write_text(json.dumps(commands))


def main(build: Path, cache: Path, scratch: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    inputs = files_read(build)
    setting = [subprocess.check_output(["clang-tidy", "--version"], text=True), digest_of(ROOT / ".clang-tidy")]
    setting.append(digest_of(ROOT / "cmake/standard.h"))
    arguments = ["--quiet", "-p", str(scratch)]

    def check(entry: dict[str, str]) -> bool:
        sources = [digest_of(build / name) for name in inputs[os.path.relpath(build / entry["output"], build)]]
        key = json.dumps([setting, entry["command"].replace(str(ROOT), ""), sources])
        passed = cache / hashlib.sha256(key.encode()).hexdigest()
        if passed.exists():
            return True
        result = subprocess.run(["clang-tidy", *arguments, entry["file"]], capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        passed.touch()
        return True

    entries = json.loads((build / "compile_commands.json").read_text())
    prepare_for_clang(entries, scratch)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, entries)).count(False)
    print(f"clang-tidy found problems in {failures} of {len(entries)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(temporary)))
