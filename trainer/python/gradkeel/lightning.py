"""`CheckpointerCallback`, with which Lightning's `Trainer` goes on from its last step after a fault.

Lightning's own resumption begins an epoch's data again, and no callback's hook comes between two steps. So for the
length of one `fit`, this wraps a few methods of that one Trainer's loops. All of it runs on the thread that trains.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ._callbacks.position import Position, can_skip_samples, is_stateful, keep_random_state, random_state
from ._callbacks.training import Settings, Training, learning_rates_kept, refusal
from ._progress import report
from ._snapshots.parts import tell

__all__ = ["CheckpointerCallback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning comes as two packages with separate classes. The callback belongs to each one that is installed.
    _PACKAGES = [
        importlib.import_module(name)
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    ]
    if not _PACKAGES:
        raise ModuleNotFoundError("gradkeel.lightning needs the package lightning or pytorch-lightning")

    class Callback(*(package.Callback for package in _PACKAGES)):
        pass


_OWN_CHECKPOINTS = "Use Lightning's own checkpoints"


class CheckpointerCallback(Callback):
    """Saves the whole training state after every step, restores the newest when `fit` begins, and reports the
    progress as `gradkeel.report` does.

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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            _check(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:
            return
        loop = trainer.fit_loop

        def run() -> None:
            """Lightning has loaded `ckpt_path` and made its sanity check by now."""
            del loop.run
            _Fit(trainer, self._settings).run()

        loop.run = run

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        total = trainer.max_steps  # a module that steps its optimizers itself does so as often as it likes
        if pl_module.automatic_optimization:
            total = trainer.estimated_stepping_batches
            if loss is not None and trainer.accumulate_grad_batches > 1:
                loss = loss * trainer.accumulate_grad_batches  # by which Lightning has divided it
        report(trainer.global_step, total if total > 0 else math.inf, loss)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        vars(trainer.fit_loop).pop("run", None)


def _package_of(trainer: Any) -> Any:
    return importlib.import_module(type(trainer.fit_loop).__module__.rpartition(".loops.")[0])


def _check(trainer: Any) -> None:
    package, strategy = _package_of(trainer), trainer.strategy
    if not hasattr(trainer.fit_loop, "on_iteration_done"):
        raise refusal(f"the Trainer of Lightning {package.__version__}", "It needs 2.5 or later")
    if sum(isinstance(each, CheckpointerCallback) for each in trainer.callbacks) > 1:
        raise refusal("one Trainer twice", "Give it one CheckpointerCallback")
    # The nearest of Lightning's own classes decides, since DeepSpeedStrategy is a DDPStrategy too.
    kind = next(each for each in type(strategy).__mro__ if each.__module__.startswith(package.__name__ + "."))
    if kind.__name__ not in ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"):
        raise refusal(f"the state that {type(strategy).__name__} keeps", _OWN_CHECKPOINTS)
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise refusal("ranks that fit() spawns or forks", 'Use strategy="ddp"')
    if getattr(strategy, "_model_averaging_period", None) is not None:
        raise refusal("the state of post-local SGD", _OWN_CHECKPOINTS)
    if package.utilities.signature_utils.is_param_in_hook_signature(
        trainer.lightning_module.training_step, "dataloader_iter", explicit=True
    ):
        raise refusal("the position of a training_step that takes dataloader_iter", "Let it take a batch")


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {name if place == 0 else f"{name}_{place + 1}": each for place, each in enumerate(objects)}


class _Hooks:
    """The state that the module, its data module and the callbacks put in one of Lightning's checkpoints."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module

    def _standard_entries(self) -> dict[str, Any]:
        return {
            "epoch": self._trainer.current_epoch,
            "global_step": self._trainer.global_step,
            "pytorch-lightning_version": _package_of(self._trainer).__version__,
            "state_dict": self._module.state_dict(),
            "optimizer_states": [],
            "lr_schedulers": [],
        }

    def collect(self) -> dict[str, Any]:
        trainer, standard = self._trainer, self._standard_entries()
        weights = dict(standard["state_dict"])
        callbacks = {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}
        checkpoint = {**standard, "callbacks": callbacks}
        if trainer.datamodule is not None and (state := trainer.datamodule.state_dict()):
            checkpoint[type(trainer.datamodule).__qualname__] = state
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, self._module, checkpoint)
        self._module.on_save_checkpoint(checkpoint)
        # The model is saved already, unless a hook has put other weights in its place, as WeightAveraging does.
        if any(weights.get(name) is not value for name, value in checkpoint.get("state_dict", {}).items()):
            del standard["state_dict"]
        return {key: value for key, value in checkpoint.items() if key not in standard}

    def load(self, saved: dict[str, Any]) -> None:
        trainer, checkpoint = self._trainer, {**self._standard_entries(), **copy.deepcopy(saved)}
        self._module.on_load_checkpoint(checkpoint)
        if trainer.datamodule is not None and (state := checkpoint.get(type(trainer.datamodule).__qualname__)):
            trainer.datamodule.load_state_dict(state)
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, self._module, checkpoint)
        for callback in trainer.callbacks:
            if state := checkpoint.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)


class _EpochMetrics:
    """The running totals of `self.log(..., on_epoch=True)`, which a scheduler or early stopping may follow.

    Lightning makes a total when its name is first logged, so a restored one waits here until then.
    """

    def __init__(self, totals: Any) -> None:
        self._totals = totals
        self.waiting: dict[str, Any] = {}

    def collect(self) -> dict[str, Any]:
        present = {
            name: (total.value, getattr(total, "cumulated_batch_size", None))
            for name, total in self._totals.items()
            if total.is_tensor and total.meta.on_epoch and not total.has_reset
        }
        return {**self.waiting, **present}

    def merge(self) -> None:
        for name in [name for name in self.waiting if name in self._totals]:
            total, (value, samples) = self._totals[name], self.waiting.pop(name)
            is_extreme = total.meta.is_max_reduction or total.meta.is_min_reduction
            total.value = (total.meta.reduce_fx if is_extreme else torch.add)(value.to(total.value), total.value)
            if samples is not None:
                total.cumulated_batch_size = total.cumulated_batch_size + samples.to(total.cumulated_batch_size)


class _Fit:
    """One call of `fit`."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._replay_data = trainer, settings.replay_data
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._position, self._hooks = Position(), _Hooks(trainer)
        self._epoch_metrics = _EpochMetrics(self._epoch_loop._results)
        self._earlier_loader_states: list[Any] | None = None  # from before the last batch was taken
        self._restored: dict[str, Any] | None = None  # until the epoch has been resumed
        self._resuming = contextlib.ExitStack()  # undoes what the start of a resumed epoch does a second time
        self._finished = False
        objects = {
            "model": trainer.strategy.model,
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", self._schedulers),
        }
        self._training = Training(settings, "lightning", objects, self._collect)

    def run(self) -> None:
        self._restore()
        self._training.saved_step = self._trainer.global_step
        self._training.hook(self._loop, "_load_combined_loader_states", self._before_first_iterator)
        self._training.hook(self._epoch_loop, "on_run_start", self._on_epoch_start)
        self._training.hook(self._epoch_loop, "advance", self._advance)
        try:
            self._loop.run()
        finally:
            self._training.unhook()
        self._resuming.close()  # in case no epoch has begun, as when max_steps has been lowered
        if self._trainer.should_stop and not _has_stopped_early(self._trainer):
            self._training.finish(None)  # Lightning has closed the epoch, and the last save has the rest before it
            return
        self._finished = True
        self._training.finish(self._trainer.global_step)

    @property
    def _loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def _length(self) -> int | None:
        return None if math.isinf(self._loop.max_batches) else int(self._loop.max_batches)

    @property
    def _loaders_are_stateful(self) -> bool:
        return all(map(is_stateful, self._loaders))

    def _collect(self) -> dict[str, Any]:
        trainer, loops = self._trainer, self._loop.state_dict()
        loader_states = loops["state_dict"].pop("combined_loader", None)
        if self._length is None:
            loader_states = self._earlier_loader_states  # Lightning reads such loaders one batch ahead
        return {
            "global_step": trainer.global_step,
            "finished": self._finished,
            "should_stop": trainer.should_stop and _has_stopped_early(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "loops": loops,
            "last_reload": self._loop._last_train_dl_reload_epoch,
            "precision": trainer.precision_plugin.state_dict(),
            "hooks": self._hooks.collect(),
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
            "epoch_metrics": self._epoch_metrics.collect(),
            "position": self._position.state_dict(self._length),
            "loaders": loader_states if self._loaders_are_stateful else None,
        }

    def _restore(self) -> None:
        trainer, restored = self._trainer, self._training.restore()
        if restored is None:
            return
        if trainer.ckpt_path and restored["global_step"] < trainer.global_step:
            if trainer.is_global_zero:
                tell(f"going on from {trainer.ckpt_path} instead, which is at step {trainer.global_step}")
            trainer._checkpoint_connector.restore(trainer.ckpt_path)
            return
        restore_random_state = keep_random_state()
        trainer.precision_plugin.load_state_dict(restored["precision"])
        self._load_counters(restored)
        self._loop.setup_data()
        self._loop._last_train_dl_reload_epoch = restored["last_reload"]
        if restored["finished"]:
            self._position.resume_generators(self._loaders, restored["position"])
            restore_random_state()
            return
        # The hooks of the epoch's start run again, since they set up much that is in no state dict.
        self._restored = restored
        self._resuming.callback(restore_random_state)
        self._resuming.enter_context(learning_rates_kept(trainer.optimizers, self._schedulers))
        self._resuming.callback(self._load_counters, restored)

    def _load_counters(self, restored: dict[str, Any]) -> None:
        trainer = self._trainer
        self._loop.load_state_dict(restored["loops"])
        # Lightning would now guess how far the step had come. But these counters are from between two steps.
        for loop in _nested_loops(self._loop):
            loop.on_iteration_done()
        trainer.should_stop = restored["should_stop"]
        trainer.accumulate_grad_batches = restored["accumulate_grad_batches"]
        device = trainer.strategy.root_device
        metrics = trainer._logger_connector._callback_metrics
        metrics.update(
            {
                name: each.to(device) if torch.is_tensor(each) else each
                for name, each in restored["callback_metrics"].items()
            }
        )
        self._hooks.load(restored["hooks"])

    def _before_first_iterator(self, original: Callable[[], None]) -> None:
        """Lightning has new loaders, and is about to make their iterator."""
        original()
        self._position.note_iterator(self._loaders, random_state(self._loaders))

    def _on_epoch_start(self, original: Callable[[Any], None], fetcher: Any) -> None:
        earlier, state = self._loop._combined_loader._iterator, random_state(self._loaders)
        original(fetcher)
        self._epoch_metrics.waiting, self._earlier_loader_states = {}, None
        if self._restored is not None:
            self._resume_epoch(self._restored, fetcher)
            self._restored = None
        elif self._loop._combined_loader._iterator is not earlier:
            self._position.note_iterator(self._loaders, state)

    def _resume_epoch(self, restored: dict[str, Any], fetcher: Any) -> None:
        combined, position, loaders = self._loop._combined_loader, self._position, self._loaders
        same = position.load_state_dict(restored["position"], self._length, restored["accumulate_grad_batches"])
        combined.reset()  # ends persistent workers, which hold on to their sampler
        if same and restored["loaders"] is not None:
            combined._load_state_dicts(restored["loaders"])
            ahead, fetcher.prefetch_batches = fetcher.prefetch_batches, 0
            iter(fetcher)  # which draws a seed, so the batch ahead is read apart from it
            fetcher.prefetch_batches = ahead
            count = ahead if self._length is None else 0
            position.resume_stateful(loaders, lambda: fetcher.batches.extend([next(fetcher) for _ in range(count)]))
        else:
            can_skip = len(loaders) == 1 and can_skip_samples(loaders[0]) and not self._replay_data
            position.resume(loaders, lambda: iter(fetcher), loaders[0] if can_skip else None)
        self._resuming.close()
        progress = self._epoch_loop.batch_progress.current
        if not same:
            progress.load_state_dict(dict.fromkeys(progress.state_dict(), position.batches))
        fetcher.fetched = progress.ready + len(fetcher.batches)
        self._epoch_metrics.waiting = dict(restored["epoch_metrics"])

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """The last batch has been logged and validated, and nothing of the next has begun."""
        reads_ahead = self._length is None and self._loaders_are_stateful
        if self._epoch_loop.restarting or (reads_ahead and self._earlier_loader_states is None):
            self._training.saved_step = self._trainer.global_step  # there is no way back to this moment
        self._training.save_if_new(self._trainer.global_step)
        if reads_ahead:
            self._earlier_loader_states = copy.deepcopy(self._loop._combined_loader._state_dicts())
        self._position.note_batch()
        before = self._epoch_loop.batch_progress.current.ready
        original(fetcher)
        self._position.batches += self._epoch_loop.batch_progress.current.ready - before
        self._epoch_metrics.merge()


def _has_stopped_early(trainer: Any) -> bool:
    """By an EarlyStopping. Any other early end, as at a signal, is a pause: the next start goes on from it."""
    return any(
        each.stopped_epoch > 0 or each.wait_count >= max(each.patience, 1) for each in trainer.early_stopping_callbacks
    )


def _nested_loops(loop: Any) -> Iterator[Any]:
    yield loop
    for each in vars(loop).values():
        if hasattr(each, "on_iteration_done"):
            yield from _nested_loops(each)
