"""BalancedOptimizer and split_model on PyTorch's own groups, against what they do on a gradkeel group.

test_optimizer.py and test_split.py also run on Gloo, against the plain optimizer and the unsplit model.
"""

import contextlib
import functools
import gc
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_split import assert_trains_alike, batch, convnet
from torch import optim
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close

from gradkeel.torch import BalancedOptimizer, _any_group, _split, split_model
from support import jobs
from support.ranks import GLOO_RESERVED
from support.strict_nccl import own_gpu, simulated_gpu, strict_group

PLACEMENTS = [{}, {"policy": "whole"}, {"ranks": [1]}, {"exclude": [0]}, {"reserved": {2: "100Ki"}}]


def assert_same(one, other):
    assert_close(one, other, rtol=0, atol=0)


def make_parameters(device="cpu"):
    """Of several types and layouts, with sizes that are no multiple of one another's elements."""
    torch.manual_seed(0)
    tensors = {
        "large": torch.randn(301, 101),
        "half": torch.randn(9001).bfloat16(),
        "double": torch.randn(3001).double(),
        "complex": torch.randn(2001, dtype=torch.complex64),
        "channels_last": torch.randn(16, 32, 3, 3).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(1.0),
        "empty": torch.empty(0),
    }
    tensors = {name: each.to(device) for name, each in tensors.items()}
    tensors["gapped"] = torch.randn(10, 64).to(device)[:, ::2]
    return {name: each.requires_grad_() for name, each in tensors.items()}


def take_steps(optimizer, parameters, steps):
    for step in steps:
        torch.manual_seed(step)
        for each in parameters.values():
            each.grad = torch.randn(each.shape, dtype=each.dtype).to(each.device)
        optimizer.step()


def values_of(parameters):
    return {name: each.detach().cpu() for name, each in parameters.items()}


def checkpoint_of(optimizer):
    for rank in range(optimizer.world_size):
        optimizer.consolidate_state_dict(to=rank)
    return optimizer.state_dict()


def trained(group, device="cpu", **placement):
    """The owners, the values and the checkpoint's state after two steps."""
    parameters = make_parameters(device)
    optimizer = BalancedOptimizer(list(parameters.items()), optim.Adam, group, lr=0.1, **placement)
    take_steps(optimizer, parameters, range(2))
    owners = {name: optimizer.owners(each) for name, each in parameters.items()}
    return owners, values_of(parameters), checkpoint_of(optimizer)["state"]


def small_buffers():
    """So that a step and a checkpoint each take several collectives, of each kind."""
    return mock.patch.multiple(_any_group, BUFFER_BYTES=50_001, IN_PLACE_BYTES=30_000)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_gloo_gives_the_same_owners_values_and_checkpoint_bit_for_bit(ranks_on, placement):
    @ranks_on(1, 2, 1).run
    def _(rank, size):
        for members in [0, 1, 2, 3], [1, 2, 3]:
            ours, gloo = (dist.new_group(members, backend=name) for name in ("gradkeel", "gloo"))
            if rank in members:
                expected = trained(ours, **placement)
                with small_buffers():
                    assert_same(trained(gloo, **placement), expected)
                if "ranks" in placement:  # the job's rank 1, whatever its number in the group
                    assert expected[0]["large"] == [(1, 0, 301 * 101)]
                dist.destroy_process_group(ours)
                dist.destroy_process_group(gloo)


