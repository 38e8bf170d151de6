"""A Checkpointer under each way of spreading a model over ranks, and across changes of that way or of their number.

The expected state is PyTorch's own state dict, taken at the save.
"""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpointing import (
    Holder,
    differences,
    draws,
    network,
    read,
    seed_all,
    states_of,
    stderr,
    stored_bytes,
    train,
    without_sidecar,
    write,
)
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from gradkeel.torch import BalancedOptimizer, Checkpointer, CheckpointError, _any_group, load_checkpoint, split_model
from gradkeel.torch._checkpoint import reader
from support.strict_nccl import simulated_gpu, strict_group

PARAMETER_BYTES = 4 * (8 * 101 + 2 * 101 + 102 * 203 + 204)
BUFFER_BYTES = 4 * 2 * 101 + 8
HSDP_RUNS = torch.__version__ >= "2.8"  # that of PyTorch 2.7 fails on the CPU
STEP_BYTES = 4 * 8  # Adam's count of steps for each parameter


def spread(way, seed, group=None, kind=optim.Adam):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DeviceMesh, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, group = network(seed), group or dist.group.WORLD
    if way == "fsdp":
        mesh = DeviceMesh.from_group(group, "cpu")
        fully_shard(model[3], mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif way == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    elif way == "fsdp-tp":
        model = nn.Sequential(*model[:3], nn.Linear(101, 204), nn.Tanh(), nn.Linear(204, 1))
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, mesh["tensor"], {"3": ColwiseParallel(), "5": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
    else:
        model = DistributedDataParallel(model, process_group=group, broadcast_buffers=False)
    sharding = {"balanced": BalancedOptimizer, "zero": ZeroRedundancyOptimizer}.get(way)
    optimizer = sharding(model.parameters(), kind, group, lr=0.01) if sharding else kind(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer}


def whole_states(model, optimizer):
    """Plain state dicts with whole tensors, on every rank. A collective."""
    state = None
    for rank in range(getattr(optimizer, "world_size", 0)):
        optimizer.consolidate_state_dict(to=rank)
        state = optimizer.state_dict() if rank == optimizer.rank else state

    def whole(value):
        if isinstance(value, dict):
            return {key: whole(each) for key, each in value.items()}
        return value.full_tensor().clone() if hasattr(value, "full_tensor") else copy.deepcopy(value)

    return whole({"model": getattr(model, "module", model).state_dict(), "optimizer": state or optimizer.state_dict()})


def assert_resumes(path, make, step=train):
    """Every rank has its own data. The state is also compared with what load_checkpoint gives."""
    unbroken, restored = make(0), make(1)
    step(**restored)  # so that DDP has regrouped its gradients in both, and there is a state to replace
    seed_all(dist.get_rank())
    step(**unbroken)
    at_save = whole_states(**unbroken)
    write(unbroken, path, 7)
    step(**unbroken)
    expected = whole_states(**unbroken), draws()

    assert read(restored, path) == 7
    found = whole_states(**restored)
    step(**restored)
    after = whole_states(**restored), draws()
    exported = load_checkpoint(path, rank=dist.get_rank())
    wrong = differences([found, list(after), exported], [at_save, list(expected), at_save])
    assert not wrong, wrong


@pytest.mark.parametrize("way", ["ddp", "fsdp", "balanced", "zero"])
def test_a_run_resumes_with_the_same_bits_and_shared_state_is_stored_once(on_either_backend, tmp_path, way):
    on_either_backend(lambda rank, size: assert_resumes(tmp_path, lambda seed: spread(way, seed)))
    model, optimizer = stored_bytes(tmp_path, "model/"), stored_bytes(tmp_path, "optimizer/")
    assert sum(model) == PARAMETER_BYTES + 3 * BUFFER_BYTES
    assert STEP_BYTES <= sum(optimizer) - 2 * PARAMETER_BYTES <= 3 * STEP_BYTES
    if way == "ddp":
        totals = [model[rank] + optimizer[rank] for rank in range(3)]
        assert max(totals) < 1.02 * min(totals)


class Factored(optim.SGD):
    """Keeps sums of rows and of columns, as Adafactor does. PyTorch's own Adafactor cannot step on DTensors."""

    @torch.no_grad()
    def step(self, closure):
        from torch.distributed.tensor import Replicate

        with torch.enable_grad():
            closure()
        for each in self.param_groups[0]["params"]:
            state, squares = self.state[each], each.grad.square()
            for name, sums in ("rows", squares.sum(-1, keepdim=True)), ("columns", squares.sum(0)):
                reduced = sums.redistribute(placements=[Replicate()]) if sums.placements[0].is_partial() else sums
                state[name] = state.get(name, 1) + reduced
            each -= (each.grad / (state["rows"] * state["columns"]) / 100).redistribute(placements=each.placements)


@pytest.mark.parametrize(("way", "kind"), [("hsdp", optim.Adam), ("fsdp-tp", optim.Adam), ("fsdp", Factored)])
def test_other_meshes_and_state_of_another_shape_than_its_parameter_resume(ranks_on, tmp_path, way, kind):
    if way == "hsdp" and not HSDP_RUNS:
        pytest.skip("this PyTorch has no HSDP on the CPU")
    ranks_on(1, 2, 1).run(lambda rank, size: assert_resumes(tmp_path, lambda seed: spread(way, seed, kind=kind)))
    if way == "hsdp":
        assert sum(stored_bytes(tmp_path, "model/")) == PARAMETER_BYTES + 4 * BUFFER_BYTES


def test_a_dtensor_that_has_yet_to_be_reduced_is_refused(ranks_on):
    @ranks_on(1, 2, 1).run
    def _(rank, size):
        held = Holder(total=spread("fsdp", 0)["model"][0].weight.detach().sum())
        with without_sidecar({"held": held}) as checkpointer, pytest.raises(CheckpointError, match="yet to be reduced"):
            checkpointer.save(1)


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.NAdam, optim.Adafactor])
def test_a_balanced_optimizer_resumes_with_groups_odd_layouts_and_frozen_parameters(ranks_on, tmp_path, kind):
    @ranks_on(3).run
    def _(rank, size):
        def make(seed):
            torch.manual_seed(seed)
            values = {
                "channels_last": torch.randn(40, 30, 3, 3).contiguous(memory_format=torch.channels_last),
                "narrow": torch.randn(30_001).bfloat16(),
                "scalar": torch.randn([]),
                "thawed": torch.randn(300, 70),
                "frozen": torch.randn(9),
            }
            model = nn.ParameterDict(values)
            model["thawed"].requires_grad = model["frozen"].requires_grad = False
            listed = [model[name] for name in values]
            groups = [{"params": listed[:2], "lr": 0.1 + seed}, {"params": listed[2:]}]
            groups = [{**each, "differentiable": False} for each in groups]  # which any load would add to Adafactor's
            return {"model": model, "optimizer": BalancedOptimizer(groups, kind, lr=0.01)}

        def step(model, optimizer):
            model["thawed"].requires_grad = True
            for each in model.values():
                each.grad = each.detach().cos() if each.requires_grad else None
            optimizer.step()

        assert_resumes(tmp_path / "thawed", make, step)

        # A new process starts with the parameter frozen, and may save again before it thaws.
        read(still_frozen := make(2), tmp_path / "thawed")
        write(still_frozen, tmp_path / "frozen")
        read(later := make(3), tmp_path / "frozen")
        step(**(unbroken := make(0)))
        for each in unbroken, later:
            step(**each)
        assert differences(whole_states(**later), whole_states(**unbroken)) == []


