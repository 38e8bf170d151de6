"""Ranks that use several groups. The first argument names the function to run. It needs no PyTorch."""

import array
import contextlib
import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from gradkeel import GradkeelError, _abi, _lingering
from gradkeel._abi import Op
from gradkeel._client import Group, Operation, connect
from support.plain_rank import call

client = connect()
rank = client.rank


def group(name, timeout_ms=1_800_000):
    return Group(client, name, range(client.world_size), timeout_ms)


def barrier(on):
    call(on, Op.BARRIER)


def uses_every_thread():
    barriers = [
        Operation(group(name), _abi.Call(ctypes.sizeof(_abi.Call), 0, Op.BARRIER), None)
        for name in ("ab" if rank == 0 else "ba")
    ]
    for each in barriers:
        each.wait()
    for sender in (0, 1):
        call(world, Op.SEND if rank == sender else Op.RECV, array.array("i", [1]), peer=1 - rank)


def stuck_in_a_loader():
    time.sleep(999)


def times_out(then):
    """Rank 1 never comes. Rank 0 lets the error end it, or tries for ever, or fails later by its own fault."""
    short = group("short", 300)
    if rank == 1:
        stuck_in_a_loader()
    if then == "lingers":
        _lingering.GRACE_SECONDS = 0.1
        threading.Thread(target=stuck_in_a_loader).start()
    while then not in ("raises", "lingers"):
        with contextlib.suppress(GradkeelError):
            barrier(short)
        if then == "crashes":
            barrier(Group(client, "alone", [0], -1))
            sys.exit(7)
        time.sleep(0.1)
    barrier(short)


def deadlocks():
    """The call is made on a thread that the main one waits for, beside others that only wait for work."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    with ThreadPoolExecutor(1) as idle, ThreadPoolExecutor(1) as busy:
        idle.submit(int)
        busy.submit(barrier, group(str(rank))).result()


def looks_deadlocked():
    """Each rank waits for the other, while the thread that will free it sleeps."""
    groups = [group("a"), group("b")]
    late = threading.Timer(2, barrier, [groups[1 - rank]])
    late.start()
    barrier(groups[rank])
    late.join()
    print("done")


if __name__ == "__main__":
    world = group("world")
    barrier(world)
    globals()[sys.argv[1]](*sys.argv[2:])
