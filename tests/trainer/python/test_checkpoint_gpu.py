"""A save's copies from a GPU see the state as it was at the save, in whichever order the streams run.

The streams are the stand-ins of streams.py. tests/gpu/ranks/checkpoints.py checks the same on hardware.
"""

import mmap
from unittest import mock

import pytest
import torch
from checkpointing import stderr
from streams import Gpu, OnGpu

from gradkeel.torch import CheckpointError
from gradkeel.torch._any_group import bytes_of
from gradkeel.torch._checkpoint.copier import Copier, Copy

SIZE = 8


class Training(torch.optim.Optimizer):
    """A buffer that the forward pass sets, and weights and state that the step sets: all to the step's number."""

    def __init__(self, gpu):
        super().__init__([torch.ones(1)], {})
        self.gpu, self.copier, self.committed = gpu, Copier(), []
        self.buffer, self.weights, self.moment = (torch.zeros(SIZE, dtype=torch.int8).as_subclass(OnGpu) for _ in "123")
        self.slots = [mmap.mmap(-1, 4 * SIZE) for _ in range(2)]

    def step(self, number):
        self.gpu.fill(self.weights, number)
        self.gpu.fill(self.moment, number)

    def train(self, number):
        self.gpu.fill(self.buffer, number)
        self.step(number)

    def save(self, number):
        slot, on_host = self.slots[number % len(self.slots)], torch.full([SIZE], number, dtype=torch.int8)
        owned = [(self.buffer, None), (self.weights, None), (self.moment, self), (on_host, self)]
        copies = [Copy(bytes_of(each)[:], at * SIZE, owner) for at, (each, owner) in enumerate(owned)]
        self.copier.copy(copies, slot, lambda: self.committed.append(set(slot[:])))
        on_host.zero_()

    def finish(self, copies_first=False):
        streams = [self.gpu.main, *self.gpu.streams]
        self.gpu.run(*streams[:: -1 if copies_first else 1])
        self.copier.finish()

    def warm_up(self):
        self.save(0)
        self.finish()
        self.committed.clear()
        self.train(1)


@pytest.fixture
def training():
    with Gpu(room=3 * SIZE).installed() as gpu:
        made = Training(gpu)
        yield made
        made.finish()
        made.copier.close()
        assert gpu.registered == {}


@pytest.mark.parametrize("copies_first", [False, True], ids=["slow-copies", "slow-training"])
@pytest.mark.parametrize("room", [0, SIZE, 3 * SIZE])
def test_each_save_has_its_own_steps_values_and_the_host_never_waits(training, room, copies_first):
    training.gpu.room = room
    training.train(1)
    for number in range(1, 6):
        training.save(number)
        training.train(number + 1)
        assert len(training.committed) == number - 1, "committed before the GPU has done anything"
        training.finish(copies_first)
    assert (training.committed, training.gpu.host_waits) == ([{1}, {2}, {3}, {4}, {5}], 0)


def test_the_forward_pass_does_not_wait_for_the_copies_and_the_step_does(training):
    training.warm_up()
    training.save(1)
    training.train(2)
    training.gpu.run(training.gpu.main)
    assert [each.tolist()[0] for each in (training.buffer, training.weights, training.moment)] == [2, 1, 1]
    assert training.slots[1][: 3 * SIZE] == bytes(3 * SIZE), "a copy to the host is on the script's stream"


def test_an_optimizers_state_needs_no_room_on_the_gpu(training):
    training.warm_up()
    training.gpu.allocate(3 * SIZE)  # and frees it, which reclaims the first save's copies
    training.save(1)
    assert training.gpu.room == SIZE


def test_the_script_can_still_allocate_all_that_was_free_before_the_save(training):
    training.train(1)
    training.save(1)
    training.gpu.fill(training.gpu.allocate(3 * SIZE), 9)
    training.finish()
    assert training.committed == [{1}]


@pytest.mark.parametrize("then_steps", [False, True])
def test_a_save_is_dropped_if_the_script_itself_writes_to_the_optimizers_state_and_later_ones_are_not(
    training, then_steps
):
    training.warm_up()
    with stderr() as text:
        for number in 1, 2, 3:
            training.save(number)
            training.gpu.fill(training.moment, 99)
            if then_steps:
                training.train(number + 1)
            training.finish()
            training.train(number + 1)
    assert training.committed == [{2}, {3}]
    assert text.getvalue().count("a save is dropped") == 1


def test_a_step_that_a_graph_replays_spoils_no_save_even_if_some_steps_are_not_replayed(training):
    training.warm_up()
    training.gpu.is_capturing = True
    training.step(1)
    training.gpu.is_capturing = False
    for number in 1, 2:
        training.train(number)
        training.save(number)
        training.gpu.fill(training.moment.data, 99)  # a replay runs no hook, and counts no write
        training.finish()
    assert training.committed == [{1}, {2}]


def test_only_the_two_latest_slots_stay_registered(training):
    for number in range(6):
        training.slots[number % 2] = mmap.mmap(-1, 4 * SIZE) if number in (2, 3) else training.slots[number % 2]
        training.save(number)
        training.finish()
    assert training.gpu.registered.keys() == {
        torch.frombuffer(each, dtype=torch.int8).data_ptr() for each in training.slots
    }


def test_a_copier_that_is_dropped_unclosed_leaves_no_memory_registered_and_no_hook(training):
    training.warm_up()
    assert training.gpu.registered
    training.copier = Copier()
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", side_effect=AssertionError("the hook ran")):
        training.step(2)
    assert training.gpu.registered == {}


def test_memory_that_cannot_be_registered_and_a_commit_that_fails_are_reported(training):
    training.gpu.refuses_to_register = True
    with pytest.raises(CheckpointError, match="CUDA cannot pin 32 B for a save: error 2"):
        training.save(1)
    training.gpu.refuses_to_register, training.committed = False, None
    training.save(1)
    with pytest.raises(AttributeError, match="append"):
        training.finish()