CHANGES = [("ddp", 4), ("balanced", 3), ("fsdp", 4), ("fsdp", 3), ("zero", 2), ("balanced", 4), ("ddp", 1), ("fsdp", 2)]
CHANGES += [("hsdp" if HSDP_RUNS else "fsdp", 4), ("balanced", 2), ("balanced", 3), ("zero", 4), ("ddp", 2)]


def test_a_run_goes_on_through_changes_of_size_and_of_the_way_it_is_spread(ranks_on, tmp_path):
    @ranks_on(1, 2, 1).run
    def said(rank, size):
        groups = {count: dist.new_group(range(count)) for count in (1, 2, 3)} | {4: dist.group.WORLD}
        saved, lines, wrong = [], [], []
        for step, (way, count) in enumerate(CHANGES):
            own = None
            if rank < count:
                objects, held = spread(way, step, groups[count]), Holder(rank=None)
                seed_all(99)
                unchanged = draws()
                seed_all(99)
                with without_sidecar({**objects, "held": held}, tmp_path, process_group=groups[count]) as checkpointer:
                    with stderr() as text:
                        wrong += differences(checkpointer.restore(), step, "step")
                    lines.append(text.getvalue().splitlines()[:-1])
                    found = [whole_states(**objects), held.state["rank"], draws()]
                    if saved:
                        expected = saved[rank] or [saved[0][0], 0, unchanged]
                        wrong += differences(found, expected, f"{way} on {count}")
                    seed_all(10 * step + rank)
                    train(**objects)
                    held.state["rank"] = rank
                    checkpointer.save(step + 1)
                    own = [whole_states(**objects), rank, draws()]
            dist.all_gather_object(saved := [None] * size, own)
        assert wrong == []
        return lines

    assert not any(line for lines in said[1:] for line in lines)
    assert said[0][1] == [
        "gradkeel: the state of 4 ranks has been dealt out to 3. "
        "The random state of rank 3 is dropped, and so is what was theirs alone in 'model', 'held'"
    ]
    assert said[0][5] == [
        "gradkeel: the state of 2 ranks has been dealt out to 4. The random state of ranks 2, 3 stays as the script "
        "has set it, and what is each rank's own in 'model', 'held' is copied from rank 0"
    ]


