"""Each kind of value comes back from a Checkpointer as it went in, or is refused by name. No job runs here."""

import collections
import enum
import math
import pathlib
import pickle
import random
import re
from unittest import mock

import numpy
import pytest
import torch
from checkpointing import Holder, plain, read, steps_in, stored_bytes, without_sidecar, write
from torch import nn

from gradkeel.torch import CheckpointError, load_checkpoint

DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *(
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ),
    *("complex32", "complex64", "complex128"),
]
ARRAY_TYPES = ["?", "u1", "<i2", ">i4", "f2", "f8", "c16", "M8[ns]", "m8[s]", "S3", "U2"]
SCALARS = [
    *(
        None,
        True,
        False,
        0,
        -1,
        2**200,
        0.1,
        -0.0,
        1e22,
        5e-324,
        math.inf,
        -math.inf,
        math.nan,
        complex(-0.0, math.inf),
    ),
    *("", "a/b'", '"\\\n\0', "é😀", "\udc80", "__metadata__", b"", b"\0\xff", range(9, 2, -3)),
    *(torch.bfloat16, torch.device("cuda", 3), torch.Size([2, 0]), pathlib.Path("/a b"), numpy.str_("")),
]
KEYS = ["", "a", "a/b", "b", "tensor", "key", "1", 1, 2.5, None, (1, "x"), b"k", numpy.int64(7), frozenset({3})]


def random_shape(chance):
    return [chance.choice([0, 1, 1, 2, 3, 5]) for _ in range(chance.randrange(5))]


def random_tensor(chance):
    """Any bits, NaNs with payloads among them, in any layout."""
    dtype, shape = getattr(torch, chance.choice(DTYPES)), random_shape(chance)
    count = math.prod(shape) + 1
    bits = [chance.randrange(2 if dtype == torch.bool else 256) for _ in range(count * dtype.itemsize)]
    tensor = torch.tensor(bits, dtype=torch.uint8).view(dtype)[1:].view(shape)
    layouts = [
        lambda: tensor.permute(chance.sample(range(len(shape)), len(shape))),
        lambda: tensor[..., ::2] if shape else tensor,
        lambda: tensor.expand(3, *shape),
        lambda: tensor.conj() if dtype.itemsize >= 8 else tensor,
        lambda: tensor.conj().imag if dtype == torch.complex64 else tensor,
    ]
    for _ in range(chance.randrange(3)):
        tensor = chance.choice(layouts)()
        dtype, shape = tensor.dtype, tensor.shape
    return tensor


def random_array(chance):
    shape = random_shape(chance)
    array = numpy.arange(math.prod(shape)).astype(chance.choice(ARRAY_TYPES)).reshape(shape).T
    return array if chance.random() < 0.7 or not array.size else array.flat[0]


def random_value(chance, depth=0):
    def items():
        return [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]

    def pairs():
        return {chance.choice(KEYS): each for each in items()}

    leaves = [lambda: chance.choice(SCALARS), lambda: random_tensor(chance), lambda: random_array(chance)]
    containers = [
        items,
        pairs,
        lambda: tuple(items()),
        lambda: collections.OrderedDict(pairs()),
        lambda: collections.defaultdict(chance.choice([list, dict, set, int, float]), pairs()),
        lambda: collections.Counter({3: 2, "a": -1}),
        lambda: collections.deque(items(), chance.choice([None, 5])),
        lambda: chance.choice([set, frozenset])(chance.sample([1, "a", (2, 3), None, b"b"], 3)),
        lambda: bytearray(chance.randbytes(chance.randrange(3))),
    ]
    return chance.choice(leaves * 3 + containers * (depth < 4))()


@pytest.mark.parametrize("seed", range(4))
def test_random_values_come_back_with_the_same_types_and_bits_and_without_pickle(tmp_path, seed):
    chance = random.Random(seed)
    values = [random_value(chance) for _ in range(300)]
    write({"held": Holder(values=values)}, tmp_path)
    with mock.patch.multiple(pickle, loads=None, load=None, Unpickler=None):
        read({"held": (restored := Holder())}, tmp_path)
        exported = load_checkpoint(tmp_path)["held"]
    for state in restored.state, exported:
        assert list(map(plain, state["values"])) == list(map(plain, values))


def round_trip(path, **state):
    write({"held": Holder(**state)}, path)
    read({"held": (restored := Holder())}, path)
    return restored.state


def test_a_dense_tensor_keeps_its_strides(tmp_path):
    tensors = [torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.randn(3, 4).T]
    assert [each.stride() for each in round_trip(tmp_path, all=tensors)["all"]] == [(60, 1, 15, 3), (1, 4)]


