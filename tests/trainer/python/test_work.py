"""Work handles: they return at once, finish by themselves, and report failure."""

import gc
import os
import signal
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gradkeel import GradkeelError
from support import jobs


def test_a_call_returns_before_other_ranks_make_it_and_finishes_unattended(on_every_rank):
    @on_every_rank
    def _(rank, size):
        tensor, go = torch.ones(1_000_000), torch.zeros(1)
        if rank > 0:
            dist.recv(go, 0)
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="has not finished"):
                work.wait(timedelta(milliseconds=5))
            for other in range(1, size):
                dist.send(go, other)
        jobs.wait_for(lambda: tensor[-1] == size, "the result, with no call into gradkeel")
        assert work.wait()
        assert work.is_success()
        assert tensor.eq(size).all()


def test_futures_chain_and_a_callback_may_wait_for_another(on_every_rank):
    @on_every_rank
    def _(rank, size):
        def reduce_again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        first = dist.all_reduce(torch.ones(2), async_op=True).get_future()
        assert first.then(reduce_again).wait().tolist() == [size**2] * 2


def test_a_future_of_an_unmatched_receive_holds_up_no_other(on_every_rank):
    @on_every_rank
    def _(rank, size):
        received = dist.irecv(torch.zeros(1), (rank - 1) % size).get_future()
        dist.barrier(async_op=True).get_future().wait()
        dist.send(torch.tensor([float(rank)]), (rank + 1) % size)
        assert received.wait()[0].item() == (rank - 1) % size


def test_a_tensor_lives_as_long_as_its_work_needs_it_and_no_longer(on_every_rank):
    @on_every_rank
    def _(rank, size):
        tensor = torch.ones(10_000_000)
        watcher = weakref.ref(tensor)
        if rank > 0:
            dist.recv(torch.zeros(1), 0)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        if rank == 0:
            gc.collect()
            assert watcher() is not None
            for other in range(1, size):
                dist.send(torch.zeros(1), other)
        for _ in range(2):
            dist.barrier()
        assert watcher() is None


def test_inference_tensors_and_parameters_can_be_written(on_every_rank):
    @on_every_rank
    def _(rank, size):
        with torch.inference_mode():
            tensor = torch.ones(3, 2).t()
            dist.all_reduce(tensor, async_op=True).get_future().wait()
        dist.broadcast(parameter := torch.nn.Parameter(torch.tensor([1.0 * rank])), 1)
        assert (tensor.unique().item(), parameter.item()) == (size, 1)


def test_a_forked_child_is_refused_and_the_parent_goes_on(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            except ValueError as error:
                os._exit(0 if "forked process" in str(error) else 1)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier()


def test_a_disagreement_raises_on_every_rank_and_in_ddp(ranks_on):
    job = ranks_on(1, 1)

    @job.run
    def errors(rank, size):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        try:
            model(torch.ones(2)).sum().backward() if rank == 0 else dist.all_reduce(torch.ones(5))
        except dist.DistError as error:
            raised = error
        with pytest.raises(GradkeelError):
            dist.barrier()
        return isinstance(raised, GradkeelError), str(raised)

    job.broken = True
    for is_gradkeels, error in errors:
        assert is_gradkeels
        assert error.startswith("gradkeel: ranks disagree: rank 0 called allreduce")
        assert "(5 x float32, sum)" in error


def test_an_error_keeps_its_type_through_futures_and_a_communication_hook(ranks_on):
    job = ranks_on(1, 1)

    @job.run
    def _(rank, size):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model.register_comm_hook(None, allreduce_hook)
        with pytest.raises(RuntimeError, match="does not require grad") as unrelated:
            torch.ones(1).backward()
        assert type(unrelated.value) is RuntimeError
        if rank == 0:
            call = model(torch.ones(2)).sum().backward
        else:
            call = dist.all_reduce(torch.ones(5), async_op=True).get_future().then(lambda done: done.value()).wait
        with pytest.raises(dist.DistBackendError, match=r"^gradkeel: ranks disagree") as raised:
            call()
        assert isinstance(raised.value, GradkeelError)

    job.broken = True


def test_a_groups_timeout_names_the_absent_rank(ranks_on):
    job = ranks_on(2)

    @job.run
    def _(rank, size):
        group = dist.new_group(timeout=timedelta(milliseconds=50))
        if rank == 0:
            with pytest.raises(GradkeelError, match="timed out after 50 ms waiting for rank 1"):
                dist.barrier(group)

    job.broken = True


def test_a_calls_own_timeout_replaces_its_groups(ranks_on):
    job = ranks_on(2)

    @job.run
    def _(rank, size):
        short_timeout = dist.new_group(timeout=timedelta(milliseconds=1))
        if rank == 1:
            time.sleep(0.2)
        dist.barrier(short_timeout, timeout=timedelta(minutes=2))
        if rank == 0:
            with pytest.raises(GradkeelError, match="timed out after 50 ms waiting for rank 1"):
                dist.barrier(timeout=timedelta(milliseconds=50))

    job.broken = True


def test_a_signal_handler_runs_while_a_rank_waits(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        if rank == 0:
            releases = []
            signal.signal(
                signal.SIGALRM, lambda *_: releases.extend(dist.isend(torch.ones(1), each) for each in (1, 2))
            )
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            dist.recv(torch.ones(1), 0)
        dist.barrier()
        assert rank > 0 or all(work.wait() for work in releases)
