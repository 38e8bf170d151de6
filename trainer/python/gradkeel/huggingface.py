"""`CheckpointerCallback`, with which Hugging Face's `Trainer` goes on from its last step after a fault.

A callback's events can neither move the Trainer to an epoch nor see the moment between two steps. So for the length of
one `train`, this wraps a few methods of that one Trainer. All of it runs on the thread that trains.
"""

from __future__ import annotations

import collections
import inspect
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState, TrainerCallback
from transformers.trainer_utils import has_length

from ._callbacks.position import Position, can_skip_samples, keep_random_state, random_state
from ._callbacks.training import Settings, Training, learning_rates_kept, refusal
from ._progress import report
from ._snapshots.parts import tell

__all__ = ["CheckpointerCallback"]

# The fields of TrainerState that training changes. The others follow from the arguments.
_STATE_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_TRAINER_FIELDS = (
    "current_flos",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)
_OWN_CHECKPOINTS = "Use the Trainer's own checkpoints"


class CheckpointerCallback(TrainerCallback):
    """Saves the whole training state after every step, restores the newest when `train` begins, and reports
    the progress as `gradkeel.report` does.

    `path`, `persist_every` and `keep` are those of `gradkeel.torch.Checkpointer`. With `replay_data`, a resumed epoch
    loads all its earlier batches again, so that the loader's workers draw the random numbers of an unbroken run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        persist_every: int | None = None,
        *,
        keep: int = 2,
        replay_data: bool = False,
    ) -> None:
        self._settings = Settings(path, persist_every, keep, replay_data)
        self._run: _Run | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.training.unhook()  # that `train` has raised
        trainer, checkpoint = _find_caller()
        _check(trainer)
        self._run = _Run(trainer, self._settings, checkpoint)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is None or not self._run.is_fetching:
            raise refusal(
                "this Trainer, whose loop does not call _run_epoch and get_batch_samples, or got the callback late",
                _OWN_CHECKPOINTS,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        report(state.global_step, state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and "loss" in logs:
            report(state.global_step, loss=logs["loss"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run = None


def _find_caller() -> tuple[Any, str | None]:
    """The Trainer, which callbacks are not given, and its `resume_from_checkpoint`."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), transformers.Trainer):
            return frame.f_locals["self"], frame.f_locals.get("resume_from_checkpoint")
        frame = frame.f_back
    raise refusal("a loop other than that of transformers.Trainer", "Use gradkeel.torch.Checkpointer in it")


def _check(trainer: Any) -> None:
    if not hasattr(trainer, "_run_epoch"):
        raise refusal(f"the Trainer of transformers {transformers.__version__}", "It needs 5.3 or later")
    if sum(isinstance(each, CheckpointerCallback) for each in trainer.callback_handler.callbacks) > 1:
        raise refusal("one Trainer twice", "Give it one CheckpointerCallback")
    if trainer.state.is_hyper_param_search:
        raise refusal("a hyperparameter search, whose trials may differ after a restart", "Leave the callback out")
    kind = trainer.accelerator.distributed_type.value
    if kind == "FSDP" and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
        raise refusal("the shards of FSDP1", "Use FSDP2, or the Trainer's own checkpoints")
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP"):
        raise refusal(f"the state that {kind} keeps", _OWN_CHECKPOINTS)


class _LogHistory:
    """`TrainerState.log_history` as lines of JSON. Each entry is encoded once, and a save only copies the bytes."""

    def __init__(self) -> None:
        self._lines = bytearray()
        self._count = 0

    def encode(self, entries: list[Any]) -> bytes:
        if len(entries) < self._count:
            self._lines, self._count = bytearray(), 0
        for entry in entries[self._count :]:
            self._lines += json.dumps(entry, default=self._plain).encode() + b"\n"
        self._count = len(entries)
        return bytes(self._lines)

    @staticmethod
    def _plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise refusal(f"a logged value of the type {type(value).__name__}", "Log only what JSON can hold")
        return value.tolist()

    @staticmethod
    def decode(lines: bytes) -> list[Any]:
        return [json.loads(line) for line in lines.splitlines()]