def test_stages_with_equal_names_keep_their_own_values_and_cannot_be_resized(ranks_on, tmp_path):
    @ranks_on(1, 2, 1).run
    def _(rank, size):
        stage = [dist.new_group(each) for each in ([0, 2], [1, 3])][rank % 2]
        for way in "ddp", "balanced", "fsdp":
            assert_resumes(tmp_path / way, lambda seed, way=way: spread(way, 2 * seed + rank % 2, stage))
            assert sum(stored_bytes(tmp_path / way, "model/")) == 2 * PARAMETER_BYTES + 4 * BUFFER_BYTES
        dist.barrier()
        if rank % 2 == 0:
            with pytest.raises(CheckpointError, match=r"saved by 4 ranks, in groups .* cannot be dealt out to 2"):
                read(spread("ddp", 0, stage), tmp_path / "ddp", process_group=stage)


def test_each_subgroup_may_have_a_checkpointer_of_its_own_in_one_sidecar(ranks_on):
    @ranks_on(1, 2, 1).run
    def _(rank, size):
        group = [dist.new_group(each) for each in ([0, 2], [1, 3])][rank % 2]
        saved, restored = (spread("ddp", 2 * seed + rank % 2, group) for seed in range(2))
        with Checkpointer(saved, process_group=group, name="halves") as checkpointer:
            checkpointer.save(5 + rank % 2)
        dist.barrier()
        with Checkpointer(restored, process_group=group, name="halves") as checkpointer:
            assert checkpointer.restore() == 5 + rank % 2
        assert differences(states_of(restored), states_of(saved)) == []


def test_a_split_models_stages_are_restored(ranks_on, tmp_path):
    @ranks_on(3).run
    def _(rank, size):
        layers = (nn.Sequential(*(nn.Linear(7, 7) for _ in range(size))) for _ in range(2))
        saved, restored = (split_model(each, torch.empty(5, 7)).submod for each in layers)
        write({"stage": saved}, tmp_path)
        assert differences(restored.state_dict(), saved.state_dict())
        read({"stage": restored}, tmp_path)
        assert differences(restored.state_dict(), saved.state_dict()) == []


def test_only_modules_that_are_said_and_found_to_be_alike_are_stored_once(ranks_on, tmp_path):
    @ranks_on(3).run
    def said(rank, size):
        objects = {"named": network(0), "unnamed": network(0), "wrongly": network(rank)}
        with stderr() as text:
            write(objects, tmp_path, replicated=["named", "wrongly"])
        read(restored := {name: network(9) for name in objects}, tmp_path)
        assert differences(states_of(restored), states_of(objects)) == []
        return text.getvalue()

    assert sum(stored_bytes(tmp_path, "named/")) == PARAMETER_BYTES + 3 * BUFFER_BYTES
    assert sum(stored_bytes(tmp_path, "unnamed/")) == 3 * (PARAMETER_BYTES + BUFFER_BYTES)
    assert said == [
        "gradkeel: the ranks have different values for 'wrongly/0.weight' and 5 more, so each rank now saves its own\n",
        "",
        "",
    ]


