"""One process that is restored goes on with the same bits as one that never stopped, whatever objects it has."""

import gc
import inspect
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from checkpointing import (
    Holder,
    differences,
    draws,
    network,
    read,
    seed_all,
    states_of,
    steps_in,
    train,
    without_sidecar,
    write,
)
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

from gradkeel.torch import CheckpointError, load_checkpoint
from support import jobs

OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam", "Muon")
}
OPTIONS = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}, "Adam": {"amsgrad": True}, "AdamW": {"fused": True}}


def assert_resumes(path, make, step):
    """`make(seed)` gives objects by name, and `step(**objects)` trains them a little."""
    unbroken = make(0)
    seed_all(5)
    step(**unbroken)
    write(unbroken, path, 3)
    at_save = states_of(unbroken)
    step(**unbroken)
    expected = draws()
    assert differences(states_of(unbroken), at_save), "the steps change nothing"

    restored = make(1)
    seed_all(6)
    assert read(restored, path) == 3
    assert differences(states_of(restored), at_save) == []
    step(**restored)
    assert (differences(states_of(restored), states_of(unbroken)), draws()) == ([], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_of_pytorchs_optimizers_resumes(tmp_path, name, dtype):
    """NAdam and ASGD keep float32 values for a bfloat16 parameter, which their own load_state_dict rounds."""

    def make(seed):
        model = network(seed).to(dtype)
        return {"model": model, "optimizer": OPTIMIZERS[name](model.parameters(), lr=0.01, **OPTIONS.get(name, {}))}

    assert_resumes(tmp_path, make, train)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this PyTorch lacks Muon")
def test_muon_resumes(tmp_path):
    def make(seed):
        model = network(seed)
        return {"model": model, "optimizer": optim.Muon([each for each in model.parameters() if each.dim() == 2])}

    assert_resumes(tmp_path, make, train)


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad, lambda each: optim.SGD(each, 0.1, momentum=0.9)])
def test_an_optimizer_of_sparse_gradients_resumes(tmp_path, kind):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(6, 30, sparse=True)
        return {"model": model, "optimizer": kind(list(model.parameters()))}

    def step(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randint(6, [9])).sin().sum().backward()
            optimizer.step()

    assert_resumes(tmp_path, make, step)


SCHEDULERS = {
    "lambda": lambda each: schedulers.LambdaLR(each, lambda step: 1 / (1 + step)),
    "multi-step": lambda each: schedulers.MultiStepLR(each, [1, 4, 4]),
    "one-cycle": lambda each: schedulers.OneCycleLR(each, 0.1, total_steps=9),
    "cyclic": lambda each: schedulers.CyclicLR(each, 0.01, 0.1, step_size_up=2),
    "warm-restarts": lambda each: schedulers.CosineAnnealingWarmRestarts(each, 2, T_mult=2),
    "plateau": lambda each: schedulers.ReduceLROnPlateau(each, patience=1),
    "sequential": lambda each: schedulers.SequentialLR(
        each, [schedulers.LinearLR(each), schedulers.CosineAnnealingLR(each, 5)], [4]
    ),
    "chained": lambda each: schedulers.ChainedScheduler([schedulers.StepLR(each, 2), schedulers.PolynomialLR(each, 9)]),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_kind_of_scheduler_resumes_even_if_it_is_listed_before_its_optimizer(tmp_path, name):
    def make(seed):
        model = network(seed)
        optimizer = optim.SGD(model.parameters(), 0.01, momentum=0.5)
        return {"scheduler": SCHEDULERS[name](optimizer), "model": model, "optimizer": optimizer}

    def step(scheduler, model, optimizer):
        for _ in range(3):
            train(model, optimizer, 1)
            scheduler.step(*[1.0] * (name == "plateau"))

    assert_resumes(tmp_path, make, step)


def test_a_scaler_and_a_moving_average_resume(tmp_path):
    def make(seed):
        model = network(seed)
        return {
            "model": model,
            "optimizer": optim.Adam(model.parameters(), lr=torch.tensor(0.01)),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
            "average": optim.swa_utils.AveragedModel(model),
        }

    def step(model, optimizer, scaler, average):
        for factor in 1, torch.inf, 1, 1, 1:
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(5, 7)).mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            average.update_parameters(model)

    assert_resumes(tmp_path, make, step)


