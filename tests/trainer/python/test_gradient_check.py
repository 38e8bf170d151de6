"""--check-gradients names the first rank, step and parameter whose gradient is not finite."""

import copy
import json
import math
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradkeel import GradkeelError, _client, _gradient_check
from gradkeel.torch import BalancedOptimizer, Checkpointer
from support import jobs


@pytest.fixture(scope="module")
def environment():
    """Made once, since pytest changes a variable for each test, and another environment would be another job."""
    return {**os.environ, "GRADKEEL_CHECK_GRADIENTS": "on"}


@pytest.fixture
def checked(ranks_on, environment):
    """Two ranks whose default group is PyTorch's own Gloo, so that they can go on after an error."""
    job = ranks_on(2, backend="gloo", env=environment)
    job.run(lambda rank, size: _gradient_check.resume_at(0))
    return job


class Net(nn.Module):
    """The gradient of `body.0.weight` is not finite if `harm` is not, although the loss is."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Tanh())
        self.head = nn.Linear(3, 1)

    def forward(self, harm=1.0):
        hidden = self.body(torch.ones(2))
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * harm)
        return self.head(hidden).sum()


def raises(message):
    return pytest.raises(GradkeelError, match=message)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()


def test_the_flag_fails_the_job_with_the_cause():
    script = "import torch; layer = torch.nn.Linear(1, 2, bias=False); layer(torch.tensor([1e99])).sum().backward()"
    result = jobs.run("--cpu-ranks", 1, "--check-gradients", "--", sys.executable, "-c", script)
    assert result.returncode == 1
    assert "gradkeel: checking that each rank's gradients are finite" in result.stderr
    assert "the gradient of 'weight' is not finite on rank 0 in step 0: of its 2 values, 0 are NaN" in result.stderr


def test_the_flag_reaches_a_submitted_job(tmp_path):
    (tmp_path / "train.py").write_text("print()")
    flags = ["--image", "image", "--cpu-ranks", 1, "--check-gradients", "--dry-run", "--output", "json"]
    result = jobs.gradkeel("submit", *flags, "--", "python", "train.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (trainer,) = json.loads(result.stdout)["spec"]["template"]["spec"]["containers"]
    assert {"name": "GRADKEEL_CHECK_GRADIENTS", "value": "on"} in trainer["env"]


def test_another_value_of_the_variable_is_refused():
    result = jobs.run("--cpu-ranks", 1, "--", "true", env={**os.environ, "GRADKEEL_CHECK_GRADIENTS": "1"})
    assert result.returncode == 2
    assert 'GRADKEEL_CHECK_GRADIENTS must be on or off, not "1"' in result.stderr


def test_nothing_is_checked_without_the_option(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        (model := Net())(math.nan).backward()
        assert model.body[0].weight.grad.isnan().all()


def test_ddp_on_gloo_has_not_sent_the_gradient(checked):
    @checked.run
    def _(rank, size):
        model = DistributedDataParallel(Net(), gradient_as_bucket_view=True)
        train(model, BalancedOptimizer(model.parameters(), torch.optim.Adam), steps=3)
        if rank == 0:
            model().backward()
            assert all(each.grad.isfinite().all() for each in model.parameters())
        else:
            with raises(r"'body.0.weight' is not finite on rank 1 in step 3: of its 6 values, 6 are NaN and 0 inf"):
                model(math.nan).backward()
            dist.all_reduce(torch.zeros(10))  # in place of the bucket that rank 0 waits for


def test_the_pass_within_a_step_and_a_bad_loss_are_named(checked):
    @checked.run
    def _(rank, size):
        model = DistributedDataParallel(copy.deepcopy(Net()))
        with model.no_sync():
            model().backward()
            with raises(r"'head.bias' .* in step 0, backward pass 2: .* 1 infinite; the loss is already -?inf"):
                (model() * math.inf).backward()


def test_an_optimizer_that_steps_within_the_pass_ends_the_step_only_with_it(checked):
    @checked.run
    def _(rank, size):
        model = Net()
        optimizer = torch.optim.SGD([model.head.bias])
        model.head.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        model().backward()
        with raises("'body.0.weight' .* in step 1: "):
            model(math.nan).backward()


def test_a_scalers_overflows_pass_and_count_as_steps_until_no_scale_can_help(checked):
    @checked.run
    def _(rank, size):
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = torch.optim.SGD(model.parameters())
        with raises("in step 0: .*; the loss is already nan"):
            scaler.scale(model() * math.nan).backward()
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(math.inf)).backward()
            scaler.step(optimizer)
            scaler.update()
        with raises("'body.0.weight' .* in step 3: .* scale has fallen to 0.5"):
            scaler.scale(model(math.inf)).backward()


def test_large_mended_and_unaccumulated_gradients_pass(checked):
    @checked.run
    def _(rank, size):
        half = nn.Parameter(torch.zeros(100, dtype=torch.float16))
        (half * 60000).sum().backward()
        assert half.grad.sum().isinf()
        model = Net()
        assert torch.autograd.grad(model(math.nan), model.body[0].weight)[0].isnan().all()
        model.body[0].weight.register_hook(torch.nan_to_num)
        model(math.nan).backward()


def test_sparse_recomputed_sharded_and_nameless_parameters_are_checked(checked):
    @checked.run
    def _(rank, size):
        from torch.distributed.fsdp import fully_shard

        table = nn.ModuleDict({"table": nn.Embedding(5, 2, sparse=True)})
        with raises("'table.weight' .* of its 2 values, 2 are NaN"):
            (table["table"](torch.tensor([1])) * math.nan).sum().backward()
        with raises("a parameter of shape \\[3\\]"):
            nn.Parameter(torch.zeros(3)).sqrt().sum().backward()
        model = Net()
        with raises("'body.0.weight'"):
            checkpoint(lambda x: x * model(math.nan), torch.ones((), requires_grad=True), use_reentrant=True).backward()
        sharded = fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (size,)))
        sharded().backward()
        with raises("'body.0.weight'"):
            sharded(math.nan).backward()


def test_a_compiled_step_is_checked(checked):
    @checked.run
    def _(rank, size):
        model = torch.compile(nn.Sequential(nn.Linear(1, 1, bias=False)), backend="aot_eager")
        step = torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")
        step(torch.ones(1))
        with raises("of '0.weight' is not finite .* backward pass 2"):
            step(torch.ones(1) / 0)


def test_a_stack_from_within_backward_still_reaches_the_script(checked):
    @checked.run
    def _(rank, size):
        def training_step():
            loss = Net()()
            loss.register_hook(lambda _: stacks.append(_client.format_stack(sys._getframe())))
            loss.backward()

        stacks = []
        train(model := Net(), torch.optim.SGD(model.parameters()), steps=1)  # which imports the compiler
        training_step()
        assert stacks[0].count('  File "') == _client.STACK_FRAMES
        assert stacks[0].index("in training_step") < stacks[0].index("in <lambda>")


def test_steps_count_on_from_a_restored_one(checked):
    @checked.run
    def _(rank, size):
        model = Net()
        checkpointer = Checkpointer({"model": model})
        checkpointer.restore()
        checkpointer.save(40)
        checkpointer.restore()
        checkpointer.close()
        train(model, torch.optim.SGD(model.parameters()), steps=2)
        with raises("in step 42:"):
            model(math.nan).backward()


def test_on_a_group_of_the_sidecar_every_rank_is_told(checked):
    @checked.run
    def _(rank, size):
        model = DistributedDataParallel(Net(), process_group=dist.new_group(backend="gradkeel"))
        with raises("'body.0.weight' is not finite on rank 1 in step 0") as raised:
            model(math.nan if rank == 1 else 1.0).backward()
        assert isinstance(raised.value, dist.DistError)
        assert all(each.grad is None or each.grad.isfinite().all() for each in model.parameters())

    checked.broken = True