class _Run:
    """One call of `train`."""

    def __init__(self, trainer: Any, settings: Settings, checkpoint: str | None) -> None:
        self._trainer, self._replay_data = trainer, settings.replay_data
        self._loader = trainer.callback_handler.train_dataloader
        self._length = len(self._loader) if has_length(self._loader) else None
        self._position, self._log_history = Position(), _LogHistory()
        self._epoch = 0
        self._batches: Iterator[Any] | None = None  # of a resumed epoch, in place of the Trainer's iterator
        self._began = time.time()
        self._earlier_seconds = 0.0  # that earlier attempts have trained
        self._must_seek = False  # the next fetch is the first of a resumed epoch
        self._finished = False
        self.is_fetching = False

        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        objects = {
            "model": trainer.model_wrapped,
            "optimizer": optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        objects = {name: each for name, each in objects.items() if each is not None}
        self.training = Training(settings, "transformers", objects, self._collect)
        self._restored = self._restore(checkpoint)  # until the epoch has been resumed
        self._restore_random_state = keep_random_state()
        self.training.saved_step = trainer.state.global_step

        self.training.hook(trainer, "_run_epoch", self._run_epoch)
        self.training.hook(trainer, "get_batch_samples", self._get_batch_samples)
        self.training.hook(trainer, "_finalize_training", self._finalize_training)
        self.training.hook(trainer, "_evaluate", self._unless_resuming)  # for eval_on_start
        self.training.hook(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)

    def _has_lost_patience(self) -> bool:
        """Any other early end, as at a signal or a time limit, is a pause: the next start goes on from it."""
        return any(
            isinstance(each, transformers.EarlyStoppingCallback)
            and each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in self._trainer.callback_handler.callbacks
        )

    def _stateful_callbacks(self) -> dict[str, Any]:
        found, counts = {}, collections.Counter[str]()
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                counts[name] += 1
                found[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback
        return found

    def _collect(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": {name: getattr(state, name) for name in _STATE_FIELDS},
            "trainer": {name: getattr(trainer, name) for name in _TRAINER_FIELDS if hasattr(trainer, name)},
            "loss": trainer._tr_loss,
            "log_history": self._log_history.encode(state.log_history),
            "callbacks": {name: callback.state() for name, callback in self._stateful_callbacks().items()},
            "stopped_early": self._finished and state.global_step < state.max_steps and self._has_lost_patience(),
            "seconds": self._earlier_seconds + time.time() - self._began,
            "epoch": self._epoch,
            "position": self._position.state_dict(self._length),
        }

    def _restore(self, checkpoint: str | None) -> dict[str, Any] | None:
        trainer, restored = self._trainer, self.training.restore()
        if restored is None:
            return None
        if restored["state"]["global_step"] < trainer.state.global_step:
            if trainer.is_world_process_zero():
                tell(f"going on from {checkpoint} instead, which is at step {trainer.state.global_step}")
            trainer._load_from_checkpoint(checkpoint, trainer.model_wrapped if trainer.is_fsdp_enabled else None)
            trainer._load_optimizer_and_scheduler(checkpoint)
            trainer._load_scaler(checkpoint)
            return None
        self._epoch, self._earlier_seconds = restored["epoch"], restored["seconds"]
        self._position.load_state_dict(restored["position"], self._length, trainer.args.gradient_accumulation_steps)
        self._load_counters(restored)
        return restored

    def _load_counters(self, restored: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(restored["state"], log_history=_LogHistory.decode(restored["log_history"]))
        vars(trainer).update(restored["trainer"])
        trainer._tr_loss.copy_(restored["loss"])
        for name, callback in self._stateful_callbacks().items():
            state = restored["callbacks"].get(name, {})
            arguments = {key: value for key, value in state.get("args", {}).items() if key in vars(callback)}
            for key, value in {**arguments, **state.get("attributes", {})}.items():
                setattr(callback, key, value)

    def _unless_resuming(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if self._restored is None else None

    def _on_epoch_begin(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        return original(args, state, control) if self._restored is None else control

    def _run_epoch(self, original: Callable[..., None], **arguments: Any) -> None:
        try:
            if self._restored is None:
                self._run_whole_epoch(original, arguments)
            else:
                self._run_remaining_epochs(original, arguments, self._restored)
        except BaseException:
            self.training.unhook()
            raise

    def _run_whole_epoch(self, original: Callable[..., None], arguments: dict[str, Any]) -> None:
        self._epoch, self._batches = arguments["epoch"], None
        self._position.note_iterator([self._loader], random_state([self._loader]))
        if arguments["resume_from_checkpoint"] is not None and arguments["epoch"] == arguments["epochs_trained"]:
            self._position.batches = arguments["steps_trained_in_current_epoch"]
        original(**arguments)

    def _run_remaining_epochs(
        self, original: Callable[..., None], arguments: dict[str, Any], restored: dict[str, Any]
    ) -> None:
        """The Trainer has chosen its first epoch already, so this takes the place of its loop over epochs."""
        trainer, position = self._trainer, self._position
        arguments = {**arguments, "resume_from_checkpoint": None}
        arguments["start_time"] -= self._earlier_seconds
        if not restored["stopped_early"] and trainer.state.global_step < trainer.state.max_steps:
            self._resume_epoch(original, arguments, restored)
            # After a resize, the Trainer's count of epochs may be too small to reach max_steps.
            endless = position.resized and trainer.args.max_steps > 0
            while not trainer.control.should_training_stop and (
                endless or self._epoch + 1 < trainer.state.num_train_epochs
            ):
                self._begin_epoch()
                self._run_whole_epoch(original, {**arguments, "epoch": self._epoch + 1})
        trainer.control.should_training_stop = True

    def _begin_epoch(self) -> None:
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)

    def _resume_epoch(self, original: Callable[..., None], arguments: dict[str, Any], restored: dict[str, Any]) -> None:
        trainer, position = self._trainer, self._position
        self._restored = None
        if position.batches == self._length:  # a finished training has been given more steps
            position.resume_generators([self._loader], restored["position"])
            self._restore_random_state()
            return
        with learning_rates_kept([trainer.optimizer], [trainer.lr_scheduler]):
            self._begin_epoch()
        self._load_counters(restored)
        if trainer.args.ignore_data_skip:
            position.batches = 0
        self._must_seek = True
        # With these arguments the Trainer counts on from that batch, and opens no file but that of its random state.
        self.training.hook(trainer, "_load_rng_state", lambda original, checkpoint: None)
        resumed = {"resume_from_checkpoint": "", "steps_trained_in_current_epoch": position.batches}
        original(**{**arguments, **resumed, "epoch": self._epoch, "epochs_trained": self._epoch})

    def _seek(self) -> Iterator[Any]:
        """It is called after the Trainer has made its own iterator, which may draw a seed."""
        loader = self._loader
        for each in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
            if hasattr(each, "set_epoch"):
                each.set_epoch(self._epoch)  # type: ignore[union-attr]
        plain = loader.base_dataloader if type(loader) is DataLoaderShard else loader
        skippable = plain if can_skip_samples(plain) and not self._replay_data else None
        batches = self._position.resume([loader], lambda: iter(loader), skippable)
        self._restore_random_state()
        return batches

    def _get_batch_samples(
        self, original: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The last step has been logged and evaluated, and nothing of the next has begun."""
        if self._must_seek:
            self._batches, self._must_seek = self._seek(), False
        self.is_fetching = True
        self.training.save_if_new(self._trainer.state.global_step)
        return original(self._counted(batches if self._batches is None else self._batches), *args, **kwargs)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            self._position.note_batch()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._position.batches += 1
            yield batch

    def _finalize_training(self, original: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        """Saves before the Trainer logs its summary and loads its best model, which a restart thus does again."""
        self._finished = True
        try:
            self.training.finish(self._trainer.state.global_step)
        finally:
            self.training.unhook()
        return original(trial, samples, start_time - self._earlier_seconds)
