"""What the tests of the Checkpointer share. Ranks import it too."""

import collections
import contextlib
import copy
import io
import json
import os
import random
import struct
from pathlib import Path
from unittest import mock

import numpy
import torch
from torch import nn

from gradkeel.torch import Checkpointer


class Holder:
    """The simplest object with a state."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def without_sidecar(objects, path=None, *arguments, **options):
    """A Checkpointer as it is outside a job, so that a later one finds only what is on disk."""
    with mock.patch.dict(os.environ):
        os.environ.pop("GRADKEEL_SOCKET", None)
        return Checkpointer(objects, path, *arguments, **options)


def write(objects, path, step=1, **options):
    with without_sidecar(objects, path, **options) as checkpointer:
        assert checkpointer.save(step)


def read(objects, path, **options):
    with without_sidecar(objects, path, **options) as checkpointer:
        return checkpointer.restore()


def stderr():
    return contextlib.redirect_stderr(io.StringIO())


def steps_in(path):
    return sorted(int(each.parent.name.split("-")[1]) for each in Path(path).glob("step-*/manifest.json"))


def stored_bytes(path, prefix=""):
    """By rank, the bytes of the newest save's tensors whose names begin so, as the safetensors headers give them."""
    sizes = []
    for file in sorted(max(Path(path).glob("step-*")).glob("*.safetensors")):
        data = file.read_bytes()
        entries = json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])
        del entries["__metadata__"]
        spans = [each["data_offsets"] for name, each in entries.items() if name.startswith(prefix)]
        sizes.append(sum(stop - start for start, stop in spans))
    return sizes


def plain(value):
    """Equal only for values with the same types and bits. Of a DTensor, it takes this rank's shard."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            return "sparse", value.shape, value.is_coalesced(), plain(value._indices()), plain(value._values())
        local = value.detach().to_local() if hasattr(value, "to_local") else value.detach()
        packed = torch.empty(local.numel(), dtype=local.dtype)
        packed.view(local.shape).copy_(local)
        return value.dtype, value.shape, local.shape, packed.view(torch.uint8).numpy().tobytes()
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return type(value), factory, [(plain(key), plain(each)) for key, each in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), getattr(value, "maxlen", None), [plain(each) for each in value]
    if isinstance(value, (set, frozenset)):
        return type(value), {plain(each) if not isinstance(each, tuple) else each for each in value}
    return type(value), repr(value)


def differences(one, other, path=""):
    """The paths at which two states differ. The order of keys does not count."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return [found for key in one for found in differences(one[key], other[key], f"{path}/{key}")]
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return [found for at in range(len(one)) for found in differences(one[at], other[at], f"{path}/{at}")]
    return [] if plain(one) == plain(other) else [path]


def states_of(objects):
    return copy.deepcopy({name: each.state_dict() for name, each in objects.items()})


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return random.random(), random.gauss(0, 1), float(numpy.random.randn()), torch.randn(3).tolist()


def network(seed=0):
    """With dropout, buffers, sizes that no number of ranks divides, and a layer with fewer rows than ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(7, 101), nn.BatchNorm1d(101), nn.Dropout(0.3), nn.Linear(101, 203), nn.Tanh(), nn.Linear(203, 1)
    )


def train(model, optimizer, steps=2):
    """The data comes from PyTorch's generator."""
    for _ in range(steps):

        def loss(inputs=torch.randn(5, 7)):  # noqa: B008  (drawn once, however often LBFGS calls)
            optimizer.zero_grad()
            value = model(inputs.to(next(model.parameters()).dtype)).square().mean()
            value.backward()
            return value

        optimizer.step(loss)
