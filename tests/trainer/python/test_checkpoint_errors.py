"""Bad input to a Checkpointer: the error names the cause, every rank gets it, and nothing is lost or half restored."""

import contextlib
import errno
import os
import re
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
    steps_in,
    train,
    without_sidecar,
    write,
)
from torch import nn, optim

from gradkeel._snapshots import disk, disk_files
from gradkeel.torch import CheckpointError, load_checkpoint
from gradkeel.torch._checkpoint import part_format


def raises(pattern, kind=CheckpointError):
    return pytest.raises(kind, match=pattern)


def only_if(condition, context):
    return context if condition else contextlib.nullcontext()


def trained(seed):
    model = network(seed)
    optimizer = optim.Adam(model.parameters(), lr=0.1 + seed)
    train(model, optimizer)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1 + seed)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "held": Holder(table=torch.randn(2, 3))}


def with_layer(place, layer):
    model = network()
    model[place] = layer
    return model


CHANGES = {
    "objects differ .*: the save lacks 'more'": lambda each: {"more": Holder()},
    "objects differ .*: only the save has 'held'": lambda each: {"held": None},
    "'model' differs .*: the save lacks '4.weight'": lambda each: {"model": with_layer(4, nn.PReLU())},
    "only the save has '5.bias'": lambda each: {"model": with_layer(5, nn.Linear(203, 1, bias=False))},
    r"'5.weight' was saved as float32 \[1, 203\], and is float32 \[2, 203\] now": lambda each: {
        "model": with_layer(5, nn.Linear(203, 2))
    },
    r"'0.weight' was saved as float32 .*, and is bfloat16": lambda each: {"model": network().bfloat16()},
    "it is a module, and a Adam was saved": lambda each: {"optimizer": network()},
    "'optimizer' differs .*: it is a AdamW, and a Adam was saved": lambda each: {
        "optimizer": optim.AdamW(each["model"].parameters())
    },
    r"groups of \[8\] parameters, and has \[2\] now": lambda each: {
        "optimizer": optim.Adam(each["model"][0].parameters())
    },
    r"parameter 0 of group 0 was float32 \[101, 7\], and is float32 \[1\] now": lambda each: {
        "optimizer": optim.Adam(list(each["model"].parameters())[::-1])
    },
    "it is a LinearLR, and a StepLR was saved": lambda each: {
        "scheduler": optim.lr_scheduler.LinearLR(each["optimizer"])
    },
    "'held' differs .*: the save lacks 'count'": lambda each: {"held": Holder(count=0)},
    r"'table' was saved as float32 \[2, 3\], and is int64": lambda each: {
        "held": Holder(table=torch.ones(2, 3).long())
    },
    r"'table' was saved as float32 \[2, 3\], and is float32 \[2, 4\]": lambda each: {
        "held": Holder(table=torch.ones(2, 4))
    },
}


def test_a_state_that_differs_on_one_rank_is_named_on_all_and_changes_nothing_on_any(ranks_on, tmp_path):
    @ranks_on(3).run
    def _(rank, size):
        write(trained(0), tmp_path, 4)
        for message, change in CHANGES.items():
            objects = trained(1)
            objects.update(change(objects) if rank == 1 else {})
            objects = {name: each for name, each in objects.items() if each is not None}
            before, generator = states_of(objects), torch.get_rng_state()
            with raises(f"^gradkeel: on rank 1: .*{message}.*Nothing was restored$"):
                read(objects, tmp_path)
            assert (differences(states_of(objects), before), torch.get_rng_state().equal(generator)) == ([], True)
        assert read(trained(1), tmp_path) == 4


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    write({"model": network()}, tmp_path)
    with raises("on the meta device.*to_empty"):
        read({"model": network().to("meta")}, tmp_path)


@pytest.mark.parametrize(
    "present", [torch.ones(0).long(), torch.ones([]), torch.ones(9, 3)], ids=["empty", "scalar", "long"]
)
def test_a_placeholder_or_a_buffer_of_another_length_takes_the_saved_tensor(tmp_path, present):
    write({"held": Holder(table=torch.ones(2, 3), later=1)}, tmp_path)
    read({"held": (held := Holder(table=present))}, tmp_path)
    assert differences(held.state, {"table": torch.ones(2, 3), "later": 1}) == []


class Refusing(nn.Linear):
    """It has taken its weights by the time that it refuses."""

    def get_extra_state(self):
        torch.rand(1)  # as a data loader does
        return getattr(self, "version", 0)

    def set_extra_state(self, version):
        if version != self.get_extra_state():
            raise KeyError("another version")


