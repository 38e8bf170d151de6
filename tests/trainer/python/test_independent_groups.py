"""Habits with several groups, threads and timeouts, which must give what they give under torchrun with Gloo."""

from support.beside_torchrun import agreed_results

SCRIPT = """
import re, threading, time
from datetime import timedelta
from torch.distributed.distributed_c10d import _set_pg_timeout
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
SHORT = timedelta(milliseconds=300)

def total(group=None):
    dist.all_reduce(tensor := torch.ones(1), group=group)
    return tensor.item()

def error_of(call, *phrases):
    try:
        call()
    except RuntimeError as error:
        return [re.search(phrase, str(error), re.I) is not None for phrase in phrases]

# A thread logs on a group of its own. Only on rank 0 does it come before the main thread's call.
side, logged, has_started = dist.new_group(), [], threading.Event()
def log():
    work = dist.all_reduce(counter := torch.ones(1), group=side, async_op=True)
    has_started.set()
    work.wait()
    logged.append(counter.item())
thread = threading.Thread(target=log)
if rank == 0:
    thread.start()
    has_started.wait()
trained = total()
if rank != 0:
    thread.start()
thread.join()
record(two_threads=[logged[0], trained])

# The future of a call that waits holds up no other group's.
waiting = dist.all_reduce(torch.ones(1), group=side, async_op=True).get_future() if rank == 0 else None
if rank != 0:
    time.sleep(0.2)
dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
dist.barrier()
record(futures=(waiting.wait()[0].item() if rank == 0 else total(side)))

# The others go straight on to the world, so until the timeout the ranks wait for each other.
group = dist.new_group()
_set_pg_timeout(timedelta(seconds=1), group)
if rank == 0:
    record(timeout=error_of(lambda: total(group), "timed out"), again=error_of(lambda: total(group)))
record(after_timeout=[total(), total(side)])
dist.destroy_process_group(group)

group = dist.new_group()
dist.monitored_barrier(group, timedelta(minutes=2))
dist.monitored_barrier(group, timedelta(minutes=2), wait_all_ranks=True)
if rank == 0:
    record(zero=error_of(lambda: dist.monitored_barrier(group, timedelta(0)), "Rank 0 timed out in monitoredBarrier"))

# Rank 1 never comes.
group = dist.new_group()
dist.barrier()
if rank != 1:
    phrase = "Rank 1 failed to pass monitoredBarrier" if rank == 0 else "Rank 2 successfully reached monitoredBarrier"
    # Long enough that rank 2 is never late too, which Gloo reports in other words.
    record(absent=error_of(lambda: dist.monitored_barrier(group, timedelta(seconds=2)), phrase))
dist.barrier()

# Rank 1 is in another collective of the group, and rank 2 in none.
group = dist.new_group()
if rank == 0:
    barrier = lambda: dist.monitored_barrier(group, SHORT, wait_all_ranks=True)
    record(all_absent=error_of(barrier, "Ranks 1, 2 failed to pass monitoredBarrier in 300 ms"))
if rank == 1:
    _set_pg_timeout(timedelta(seconds=1), group)
    record(elsewhere=error_of(lambda: total(group)))
dist.barrier()

# A world that has timed out can be made again.
store = dist.distributed_c10d._get_default_store()
if rank == 0:
    _set_pg_timeout(SHORT)
    record(world_timeout=error_of(total, "timed out"))
dist.barrier(side)
dist.destroy_process_group()
dist.init_process_group("gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=3)
record(new_world=total())
dist.destroy_process_group()
"""


def test_threads_timeouts_and_monitored_barriers_agree_with_gloo(tmp_path):
    on_all = {"two_threads": [3, 3], "futures": 3, "after_timeout": [3, 3], "new_world": 3}
    errors = {name: [True] for name in ["timeout", "zero", "absent", "all_absent", "world_timeout"]}
    assert agreed_results(tmp_path, SCRIPT, ranks=3) == [
        {**on_all, **errors, "again": []},
        {**on_all, "elsewhere": []},
        {**on_all, "absent": [True]},
    ]