def test_ranks_may_list_named_parameters_in_different_orders(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        parameters = make_parameters()
        optimizer = BalancedOptimizer(list(parameters.items())[:: -1 if rank else 1], optim.Adam, lr=0.1)
        take_steps(optimizer, parameters, range(2))
        assert_same(values_of(parameters), trained(None)[1])


def test_a_run_resumes_on_the_other_backend_as_if_it_had_never_stopped(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        gloo = dist.new_group(backend="gloo")
        for first, second in (None, gloo), (gloo, None):
            parameters = make_parameters()
            before = BalancedOptimizer(list(parameters.items()), optim.Adam, first, lr=0.1)
            take_steps(before, parameters, [0])
            after = BalancedOptimizer(list(parameters.items()), optim.Adam, second, lr=9)
            after.load_state_dict(checkpoint_of(before))
            take_steps(after, parameters, [1])
            assert_same((values_of(parameters), checkpoint_of(after)["state"]), trained(None)[1:])
        dist.destroy_process_group(gloo)


def test_a_checkpoint_of_the_last_release_opens_whole(ranks_on, gloo_ranks):
    """Three ranks of commit 0449d8d wrote it, after two steps of Adam on parameters of these shapes."""
    saved = torch.load(Path(__file__).with_name("optimizer_0449d8d.pt"))

    def reopen(rank, size):
        parameters = [("weight", torch.zeros(30, 40, requires_grad=True)), ("bias", torch.zeros(7, requires_grad=True))]
        optimizer = BalancedOptimizer(parameters, optim.Adam)
        assert len(optimizer.owners(parameters[0][1])) > 1
        optimizer.load_state_dict(saved)
        return checkpoint_of(optimizer)

    for reopened in ranks_on(3).run(reopen) + gloo_ranks.run(reopen):
        assert_same(reopened["state"], saved["state"])
        assert reopened["param_groups"] == saved["param_groups"]


def owned_bytes(rank):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["GRADKEEL_METRICS_URL"]) as page:
        found = re.search(
            rf'^(gradkeel_aggregation_owned_bytes{{.*rank="{rank}".*}}) (\S+)$', page.read().decode(), re.M
        )
    return found[1], float(found[2])


def test_the_jobs_placement_and_the_ownership_series_are_the_same_in_both_modes(ranks_on, gloo_ranks):
    def observe(rank, group=None, **placement):
        gc.collect()  # earlier tests' optimizers
        parameters = make_parameters()
        optimizer = BalancedOptimizer(list(parameters.items()), optim.Adam, group, **placement)
        take_steps(optimizer, parameters, [0])
        state = sum(value.nbytes for each in optimizer.optim.state.values() for value in each.values())
        jobs.wait_for(lambda: owned_bytes(rank)[1] == state, "the state to be in the metrics")
        seen = owned_bytes(rank), [optimizer.owners(each) for each in parameters.values()]
        del optimizer
        jobs.wait_for(lambda: owned_bytes(rank)[1] == 0, "it to leave them with the optimizer")
        return seen

    served = ranks_on(3).run(lambda rank, size: observe(rank, reserved=GLOO_RESERVED))
    assert served != ranks_on(3).run(lambda rank, size: observe(rank))
    assert served == ranks_on(3).run(
        lambda rank, size: observe(rank, dist.new_group(backend="gloo"), reserved=GLOO_RESERVED)
    )
    assert served == gloo_ranks.run(lambda rank, size: observe(rank))
    assert "gradkeel: the plan of BalancedOptimizer:" in gloo_ranks.output()
    assert "without using the sidecar" not in gloo_ranks.output()


def test_a_mistake_on_one_rank_raises_on_all_in_the_same_words(ranks_on, gloo_ranks):
    def errors(rank, size):
        make = functools.partial(BalancedOptimizer, optimizer_class=optim.SGD, reserved={})

        def error_of(call, *arguments, **options):
            with pytest.raises(ValueError, match=r"^gradkeel: ") as error:
                call(*arguments, **options)
            return re.sub(r"Optimizer #\d+", "Optimizer", str(error.value))

        def weights(count=9000):
            return [torch.zeros(count, requires_grad=True), torch.zeros(5)]

        found = [
            error_of(make, weights(9000 + rank)),
            error_of(make, weights(), exclude=[7] if rank == 1 else None),
            error_of(make, weights(), ranks=[rank]),
        ]
        optimizers = [make(weights()) for _ in range(2)]
        found.append(error_of(optimizers[rank % 2].step))
        trainable, frozen = optimizers[0].param_groups[0]["params"]
        frozen.requires_grad_(rank == 1)
        found.append(error_of(optimizers[0].step))
        frozen.requires_grad_(False)
        trainable.data = trainable.data.double() if rank == 2 else trainable.data
        return [*found, error_of(optimizers[0].step)]

    expected = ranks_on(3).run(errors)[0]
    assert "on rank 2: the type, device, shape or memory format of parameter 0 has changed" in expected[-1]
    assert gloo_ranks.run(errors) == [expected] * 3


def test_an_error_of_the_group_reaches_the_script_as_it_is(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        optimizer = BalancedOptimizer([torch.zeros(9, requires_grad=True)], optim.SGD)
        failing = mock.patch.object(_any_group.AnyGroup, "_all_gather", side_effect=dist.DistBackendError("timed out"))
        with failing, pytest.raises(dist.DistBackendError, match="timed out"):
            optimizer.step()


def test_split_model_cuts_alike_with_the_jobs_reserved_memory(ranks_on, gloo_ranks):
    def plan(**options):
        return split_model(convnet(), batch()[0], microbatches=4, **options).plan

    expected = ranks_on(3).run(lambda rank, size: plan(reserved=GLOO_RESERVED))
    assert gloo_ranks.run(lambda rank, size: plan()) == expected


def test_two_pipelines_share_a_job_on_gloo(ranks_on):
    @ranks_on(1, 2, 1).run
    def _(rank, size):
        groups = [dist.new_group(members, backend="gloo") for members in ([0, 2], [1, 3])]
        stage = split_model(convnet(), batch()[0], group=groups[rank % 2], reserved={3: 1 << 30})
        assert (len(stage.plan[1].layers) == 1) == (rank % 2 == 1)
        assert_trains_alike(stage, convnet(), *batch())


WITHOUT_A_SIDECAR = """
import sys, torch, torch.distributed as dist, gradkeel.torch
dist.init_process_group("gloo")
weight = torch.zeros(9600, requires_grad=True)
optimizer = gradkeel.torch.BalancedOptimizer([weight], torch.optim.SGD, lr=1, momentum=0.5)
weight.sum().backward()
optimizer.step()
assert optimizer.owners(weight) == [(0, 0, 4800), (1, 4800, 4800)] and weight.eq(-1).all()
stage = gradkeel.torch.split_model(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.ones(1, 2))
assert [(each.layers, each.device.reserved) for each in stage.plan] == [(("0",), 0), (("1",), 0)]
dist.destroy_process_group()
"""


def test_under_torchrun_alone_the_placement_is_the_default(tmp_path):
    (tmp_path / "train.py").write_text(WITHOUT_A_SIDECAR)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "train.py"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=jobs.TIMEOUT)
    jobs.succeeded(result)
    assert "gradkeel: the plan of BalancedOptimizer:" in result.stderr


# Exit handlers run last to first.
GLOO_IS_BUSY_AT_EXIT = """
import atexit, weakref, torch, torch.distributed as dist
tensors = weakref.WeakSet()
atexit.register(lambda: print(len(tensors), "held"))
import gradkeel.torch
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
optimizer = gradkeel.torch.BalancedOptimizer([torch.zeros(9, requires_grad=True)], torch.optim.SGD)

@atexit.register
def _():
    source = torch.ones(1 << 21)
    tensors.update(pending := [torch.empty_like(source) for _ in range(20)])
    while pending:
        dist.all_gather([pending.pop()], source, async_op=True)
"""


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="the oldest PyTorch does not name those threads")
def test_python_shuts_down_only_once_gloos_threads_have_freed_their_tensors():
    command, env = [sys.executable, "-c", GLOO_IS_BUSY_AT_EXIT], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=jobs.TIMEOUT)
    assert jobs.succeeded(result) == ["0 held"]


