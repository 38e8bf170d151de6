"""The callbacks for Hugging Face's Trainer and for Lightning, with the real libraries. See trainers/harness.py.

Every training is compared with one that had neither the callback nor a fault.
"""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import jobs

SCRIPTS = Path(__file__).parent / "trainers"
LIBRARIES = ["huggingface", "lightning"]
on_both = pytest.mark.parametrize("library", LIBRARIES)


@functools.cache
def python():
    return os.environ.get("GRADKEEL_FRAMEWORKS_PYTHON") or jobs.extra("frameworks", "python")


@pytest.fixture(scope="module")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.communicate(timeout=jobs.TIMEOUT)


class Trainings:
    """Trainings of one rank outside gradkeel, each in a process of its own, that share one `path`."""

    def __init__(self, server, folder):
        self.server, self.folder, self.path = server, folder, str(folder / "saves")

    def ask(self, **options):
        print(json.dumps({"folder": str(self.folder), **options}), file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())

    def unbroken(self, **options):
        result = self.ask(**options)
        assert "same" in result, result
        return result

    def finish(self, callback=(), **options):
        return self.unbroken(callback={"path": self.path, **dict(callback)}, **options)

    def kill_after(self, step, callback=(), **options):
        """Kills it at the end of the next step, with that step the newest on disk."""
        callback = {"path": self.path, "persist_every": step, **dict(callback)}
        result = self.ask(callback=callback, kill=["step", step + 1], wait_for_disk=[self.path, step], **options)
        assert result == {"signal": signal.SIGKILL}

    def check(self, kills, callback=(), **options):
        unbroken = self.unbroken(**options)
        for step in kills:
            self.kill_after(step, callback, **options)
        resumed = self.finish(callback, **options)
        assert resumed["steps"] == unbroken["steps"][kills[-1] :]
        assert resumed["same"] == unbroken["same"]
        return resumed


@pytest.fixture
def trainings(servers, library, tmp_path):
    if library not in servers:
        command = [python(), SCRIPTS / f"with_{library}.py", "serve"]
        servers[library] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return Trainings(servers[library], tmp_path)


@pytest.mark.slow  # the tests below resume each library on one rank, and test_checkpoint_parallel.py resumes several
@pytest.mark.parametrize("library", ["huggingface", "lightning"])
def test_two_ranks_that_are_killed_end_with_the_same_bits_and_one_rank_can_take_over(library, tmp_path, trainings):
    # An epoch has 5 steps. The faults come in the evaluation at the end of the first, and within the second.
    kills = [["evaluation", 5], ["step", 9]]
    callback = {"path": str(tmp_path / "job"), "persist_every": 3, "keep": 9}
    jobs.write(tmp_path, {"kills": kills, "samples": 56, "callback": callback}, "options.json")
    command = [python(), SCRIPTS / f"with_{library}.py", "job", tmp_path]
    result = jobs.run(
        "--cpu-ranks", 2, "--max-restarts", 2, "--", *command, env={**os.environ, "GRADKEEL_BACKOFF_SECONDS": "0"}
    )
    jobs.succeeded(result)
    restored = [
        int(step) for step in re.findall(r"\[rank 0\] gradkeel: restored step (\d+) from memory", result.stderr)
    ]
    assert len(restored) == len(kills), result.stderr
    assert all(1 <= killed - step <= 2 for (_, killed), step in zip(kills, restored, strict=True)), restored
    assert "different values" not in result.stderr  # so the model and the optimizer are saved once
    for rank in range(2):
        unbroken, broken = (
            json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for name in ["unbroken", "broken"]
        )
        assert broken["same"] == unbroken["same"]
        assert broken["same"]["step"] == 10
        assert len((tmp_path / f"steps-{rank}").read_text().split()) <= 10 + 2 * len(kills)
    progress, result = (json.loads((tmp_path / name).read_text()) for name in ["progress.json", "broken-0.json"])
    assert (progress["step"], progress["total"]) == (10, 10)
    assert float(progress["loss"]) == pytest.approx(result["last_loss"], rel=1e-4)

    # Two ranks have taken 9 batches each. So one goes on after 18 of 28, with 4 steps of this epoch and 10 of the next.
    (third,) = (tmp_path / "job").glob("step-000000003-*")
    shutil.copytree(third, Path(trainings.path, third.name))
    assert trainings.finish(samples=56)["steps"] == list(range(4, 18))


@on_both
def test_it_goes_on_from_disk_after_any_step(trainings):
    trainings.check(kills=range(1, 10))


