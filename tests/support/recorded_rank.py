"""A rank for tests of restarts. It sums arrays until it is stopped, and records all that it does. It needs no PyTorch.

Its argument is a folder that all ranks and the test share. rank_records.py is the test's side. With a second
argument, the settings of random_collectives.py, each step also makes random collectives, and has its mismatch in one.

    records                   every rank of every attempt appends a line of JSON for each event
    fault-ATTEMPT-RANK        the fault that this rank commits next, or at its start if the file is there by then
    hold-ATTEMPT              while it exists, that attempt's ranks do not exit once they have stopped training
    finish                    all ranks exit with 0
"""

import array
import ctypes
import itertools
import json
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings

from plain_rank import INT32, MAX, SUM, call

from gradkeel import GradkeelError, _abi
from gradkeel._client import Group, Operation, connect

FOLDER = sys.argv[1]
ATTEMPT, RANK, SIZE = (int(os.environ[name]) for name in ("GRADKEEL_ATTEMPT", "RANK", "WORLD_SIZE"))
MASTER = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
RECORDS = os.open(f"{FOLDER}/records", os.O_WRONLY | os.O_APPEND)
TIMEOUT_MS = 600_000


def record(kind, text=""):
    who = {"attempt": ATTEMPT, "rank": RANK, "size": SIZE, "pod": socket.gethostname()}
    process = {"pid": os.getpid(), "pid_namespace": os.readlink("/proc/self/ns/pid")}
    os.write(
        RECORDS, json.dumps({"kind": kind, "time": time.monotonic(), "text": text, **who, **process}).encode() + b"\n"
    )


def record_life(period):
    """Needs no other rank and no network, so it shows a process that lives on behind a cut."""
    while True:
        record("alive")
        time.sleep(period)


def meet():
    """As with PyTorch's store, rank 0 listens at the master's port and the others read a key there: the attempt."""
    if RANK == 0:
        try:
            store = socket.create_server(("", MASTER[1]))
        except OSError as error:
            record("wrong", f"the master's port is not free: {error}")
            raise
        links = [store.accept()[0] for _ in range(SIZE - 1)]
        for link in links:
            link.sendall(b"%d" % ATTEMPT)
        return store
    while True:
        try:
            with socket.create_connection(MASTER) as link:
                key = link.recv(16)
        except OSError:
            key = b""
        if key:
            if int(key) != ATTEMPT:
                record("wrong", f"read the key of attempt {int(key)}")
            return None
        time.sleep(0.01)


def transfer(group, op, peer, values):
    buffer = ctypes.pointer(_abi.Buffer(values.buffer_info()[0], len(values) * values.itemsize))
    side = {"inputs": buffer, "input_count": 1} if op == _abi.Op.SEND else {"outputs": buffer, "output_count": 1}
    return Operation(group, _abi.Call(size=ctypes.sizeof(_abi.Call), op=op, type=INT32, peer=peer, **side), values)


def send_attempt(group):
    return transfer(group, _abi.Op.SEND, (RANK + 1) % SIZE, array.array("i", [ATTEMPT]))


def receive_attempt(group, own_send):
    received = array.array("i", [-1])
    transfer(group, _abi.Op.RECV, (RANK - 1) % SIZE, received).wait()
    if received[0] != ATTEMPT:
        record("wrong", f"received a message of attempt {received[0]}")
    own_send.wait()


def leave_orphan(store):
    """A daemon with all of this rank's descriptors. That of rank 0 keeps the port, and serves this attempt's key."""
    warnings.filterwarnings("ignore", ".*use of fork")
    if (child := os.fork()) != 0:
        os.waitpid(child, 0)
        return
    os.setsid()
    if os.fork() != 0:
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    record("orphan")
    threading.Thread(target=record_life, args=(0.01,)).start()
    while store:
        store.accept()[0].sendall(b"%d" % ATTEMPT)
    threading.Event().wait()


def take_fault(store=None):
    path = f"{FOLDER}/fault-{ATTEMPT}-{RANK}"
    if not os.path.exists(path):
        return ""
    with open(path) as file:
        fault = file.read()
    os.unlink(path)
    record("fault", fault)
    if fault == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Event().wait()
    elif fault == "orphan":
        leave_orphan(store)
    elif fault.startswith("exit"):
        print("giving up")
        sys.exit(int(fault.split()[1]))
    return fault


def random_collectives(client):
    from random_collectives import RandomCollectives  # here, since it needs a newer Python than some of the tests have

    return RandomCollectives(client, sys.argv[2], FOLDER)


def train(store):
    client = connect()
    client.check_rank_and_size(RANK, SIZE)
    world = Group(client, "world", range(SIZE), TIMEOUT_MS)
    backwards = Group(client, "backwards", range(SIZE)[::-1], TIMEOUT_MS)
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    if SIZE > 1:
        receive_attempt(world, send_attempt(world))
        pending = send_attempt(world)  # so that a fault leaves a message that a later attempt could receive
    collectives = random_collectives(client) if sys.argv[2:] else None
    counts = random.Random(ATTEMPT)
    for step in itertools.count():
        fault = take_fault(store)
        if collectives:
            collectives.step(fault)
            fault = ""
        count = counts.choice([1, 1000, 1000, 100_000]) + (fault == "count")
        shared = ATTEMPT * 1000 + step % 1000
        # The first two say whether to stop, so that all ranks do so after the same step.
        values = array.array("i", [len(signals), os.path.exists(f"{FOLDER}/finish")])
        values += array.array("i", [shared + RANK]) * count
        group = backwards if fault == "group" else world
        call(group, _abi.Op.ALLREDUCE, values, reduction=MAX if fault == "reduction" else SUM)
        if values[2:] != array.array("i", [shared * SIZE + sum(range(SIZE))]) * count:
            record("wrong", f"the sum of step {step} begins with {values[2]}")
        record("step")
        if values[0] or values[1]:
            if SIZE > 1:
                receive_attempt(world, pending)
            record("saved" if values[0] else "finished")
            return
        time.sleep(0.03)


def main():
    record("start")
    threading.Thread(target=record_life, args=(0.1,), daemon=True).start()
    take_fault()
    code = 0
    try:
        train(meet())
    except (GradkeelError, AssertionError) as error:
        record("wrong" if isinstance(error, AssertionError) else "error", str(error))
        code = 1
    record("stopping")
    while os.path.exists(f"{FOLDER}/hold-{ATTEMPT}"):
        time.sleep(0.01)
    sys.exit(code)


if __name__ == "__main__":
    main()