# NCCL's rules


def test_the_strict_group_refuses_what_nccl_does(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        group = strict_group()
        with simulated_gpu():
            with pytest.raises(ValueError, match="on a GPU"):
                dist.all_reduce(torch.ones(1), group=group)
            with pytest.raises(ValueError, match="contiguous"):
                dist.broadcast(torch.ones(4, device=own_gpu())[::2], 0, group)
            with pytest.raises(AssertionError, match="another rank's") if rank else contextlib.nullcontext():
                torch.ones(1, device="cuda")


@pytest.mark.parametrize("placement", PLACEMENTS[:3], ids=str)
@pytest.mark.parametrize("on_gpu", [True, False], ids=["parameters-on-the-gpu", "parameters-on-the-host"])
def test_nccl_gives_the_same_results_through_a_bounded_buffer(gloo_ranks, placement, on_gpu):
    @gloo_ranks.run
    def _(rank, size):
        expected, group = trained(None, **placement), strict_group()
        group.largest_call = 0
        with simulated_gpu(), small_buffers():
            found = trained(group, own_gpu() if on_gpu else "cpu", **placement)
        assert_same(found, expected)
        assert 50_000 < group.largest_call < 70_000


def test_gloo_gets_parameters_on_a_gpu_through_the_host(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        with simulated_gpu():
            found = trained(None, own_gpu())
            assert _any_group.AnyGroup(dist.group.WORLD).device_for(own_gpu()).type == "cpu"
        assert_same(found, trained(None))


def test_on_nccl_a_later_step_never_waits_for_the_gpu(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        group = strict_group()
        with simulated_gpu() as gpu:
            parameters = make_parameters(own_gpu())
            optimizer = BalancedOptimizer(parameters.values(), optim.Adam, group)
            take_steps(optimizer, parameters, [0])
            assert gpu.waits > 0
            gpu.waits = 0
            take_steps(optimizer, parameters, [1, 2])
            assert gpu.waits == 0
            if rank == 1:  # so this error is its own, and starts no collective
                parameters["large"].data = parameters["large"].data.double()
                with pytest.raises(ValueError, match="parameter 0 has changed"):
                    optimizer.step()


def test_on_nccl_a_smaller_gpu_owns_less(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        group = strict_group()
        with simulated_gpu(memory=100_000 if rank == 2 else 1_000_000):
            weight = torch.zeros(19_200, device=own_gpu()).requires_grad_()
            optimizer = BalancedOptimizer([weight], optim.Adam, group, reserved={})
        assert optimizer.owners(weight) == [(0, 0, 9600), (1, 9600, 9600)]


def test_on_nccl_ranks_that_have_joined_go_on_updating(gloo_ranks):
    @gloo_ranks.run
    def _(rank, size):
        expected, group = trained(None)[1], strict_group()
        with simulated_gpu():
            parameters = make_parameters(own_gpu())
            optimizer = BalancedOptimizer(list(parameters.items()), optim.Adam, group, lr=0.1)
            with Join([optimizer]):
                take_steps(optimizer, parameters, range(rank))
            found = values_of(parameters)
        assert_close(found, expected)


def test_on_nccl_a_stage_is_on_the_ranks_gpu(gloo_ranks):
    """The stand-ins cannot be traced or be a module's parameters, so the layers themselves stay on the host."""

    @gloo_ranks.run
    def _(rank, size):
        expected, group = split_model(convnet(), batch()[0], capacity=1 << 30).plan, strict_group()
        measure = _split.measure
        with (
            simulated_gpu(),
            mock.patch.object(_split, "measure", lambda *given: measure(*given[:-1], torch.device("cpu"))),
            mock.patch.object(_split, "materialise", return_value=None) as materialise,
        ):
            stage = split_model(convnet(), batch()[0], group=group)
        assert stage.plan == expected
        assert stage.device == materialise.call_args.args[1] == own_gpu()


@pytest.mark.parametrize(
    ("bound", "current", "visible", "chosen"),
    [(5, 0, 8, 5), (None, 3, 8, 3), (None, 0, 8, 2), (None, 0, 1, 0)],
    ids=["device_id", "set_device", "LOCAL_RANK", "one-visible-gpu"],
)
def test_the_ranks_gpu_is_the_one_that_the_script_chose_or_else_its_local_ranks(bound, current, visible, chosen):
    group = mock.Mock(bound_device_id=bound and torch.device("cuda", bound))
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="2"),
        mock.patch.multiple(torch.cuda, current_device=lambda: current, device_count=lambda: visible),
    ):
        assert _any_group._gpu_of_rank(group) == torch.device("cuda", chosen)


def test_each_backend_gets_data_on_a_device_that_it_serves():
    def devices(config):
        with mock.patch.multiple(dist, get_backend_config=lambda group: config, get_process_group_ranks=mock.Mock()):
            group = _any_group.AnyGroup(mock.Mock(), torch.device("cuda", 1))
        return [str(group.device_for(torch.device(each))) for each in ("cpu", "cuda:1")]

    assert devices("cuda:nccl") == ["cuda:1", "cuda:1"]
    assert devices("cpu:gloo,cuda:nccl") == ["cpu", "cuda:1"]
    assert devices("cpu:gloo,cuda:gloo") == devices("cpu:gloo") == ["cpu", "cpu"]
    with pytest.raises(ValueError, match="for the CPU or for CUDA, and has xpu:xccl"):
        devices("xpu:xccl")