@on_both
def test_it_goes_on_without_accumulation_from_an_epochs_first_batches(trainings, library):
    name = {"huggingface": "gradient_accumulation_steps", "lightning": "accumulate_grad_batches"}[library]
    trainings.check(kills=[1, 2, 5, 6], samples=10, arguments={name: 1})


@on_both
def test_the_samples_that_an_epoch_has_had_are_not_loaded_again(trainings):
    # Of the last epoch's 14 batches of 2 samples, 12 are done. Two of them are loaded again.
    assert trainings.check(kills=[9])["loaded"] == (2 + 2) * 2


@on_both
def test_a_stream_is_read_up_to_where_it_was(trainings, library):
    limit = {"max_steps": 10} if library == "huggingface" else {}
    trainings.check(kills=[2, 5, 7], data="stream", arguments=limit)


def with_workers(library, persistent):
    if library == "huggingface":
        return {
            "arguments": {
                "dataloader_num_workers": 1,
                "dataloader_persistent_workers": persistent,
                "eval_strategy": "no",
            }
        }
    return {"loader": {"num_workers": 1, "persistent_workers": persistent}}


@on_both
def test_replay_data_gives_workers_the_random_numbers_of_an_unbroken_run(trainings, library):
    trainings.check(kills=[7], callback={"replay_data": True}, **with_workers(library, persistent=False))


@on_both
@pytest.mark.parametrize("kills", [[3], [5, 7]])
def test_persistent_workers_go_on_in_the_same_order(trainings, library, kills):
    trainings.check(kills, data="plain", **with_workers(library, persistent=True))


def stopping_early(library):
    if library == "huggingface":
        return {"patience": 2, "arguments": {"num_train_epochs": 5, "metric_for_best_model": "loss"}}
    return {"patience": 2, "arguments": {"max_epochs": 5}}


@on_both
def test_early_stopping_keeps_its_count_and_a_stopped_training_stays_stopped(trainings, library):
    resumed = trainings.check(kills=[12], **stopping_early(library))
    assert resumed["same"]["step"] == 15
    again = trainings.finish(**stopping_early(library))
    assert (again["steps"], again["same"]) == ([], resumed["same"])


@on_both
def test_a_training_that_a_callback_has_paused_as_at_a_signal_goes_on(trainings, library):
    assert trainings.finish(pause_at=3)["steps"] == [1, 2, 3]
    assert trainings.finish()["steps"] == list(range(4 if library == "huggingface" else 3, 11))


@on_both
def test_a_finished_training_goes_on_only_if_it_is_given_more_epochs(trainings, library):
    def epochs(count):
        if library == "huggingface":
            return {"num_train_epochs": count, "lr_scheduler_type": "constant"}
        return {"max_epochs": count}

    first = trainings.finish(arguments=epochs(1))
    again = trainings.finish(arguments=epochs(1))
    assert (again["steps"], again["same"]) == ([], first["same"])
    longer = trainings.finish(arguments=epochs(2))
    assert longer["steps"] == [6, 7, 8, 9, 10]
    assert longer["same"]["weights"] == trainings.unbroken(arguments=epochs(2))["same"]["weights"]


@on_both
def test_each_of_two_trainings_in_a_script_has_its_own_saves(trainings, library):
    unbroken = trainings.unbroken(twice=True)
    trainings.finish()  # the first of them
    step = {"huggingface": 7, "lightning": 17}[library]  # only Lightning counts on
    callback = {"path": trainings.path, "persist_every": step}
    second = [f"{trainings.path}/training-2", step]
    assert trainings.ask(twice=True, callback=callback, kill=["step", step + 1], wait_for_disk=second) == {"signal": 9}
    resumed = trainings.finish(twice=True)
    assert resumed["steps"] == [step + 1, step + 2, step + 3]
    assert resumed["same"] == unbroken["same"]


@on_both
def test_a_training_that_has_raised_goes_on_when_it_is_called_again(trainings):
    resumed = trainings.finish({"persist_every": 1}, interrupt=["step", 8])
    assert resumed["steps"] == [*range(1, 9), 8, 9, 10]
    assert resumed["same"] == trainings.unbroken()["same"]