class Unusual(nn.Module):
    """Tied and channels-last weights, a lazy layer, and a state of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.lazy = nn.Linear(7, 7), nn.Linear(7, 7), nn.LazyLinear(12)
        self.second.weight = self.first.weight
        self.convolution = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.sums = []

    def forward(self, inputs):
        self.sums.append(inputs.sum())
        return self.convolution(self.lazy(self.second(self.first(inputs))).view(-1, 3, 2, 2)) * sum(self.sums)

    def get_extra_state(self):
        return self.sums

    def set_extra_state(self, state):
        self.sums = state


def test_an_unusual_model_resumes(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        (model := Unusual())(torch.ones(1, 7))
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    assert_resumes(tmp_path, make, train)
    read({"model": (lazy := Unusual()), "optimizer": make(0)["optimizer"]}, tmp_path)
    assert differences(lazy.state_dict(), load_checkpoint(tmp_path)["model"]) == []
    assert lazy.first.weight is lazy.second.weight


def test_a_compiled_model_is_saved_under_the_plain_ones_keys(tmp_path):
    write({"model": torch.compile(saved := network(0), backend="eager")}, tmp_path)
    for wrap in (lambda each: each), (lambda each: torch.compile(each, backend="eager")):
        read({"model": wrap(model := network(1))}, tmp_path)
        assert differences(model.state_dict(), saved.state_dict()) == []


def test_saving_draws_no_random_numbers_and_a_half_used_pair_of_normal_ones_is_kept(tmp_path):
    seed_all(1)
    _, expected = draws(), draws()
    seed_all(1)
    draws()
    write({}, tmp_path)
    assert draws() == expected
    read({}, tmp_path)
    assert draws() == expected


LOADER_SCRIPT = """
import itertools, sys, torch
from checkpointing import network, without_sidecar
from torchdata.stateful_dataloader import StatefulDataLoader

def run(path, last, workers):
    model = network()
    data = torch.randn(12, 7)
    loader = StatefulDataLoader(data, batch_size=4, shuffle=True, num_workers=workers)
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    with without_sidecar({"model": model, "optimizer": optimizer, "loader": loader}, path) as checkpointer:
        batches = (batch for _ in itertools.count() for batch in loader)
        for step in range(checkpointer.restore(), last):
            optimizer.zero_grad()
            (loss := model(next(batches)).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
            checkpointer.save(step + 1)
    return losses

for workers in 0, 2:
    unbroken = run(f"{sys.argv[1]}/{workers}", 8, workers)
    for stops in [1], [3], [4, 5, 6]:
        pieces = [run(f"{sys.argv[1]}/{workers}-{stops[0]}", last, workers) for last in [*stops, 8]]
        print(workers, stops, len(unbroken) == 8 and sum(pieces, []) == unbroken)
"""


def run_python(script, *arguments, python=sys.executable):
    environment = {**os.environ, "PYTHONPATH": f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}"}
    command = [python, "-c", script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=jobs.TIMEOUT)


def test_a_stateful_data_loader_resumes_within_an_epoch_and_at_the_end_of_one(tmp_path):
    lines = jobs.succeeded(run_python(LOADER_SCRIPT, tmp_path, python=jobs.extra("frameworks", "python")))
    assert lines == [f"{workers} {stops} True" for workers in (0, 2) for stops in ([1], [3], [4, 5, 6])]


def test_outside_a_job_the_last_save_is_written_when_python_exits_with_an_exception(tmp_path):
    script = """
import sys
from checkpointing import Holder, without_sidecar
with without_sidecar({"held": (held := Holder())}, sys.argv[1]) as checkpointer:
    for step in range(1, 4):
        held.state["step"] = step
        checkpointer.save(step)
    held.state["step"] = "half done"
    raise KeyError("the script's own")
"""
    result = run_python(script, tmp_path)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, '''KeyError: "the script's own"''')
    assert (steps_in(tmp_path), load_checkpoint(tmp_path)) == ([3], {"held": {"step": 3}})


def test_a_checkpointer_that_is_replaced_first_writes_its_last_save(tmp_path):
    first = without_sidecar({"held": Holder(value=1)}, tmp_path, name="cell")
    first.save(4)
    assert read({"held": (held := Holder())}, tmp_path, name="cell") == 4
    assert held.state == {"value": 1}
    with pytest.raises(CheckpointError, match="has been closed, or replaced"):
        first.save(5)


def test_the_disk_gets_a_save_whenever_an_interval_has_been_passed_and_keeps_the_newest(tmp_path):
    with without_sidecar({}, tmp_path, 10, keep=4) as checkpointer:
        for step in 3, 10, 11, 19, 24, 25, 26, 47, 48, 49:
            checkpointer.save(step, persist=step == 25)
    assert steps_in(tmp_path) == [24, 25, 47, 49]
    with without_sidecar({}, tmp_path, 10, keep=9) as checkpointer:
        for step in range(checkpointer.restore(), 53):
            checkpointer.save(step)
    assert steps_in(tmp_path) == [24, 25, 47, 49, 50, 52]


def test_no_tensor_and_no_memory_is_kept_that_the_script_has_let_go(tmp_path):
    def mapped():
        return sum("/dev/zero" in line or str(tmp_path) in line for line in Path("/proc/self/maps").open())

    gc.collect()
    gc.disable()
    try:
        before, held = mapped(), Holder(tensor=torch.ones(9))
        write({"held": held}, tmp_path)
        checkpointer = without_sidecar({"held": held}, tmp_path)
        for call in checkpointer.restore, lambda: checkpointer.save(2), lambda: checkpointer.save(3):
            held.state = {"tensor": torch.ones(9)}
            given = weakref.ref(held.state["tensor"].untyped_storage())
            call()
            kept, held.state = weakref.ref(held.state["tensor"].untyped_storage()), {}
            assert given() is kept() is None
        assert mapped() == before + 2
        checkpointer.close()
        assert mapped() == before
        left = weakref.ref(held)
        checkpointer = held = call = None
        gc.collect()
        assert left() is None
    finally:
        gc.enable()
