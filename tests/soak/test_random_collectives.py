"""Proof that the soak draws every setting, and that its checks of a collective can fail."""

import ctypes
import random
import types

import pytest
from soak_settings import draw_settings

from support.random_collectives import FLOAT32, SUM, Call, Op, OwnCall


@pytest.mark.parametrize("seed", range(10))
def test_three_jobs_of_several_pods_have_each_setting(seed):
    alone, *others = draw_settings([(3,), (1, 2), (2, 2), (1, 1, 1)], random.Random(seed))
    assert (alone.compression, alone.encryption) == ("none", "none")
    assert {each.compression for each in others} == {"none", "bfloat16"}
    assert {each.encryption for each in others} == {"none", "tls"}


def own_call(op, shared=None):
    call = Call(0, "group", 3, op, FLOAT32, SUM, root=1, count=100, is_uneven=False, is_shared=shared is not None)
    own = OwnCall(call, 0, random.Random(1), shared)
    own.operation = types.SimpleNamespace(wait=lambda: None)
    return own


@pytest.mark.parametrize("op", [Op.ALLREDUCE, Op.BROADCAST, Op.ALLGATHER, Op.REDUCE_SCATTER, Op.SCATTER, Op.ALLTOALL])
def test_a_call_that_does_nothing_is_found_wrong(op):
    with pytest.raises(AssertionError, match="is wrong"):
        own_call(op).finish()


def test_a_tensor_that_a_mismatch_has_changed_is_found():
    memory = (ctypes.c_char * 4096)()
    own = own_call(Op.ALLREDUCE, memory)
    own.check_unchanged()
    memory[399] = b"\x01"
    with pytest.raises(AssertionError, match="though the ranks disagreed"):
        own.check_unchanged()