def test_when_an_object_refuses_its_state_all_objects_on_all_ranks_are_as_they_were(ranks_on, tmp_path):
    @ranks_on(3).run
    def _(rank, size):
        write({**trained(0), "last": Refusing(1, 1)}, tmp_path)
        objects = {**trained(1), "last": Refusing(1, 1)}
        objects["last"].version = int(rank == 2)
        before = states_of(objects)
        seed_all(1)
        expected = draws()
        seed_all(1)
        with raises("^gradkeel: on rank 2: 'last' refused its saved state: KeyError: 'another version'"):
            read(objects, tmp_path)
        assert (draws(), differences(states_of(objects), before)) == (expected, [])


def test_a_save_that_is_bad_on_one_rank_raises_on_all_keeps_the_last_one_and_lets_the_script_go_on(on_either_backend):
    @on_either_backend
    def _(rank, size):
        held, is_odd = Holder(), rank == 1
        checkpointer = without_sidecar({"held": held, "model": (model := network())}, replicated=["model"])

        def save_with(context):
            with only_if(is_odd, context):
                checkpointer.save(6)

        def too_long_at_a_new_plan():
            model.append(nn.PReLU())
            try:
                save_with(mock.patch.object(part_format, "_LONGEST_HEADER", 100))
            finally:
                model.pop(-1)

        bad_saves = {
            "same step, but ranks 0, 2: step 6; rank 1: step 7. Nothing": lambda: checkpointer.save(6 + is_odd),
            "rank 1: step 6 with persist=True": lambda: checkpointer.save(6, persist=is_odd),
            "^gradkeel: on rank 1: step must be a whole number of at least 0, not 6.0": lambda: checkpointer.save(
                6.0 if is_odd else 6
            ),
            "^gradkeel: cannot save step 4 after step 5": lambda: checkpointer.save(4),
            "on rank 1: cannot store 'held/bad'": lambda: save_with(mock.patch.dict(held.state, bad=print)),
            "on rank 1: OSError: no state": lambda: save_with(
                mock.patch.object(held, "state_dict", side_effect=OSError("no state"))
            ),
            "values that are not tensors, and the limit is": too_long_at_a_new_plan,
        }
        for message, bad_save in bad_saves.items():
            held.state = {"value": message}
            assert checkpointer.save(5)
            held.state = {"value": "later"}
            with raises(message):
                bad_save()
            assert (checkpointer.restore(), held.state) == (5, {"value": message})
        checkpointer.close()
        with raises("has been closed"):
            checkpointer.save(6)


BAD_ARGUMENTS = [
    ({"objects": [Holder()]}, TypeError, "takes its objects by name"),
    ({"objects": {1: Holder()}}, TypeError, "takes its objects by name"),
    ({"objects": {"step": 3}}, TypeError, "'step' is a int, which lacks state_dict"),
    ({"objects": {"model": {}}}, TypeError, "pass the object, and not its state dict"),
    ({"persist_every": 5}, ValueError, "persist_every needs a path"),
    ({"path": ""}, ValueError, "path is empty"),
    ({"path": "s3://bucket/run"}, ValueError, "not a URL"),
    *(({"path": "unused", "persist_every": each}, ValueError, "persist_every must be") for each in (0, 1.5, True, "5")),
    ({"keep": 0}, ValueError, "keep must be a whole number of at least 1, not 0"),
    *(({"replicated": each}, ValueError, "replicated must list") for each in ("held", ["held"], ["absent"])),
    *(({"name": each}, ValueError, "name must be a printable string") for each in ("", "a\nb", "é" * 33, 5)),
]


def test_a_bad_argument_on_one_rank_raises_on_all(ranks_on, tmp_path):
    @ranks_on(3).run
    def _(rank, size):
        good = {"objects": {"held": Holder()}, "name": "arguments"}
        for arguments, kind, message in BAD_ARGUMENTS:
            with raises(message, kind) if rank == 2 else raises(f"on rank 2: .*{message}"):
                without_sidecar(**{**good, **(arguments if rank == 2 else {})})
        for key, value in {"name": "other", "path": None, "keep": 3, "persist_every": 4}.items():
            with raises(f"differ in {key}: .* on rank 0, and .* on rank 2"):
                without_sidecar(**{**good, "path": tmp_path, **({key: value} if rank == 2 else {})})
        with raises("on ranks 1, 2: .* is not the folder that the first rank sees"):
            without_sidecar(path=tmp_path / str(rank > 0), **good)
        with raises("cannot keep checkpoints in .*is not a folder"):
            without_sidecar(path=tmp_path / "False/gradkeel.lock/run", **good)


def test_several_ranks_with_no_process_group_are_refused():
    with mock.patch.dict(os.environ, WORLD_SIZE="2"), raises("needs init_process_group", ValueError):
        without_sidecar({})


def test_a_save_before_restore_replaces_nothing(tmp_path):
    write({}, tmp_path, 9)
    with without_sidecar({}, tmp_path, keep=1) as checkpointer:
        for step in 1, 10:
            with raises("has a save of step 9, which this one would replace; call restore"):
                checkpointer.save(step)
    assert steps_in(tmp_path) == [9]


