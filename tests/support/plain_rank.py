"""A rank that all-reduces arrays for ever and checks the sums, until a test injects a fault. It needs no PyTorch.

Its argument is a folder, where a file named after its rank holds the next fault. It prints each event with its time.
"""

import array
import ctypes
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

from gradkeel import GradkeelError, _abi
from gradkeel._client import Group, Operation, connect

INT32, SUM, MAX = 9, 0, 5


def say(event, text=""):
    print(event, time.monotonic(), os.getpid(), text.replace("\n", " | "))


def call(group, op, values=None, **fields):
    request = _abi.Call(size=ctypes.sizeof(_abi.Call), op=op, type=INT32, **fields)
    if values is not None:
        address, count = values.buffer_info()
        request.inputs = request.outputs = ctypes.pointer(_abi.Buffer(address, count * values.itemsize))
        request.input_count = request.output_count = 1
    Operation(group, request, values).wait()


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print("about to hang")
    time.sleep(999)


def take_fault(path):
    if not path.exists():
        return ""
    fault = path.read_text()
    path.unlink()
    say("fault", fault)
    if fault == "skip":
        hang()
    elif fault == "delay":
        time.sleep(0.3)
    elif fault.startswith("exit"):
        print("giving up")
        sys.exit(int(fault.split()[1]))
    return fault


def main():
    # The launcher asks the survivors of a fault to stop at once, but the test needs this one to print its error.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    client = connect()
    rank, size = client.rank, client.world_size
    world = Group(client, "world", range(size), 1_800_000)
    backwards = Group(client, "backwards", range(size)[::-1], 1_800_000)
    counts = random.Random(os.environ["GRADKEEL_ATTEMPT"])
    own = values = None
    try:
        call(world, _abi.Op.BARRIER)
        say("ready")
        for step in itertools.count():
            fault = take_fault(Path(sys.argv[1], str(rank)))
            count = counts.choice([1, 1000, 300_000]) + (fault == "count")
            own = array.array("i", [step % 1000 + rank]) * count
            values = own[:]
            group = backwards if fault == "group" else world
            call(group, _abi.Op.ALLREDUCE, values, reduction=MAX if fault == "reduction" else SUM)
            if values != array.array("i", [step % 1000 * size + sum(range(size))]) * count:
                say("wrong")
            if step % 8 == 0:
                say("step")
            time.sleep(0.01)
    except GradkeelError as error:
        say("error" if values == own else "error-after-change", str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