@pytest.mark.parametrize("cause", ["no_sync", "local_sgd", "ignored", "noise", "negated"])
def test_replicas_that_diverge_after_the_first_save_each_get_their_own_values_back(ranks_on, cause):
    """The first three change one row of a large table, which a sample would miss."""

    @ranks_on(3).run
    def _(rank, size):
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

        table = nn.ModuleDict({"rows": nn.Embedding(509 * 8, 4, dtype=torch.float64), "other": nn.Linear(1, 1)})
        table.forward = lambda index: table["rows"](index).sum() + table["other"](torch.ones(1)).sum()
        if cause == "ignored":
            nn.init.ones_(table["rows"].weight)
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(table, ["rows.weight"])
        model = DistributedDataParallel(table)
        if cause == "local_sgd":
            alone = dist.new_subgroups_by_enumeration([[each] for each in range(size)])[0]
            model.register_comm_hook(local.PostLocalSGDState(None, alone, 0), local.post_localSGD_hook)
        objects = {"model": model, "optimizer": optim.SGD(model.parameters(), 0.1)}
        with without_sidecar(objects) as checkpointer:
            checkpointer.save(1)
            weight = table["rows"].weight.detach()
            if cause == "noise":
                weight += rank * 1e-9
            elif cause == "negated":  # the sign bits cancel in a sum
                weight *= (-1) ** rank
            else:
                with model.no_sync() if cause == "no_sync" else torch.enable_grad():
                    model(torch.tensor([1000 + rank])).backward()
                objects["optimizer"].step()
            expected = weight.clone()
            checkpointer.save(2)
            weight.zero_()
            checkpointer.restore()
        dist.all_gather_object(sums := [None] * size, expected[1000].sum().item())
        assert sums[0] != sums[1]
        assert weight.equal(expected)


def test_replicas_of_any_type_are_split_and_sent_between_ranks_in_small_pieces(on_either_backend):
    @on_either_backend
    def _(rank, size):
        torch.manual_seed(0)
        kinds = [torch.bool, torch.uint16, torch.float8_e5m2, torch.bfloat16, torch.complex128]
        values = [torch.rand(count).mul(9).to(kind) for kind in kinds for count in (0, 1, 70_001)]
        values.append(torch.randn(20, 30, 7, 7).contiguous(memory_format=torch.channels_last))
        model = nn.ParameterList(nn.Parameter(each.clone(), requires_grad=False) for each in values)
        with without_sidecar({"model": model}, replicated=["model"]) as checkpointer:
            checkpointer.save(1)
            for each in model:
                each.copy_(torch.zeros(each.shape))
            with mock.patch.object(reader, "BUFFER_BYTES", 50_001):
                checkpointer.restore()
        assert differences(list(model), values) == []


def test_only_calls_that_nccl_takes_are_made_and_none_is_large(gloo_ranks, tmp_path):
    @gloo_ranks.run
    def _(rank, size):
        group = strict_group()
        group.largest_call = 0
        objects = {"model": network(0), "held": Holder(rank=rank)}
        expected = states_of(objects)
        with simulated_gpu(), mock.patch.object(_any_group, "BUFFER_BYTES", 9000):
            with without_sidecar(objects, tmp_path, process_group=group, replicated=["model"]) as checkpointer:
                checkpointer.save(1)
                checkpointer.save(2)
                objects["model"].load_state_dict(network(1).state_dict())
                assert checkpointer.restore() == 2
                with pytest.raises(CheckpointError, match="same step"):
                    checkpointer.save(3 + rank)
            assert read(restored := {"model": network(2), "held": Holder()}, tmp_path, process_group=group) == 2
        assert differences(states_of(objects), expected) == differences(states_of(restored), expected) == []
        assert 0 < group.largest_call <= 2 * 9000
