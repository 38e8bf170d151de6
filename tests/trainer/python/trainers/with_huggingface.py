"""Trains a tiny GPT-2, with dropout, in Hugging Face's Trainer. On one rank, an epoch has 14 batches and 5 steps."""

import contextlib

import harness
import transformers
from accelerate import DistributedType
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from gradkeel.huggingface import CheckpointerCallback


class Events(TrainerCallback):
    def __init__(self, faults):
        self.faults, self.epochs = faults, []

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.epochs.append(int(state.epoch))

    def on_step_end(self, args, state, control, **kwargs):
        self.faults.at("step", state.global_step)

    def on_evaluate(self, args, state, control, **kwargs):
        self.faults.at("evaluation", state.global_step)


def train(faults, folder, callback=None, data="noisy", samples=harness.SAMPLES, arguments=None, **options):
    transformers.set_seed(1)
    sizes = {"vocab_size": harness.VOCABULARY, "n_positions": harness.TOKENS, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 1e-2,
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    events = Events(faults)
    callbacks = [events] + ([] if callback is None else [CheckpointerCallback(**callback)])
    if "patience" in options:
        callbacks.append(transformers.EarlyStoppingCallback(options["patience"], early_stopping_threshold=100))
    if "pause_at" in options:

        class Pause(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= state.global_step == options["pause_at"]

        callbacks.append(Pause())
    if options.get("two_callbacks"):
        callbacks.append(CheckpointerCallback())
    trainer = Trainer(
        model,
        TrainingArguments(folder, **{**defaults, **(arguments or {})}),
        train_dataset=harness.Stream(samples) if data == "stream" else harness.Samples(samples, getattr(harness, data)),
        eval_dataset=[harness.plain(index) for index in range(4)],
        callbacks=callbacks,
    )
    if "pretend" in options:  # DeepSpeed is not installed, and needs a GPU

        class Pretend(TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                trainer.accelerator.state.distributed_type = DistributedType(options["pretend"])

        trainer.callback_handler.callbacks.insert(0, Pretend())
    if faults.interrupt:
        with contextlib.suppress(harness.Interrupted):
            trainer.train()
    output = trainer.train(options.get("checkpoint"))
    if options.get("twice"):
        output = trainer.train()
    assert not {"_run_epoch", "get_batch_samples", "_evaluate"} & vars(trainer).keys()
    timed = ("_runtime", "_per_second")
    logs = [{key: each[key] for key in each if not key.endswith(timed)} for each in trainer.state.log_history]
    return {
        "same": {"weights": harness.digest(model), "logs": logs, "step": output.global_step},
        "epochs": events.epochs,
        "last_loss": next((each["loss"] for each in reversed(logs) if "loss" in each), None),
    }


if __name__ == "__main__":
    harness.main(train)