def test_tied_tensors_are_stored_once_and_stay_tied_and_other_views_keep_their_values(tmp_path):
    whole = torch.randn(10, dtype=torch.complex64)
    state = {"one": whole, "tied": whole.detach(), "head": whole[:4], "tail": whole[6:], "conjugate": whole.conj()}
    restored = round_trip(tmp_path, **state)
    assert plain(restored) == plain(state)
    assert restored["one"].data_ptr() == restored["tied"].data_ptr()
    assert stored_bytes(tmp_path, "held/") == [(10 + 4 + 4 + 10) * 8]


def test_tensors_whose_paths_read_alike_are_kept_apart(tmp_path):
    state = {"a": {"b": torch.ones(1), 1: torch.ones(2), "1": torch.ones(3)}, "a/b": torch.ones(4), "a/b'": b"x"}
    assert plain(round_trip(tmp_path, **state)) == plain(state)


def test_a_sparse_tensor_keeps_its_entries_even_if_some_are_repeated(tmp_path):
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], torch.randn(3, 4), [5, 4], check_invariants=True)
    state = {"repeated": repeated, "summed": repeated.coalesce(), "empty": torch.zeros(2, 2).to_sparse()}
    assert plain(round_trip(tmp_path, **state)) == plain(state)


def test_restored_values_are_writable_and_do_not_share_the_saves_memory():
    held = Holder(tensor=torch.ones(3), array=numpy.ones(3))
    with without_sidecar({"held": held}) as checkpointer:
        checkpointer.save(1)
        for _ in range(2):
            held.state["tensor"] += 1
            held.state["array"] += 1
            assert checkpointer.restore() == 1
            assert held.state["tensor"].tolist() == held.state["array"].tolist() == [1, 1, 1]


def test_the_default_device_and_type_make_no_difference(tmp_path):
    state = {"tensor": torch.arange(3.0), "bytes": b"", "sparse": torch.ones(2).to_sparse()}
    with torch.device("meta"):
        restored = round_trip(tmp_path, **state)
    assert plain(restored) == plain(state)


def test_a_state_may_change_its_form_and_size_from_save_to_save():
    held = Holder()
    with without_sidecar({"held": held}) as checkpointer:
        for step, count in enumerate([0, 3, 100_000, 1, 500_000, 2]):
            held.state = state = {f"at {step % 2}": torch.randn(count), "text": "x" * count}
            checkpointer.save(step)
            held.state = {}
            assert (checkpointer.restore(), plain(held.state)) == (step, plain(state))


class Subclass(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(9)
    tensor.untyped_storage().resize_(0)
    return tensor


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


UNSTORABLE = {
    "builtins.function": lambda: lambda: 0,
    "builtins.object": object,
    "Generator": torch.Generator,
    "Pair": lambda: collections.namedtuple("Pair", "a b")(1, 2),
    "Level": lambda: enum.IntEnum("Level", "LOW").LOW,
    "collections.defaultdict": lambda: collections.defaultdict(lambda: 1),
    "NumPy value of the type object": lambda: numpy.array([None]),
    "NumPy value of the type [('a'": lambda: numpy.zeros(1, [("a", "i4")]),
    "MaskedArray": lambda: numpy.ma.array([1], mask=[True]),
    "Subclass": lambda: torch.ones(1).as_subclass(Subclass),
    "UninitializedParameter": nn.UninitializedParameter,
    "on the meta device": lambda: torch.ones(1, device="meta"),
    "memory has been freed": freed,
    "a quantized tensor": lambda: torch.quantize_per_tensor(torch.ones(1), 0.1, 0, torch.qint8),
    "a nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1)]),
    "a torch.sparse_csr tensor": lambda: torch.ones(1, 1).to_sparse_csr(),
    "contains itself": containing_itself,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cause", UNSTORABLE)
def test_a_value_that_cannot_be_stored_is_named_and_the_last_save_stays(tmp_path, cause):
    held = Holder(inner=[0, 1])
    with without_sidecar({"held": held}, tmp_path) as checkpointer:
        checkpointer.save(1)
        held.state["inner"][1] = UNSTORABLE[cause]()
        with pytest.raises(CheckpointError, match=f"cannot store 'held/inner/1.*{re.escape(cause)}"):
            checkpointer.save(2, persist=True)
    assert (steps_in(tmp_path), load_checkpoint(tmp_path)) == ([1], {"held": {"inner": [0, 1]}})