@on_both
def test_the_newer_of_a_save_and_the_librarys_own_checkpoint_is_taken(trainings, library):
    if library == "huggingface":
        trainings.unbroken(arguments={"save_strategy": "epoch"})
        checkpoint = str(trainings.folder / "checkpoint-5")
    else:
        trainings.unbroken(own_checkpoints=True)
        checkpoint = str(trainings.folder / "step=5.ckpt")
    from_checkpoint = trainings.unbroken(checkpoint=checkpoint)
    assert from_checkpoint["steps"] == [6, 7, 8, 9, 10]
    trainings.kill_after(2)
    trainings.kill_after(7, checkpoint=checkpoint)
    resumed = trainings.finish(checkpoint=checkpoint)
    assert resumed["steps"] == [8, 9, 10]
    if library == "huggingface":  # Lightning's checkpoints have no random state
        assert resumed["same"]["weights"] == from_checkpoint["same"]["weights"]
    else:
        assert resumed["same"]["rate"] == from_checkpoint["same"]["rate"]


@on_both
def test_an_epoch_of_another_length_goes_on_from_the_same_share(trainings):
    trainings.kill_after(3)  # 9 of 14 batches, so 18 of 28, which leaves 4 steps of this epoch and 10 of the next
    assert trainings.finish(samples=56)["steps"] == list(range(4, 18))


@on_both
def test_a_stream_that_has_become_too_short_is_an_error(trainings, library):
    options = {"data": "stream", "arguments": {"max_steps": 10}}
    trainings.kill_after(3, **options)
    error = trainings.ask(callback={"path": trainings.path}, samples=8, **options)["error"]
    assert "the saved epoch had taken 9 batches, but the data now ends after 4" in error


@pytest.mark.parametrize(
    ("library", "options", "words"),
    [
        ("huggingface", {"pretend": "DEEPSPEED"}, "the state that DEEPSPEED keeps"),
        ("lightning", {"pretend": "DeepSpeedStrategy"}, "the state that DeepSpeedStrategy keeps"),
        ("huggingface", {"two_callbacks": True}, "one Trainer twice"),
        ("lightning", {"two_callbacks": True}, "one Trainer twice"),
        ("lightning", {"arguments": {"strategy": "ddp_fork"}}, "ranks that fit() spawns or forks"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_the_first_step(trainings, options, words):
    result = trainings.ask(callback={}, **options)
    assert f"CheckpointError: gradkeel: CheckpointerCallback cannot save {words}" in result["error"]
    assert result["steps"] == []


@pytest.mark.parametrize("library", ["huggingface"])
class TestHuggingFace:
    def test_the_epochs_that_are_done_do_not_begin_again(self, trainings):
        assert trainings.check(kills=[12], arguments={"num_train_epochs": 4})["epochs"] == [2, 3]

    def test_evaluations_between_steps_drive_a_plateau_scheduler_and_choose_the_best_model(self, trainings):
        arguments = {
            "eval_on_start": True,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "steps",
            "save_steps": 2,
            "load_best_model_at_end": True,
            "greater_is_better": True,
            "metric_for_best_model": "loss",
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"mode": "max", "patience": 1},
        }
        trainings.check(kills=[4, 7], arguments=arguments)

    def test_ignore_data_skip_begins_the_epoch_again(self, trainings):
        trainings.kill_after(3)
        resumed = trainings.finish(arguments={"ignore_data_skip": True})
        assert resumed["steps"] == list(range(4, 11))
        assert resumed["loaded"] > 28  # the whole first epoch, and some of the second


@pytest.mark.parametrize("library", ["lightning"])
@pytest.mark.parametrize(
    "options",
    [
        {"old_package": True},
        {"data": "generator"},
        {"data": "stateful"},
        {"data": "stateful stream"},
        {"manual": True},
        {"scaler": True},
        {"averaging": True},
        {"arguments": {"max_epochs": -1, "max_steps": 9}},
        {"arguments": {"val_check_interval": 6, "reload_dataloaders_every_n_epochs": 1}},
        {"arguments": {"limit_train_batches": 10, "max_epochs": 3, "precision": "bf16-mixed"}},
    ],
    ids=json.dumps,
)
def test_lightning_goes_on_with(trainings, options):
    trainings.check(kills=[2, 4, 7], **options)


def test_gradkeel_imports_neither_library_unless_asked():
    code = "import sys, gradkeel, gradkeel.torch; print(*sys.modules)"
    modules = subprocess.check_output([python(), "-c", code], text=True).split()
    assert not {"transformers", "accelerate", "lightning", "pytorch_lightning"} & set(modules)


def test_without_lightning_the_import_names_what_to_install():
    result = subprocess.run([sys.executable, "-c", "import gradkeel.lightning"], capture_output=True, text=True)
    assert "needs the package lightning or pytorch-lightning" in result.stderr