def test_a_second_job_cannot_use_the_path_until_the_first_has_closed(ranks_on, tmp_path):
    with without_sidecar({}, tmp_path) as first:

        @ranks_on(3).run
        def _(rank, size):
            with raises("is in use by another job"):
                without_sidecar({}, tmp_path)

        first.save(3)
    assert ranks_on(3).run(lambda rank, size: read({}, tmp_path)) == [3] * 3


def test_a_failed_write_raises_on_all_ranks_once_and_spoils_neither_the_memory_nor_the_disk(ranks_on, tmp_path):
    @ranks_on(3).run
    def _(rank, size):
        def full():
            error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return only_if(rank == 1, mock.patch.object(disk_files, "write_all", side_effect=error))

        checkpointer = without_sidecar({}, tmp_path)
        checkpointer.save(1, persist=True)
        checkpointer.restore()  # waits for the write
        with full():
            checkpointer.save(2, persist=True)
            checkpointer.restore()
        with raises("^gradkeel: on rank 1: step 2 is not on disk: .*(full|No space)"):
            checkpointer.save(3)
        assert (checkpointer.restore(), steps_in(tmp_path), checkpointer.save(4)) == (3, [1], True)
        with full(), raises("on rank 1: step 4 is not on disk"):
            checkpointer.close()
        assert read({}, tmp_path) == 1


def test_damage_to_one_ranks_file_takes_all_back_to_the_save_before_with_one_warning(ranks_on, tmp_path):
    @ranks_on(3).run
    def said(rank, size):
        def damage():
            if rank == 0:
                file = max(tmp_path.glob("step-*[0-9a-f]/rank-00002.safetensors"))
                file.write_bytes(file.read_bytes()[:-1] + b"!")
            dist.barrier()

        with without_sidecar({"held": (held := Holder())}, tmp_path, 1) as checkpointer:
            for step in 1, 2:
                held.state = {"step": step, "last bytes": b"."}
                checkpointer.save(step)
        damage()
        with stderr() as text:
            assert (read({"held": held}, tmp_path), held.state["step"]) == (1, 1)
        for each in tmp_path.glob("*.damaged") if rank == 0 else ():
            each.rename(tmp_path / "aside")
        damage()
        held.state = {}
        with raises("no save on disk is whole: .*rank-00002.safetensors has been altered"):
            read({"held": held}, tmp_path)
        assert (held.state, steps_in(tmp_path)) == ({}, [1])
        return text.getvalue()

    warning = r"gradkeel: warning: \S+rank-00002.safetensors has been altered.* from step 2 to step 1; .*\.damaged\n"
    assert re.fullmatch(warning + r"gradkeel: restored step 1 from disk \(\S+\)\n", said[0])
    assert said[1:] == ["", ""]


def test_a_file_that_one_rank_cannot_read_fails_the_restore_on_all(ranks_on, tmp_path):
    @ranks_on(3).run
    def _(rank, size):
        write({"model": network(0)}, tmp_path, replicated=["model"])
        model, opened = network(1), disk.StoredSave.open

        def failing(stored, number, **options):
            if (rank, number) == (2, 0):
                raise OSError("stale handle")
            return opened(stored, number, **options)

        with mock.patch.object(disk.StoredSave, "open", failing), raises("on rank 2: OSError: stale handle"):
            read({"model": model}, tmp_path)
        assert differences(model.state_dict(), network(1).state_dict()) == []


def test_load_checkpoint_takes_a_step_a_folder_or_names_and_says_what_there_is_instead(tmp_path):
    with without_sidecar({"one": (held := Holder()), "two": Holder()}, tmp_path, 1) as checkpointer:
        for step in 1, 2:
            held.state["step"] = step
            checkpointer.save(step)
    older, newer = sorted(tmp_path.glob("step-*"))
    assert load_checkpoint(tmp_path) == {"one": {"step": 2}, "two": {}}
    assert load_checkpoint(tmp_path, 1, names=["one"]) == load_checkpoint(older, names="one") == {"one": {"step": 1}}
    for arguments, message in [
        ({"step": 3}, "has no save of step 3, only of 1, 2"),
        ({"rank": 1}, "has ranks 0 to 0, not 1"),
        ({"names": ["three"]}, "lacks 'three'; it has 'one', 'two'"),
        ({"path": tmp_path / "absent"}, "is not a folder"),
        ({"path": tmp_path.parent}, "has no complete save"),
    ]:
        with raises(message):
            load_checkpoint(**{"path": tmp_path, **arguments})

    (newer / "rank-00000.safetensors").write_bytes(b"cut")
    with stderr() as text:
        assert load_checkpoint(tmp_path)["one"] == {"step": 1}
    assert "is truncated" in text.getvalue()
    assert sorted(tmp_path.glob("step-*")) == [older, newer]
    with raises("is truncated"):
        load_checkpoint(tmp_path, 2)
