"""Runs `gradkeel plan`, and writes model files for it."""

import json
import math
import struct
import subprocess

from support import jobs

ELEMENT_BYTES = {"F32": 4, "BF16": 2, "I64": 8, "I32": 4, "U8": 1, "F8_E4M3": 1}


def plan(*arguments, stdin=""):
    command = ["gradkeel", "plan", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=jobs.TIMEOUT)


def printed(*arguments, **options):
    result = plan(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def planned(model, *arguments, devices=3, **options):
    return json.loads(printed(model, "--devices", devices, "-o", "json", *arguments, **options))


def owned(*arguments, **options):
    return [device["bytes"] for device in planned(*arguments, **options)["devices"]]


def refusal(*arguments, **options):
    result = plan(*arguments, **options)
    assert (result.returncode, result.stdout) == (2, "")
    return result.stderr


def as_list(tensors):
    return [{"name": name, "shape": shape, "dtype": dtype} for name, (dtype, shape) in tensors.items()]


def with_length(header):
    return struct.pack("<Q", len(header)) + header.encode()


def safetensors(path, tensors, altered=()):
    """The data is a hole in the file, so its size costs nothing. Only the `altered` tensors end in a byte of 1."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    with path.open("wb") as file:
        start = file.write(with_length(json.dumps(header) + "  "))
        file.truncate(start + end)
        for name in altered:
            file.seek(start + header[name]["data_offsets"][1] - 1)
            file.write(b"\x01")
    return path


def assert_pytorch_agrees(folder, cases):
    """See allocated_by_pytorch.py."""
    # Without -P, this folder's packaging.py would hide the library of that name.
    program = [jobs.extra("frameworks", "python"), "-P", jobs.ROOT / "tests/support/allocated_by_pytorch.py", folder]
    result = subprocess.run(
        ["gradkeel", "run", "--cpu-ranks=2", "--", *program, *cases], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    assert result.stdout.count("agrees: ") == len(cases)
