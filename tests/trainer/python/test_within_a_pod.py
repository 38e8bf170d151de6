"""Collectives that the ranks of one pod carry out themselves, and the short way of a blocking call in Python."""

import gc
import resource
import signal
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from gradkeel import GradkeelError
from support import jobs


def test_every_collective_finishes_while_the_sidecar_is_stopped(ranks_on):
    job = ranks_on(3)
    job.run(lambda rank, size: dist.barrier())  # a group's first call asks the sidecar for its memory
    (sidecar,) = job.sidecars()
    sidecar.suspend()
    try:
        jobs.wait_for(lambda: sidecar.status() == psutil.STATUS_STOPPED, "the sidecar to stop")

        @job.run
        def _(rank, size):
            for count in (1, 300_001):
                by_rank = torch.arange(float(size)).repeat_interleave(count)
                own, parts = torch.full([count], float(rank)), torch.empty(size * count)
                dist.all_gather_single(parts, own)
                assert parts.equal(by_rank)
                dist.all_to_all_single(parts, by_rank)
                assert parts.eq(rank).all()
                dist.reduce_scatter_single(own, by_rank)
                assert own.eq(size * rank).all()
                dist.all_reduce(own, dist.ReduceOp.MAX)
                assert own.eq(size * (size - 1)).all()
                dist.broadcast(parts, 2)
                assert parts.eq(2).all()
                dist.barrier()
    finally:
        sidecar.resume()


def test_a_blocking_call_that_a_signal_handler_interrupts_keeps_its_tensor_and_finishes(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        tensor = torch.ones(100_000)
        if rank > 0:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(tensor)
            assert tensor.eq(size).all()
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with pytest.raises(KeyboardInterrupt):
                dist.all_reduce(tensor)
            watcher = weakref.ref(tensor)
            del tensor
            gc.collect()
            assert watcher() is not None
            for other in range(1, size):
                dist.send(torch.ones(1), other)
        dist.barrier()


def test_a_rank_with_no_room_for_a_groups_memory_says_so(ranks_on):
    job = ranks_on(2)

    @job.run
    def _(rank, size):
        dist.barrier()
        group = dist.new_group()
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            with pytest.raises(GradkeelError, match=r"cannot receive a group's shared memory.*\(ulimit -n\) is 3"):
                dist.barrier(group)

    job.broken = True
