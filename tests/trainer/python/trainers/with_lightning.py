"""Trains a tiny model, with dropout, in Lightning's Trainer. On one rank, an epoch has 14 batches and 5 steps."""

import contextlib
import os

import harness
import lightning.pytorch
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from gradkeel.lightning import CheckpointerCallback

RANKS = int(os.environ.get("WORLD_SIZE", 1))  # which Lightning unsets after a fit


class ResumableStream(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < harness.SAMPLES:
            self.position += 1
            yield harness.noisy(self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def make_loader(data, samples, loader):
    if data == "stream":
        return DataLoader(harness.Stream(samples), 2)
    if data == "stateful stream":
        return StatefulDataLoader(ResumableStream(), 2)
    if data == "stateful":
        return StatefulDataLoader(harness.Samples(samples), 2, shuffle=True)
    if data == "generator":
        return DataLoader(harness.Samples(samples), 2, shuffle=True, generator=torch.Generator().manual_seed(3))
    return DataLoader(harness.Samples(samples, getattr(harness, data)), 2, shuffle=True, **loader)


def make_module(package, faults, loader, manual):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not manual
            self.layers = nn.Sequential(
                nn.Embedding(harness.VOCABULARY, 8),
                nn.BatchNorm1d(harness.TOKENS),
                nn.Dropout(0.3),
                nn.Linear(8, harness.VOCABULARY),
            )
            self.batches = 0  # kept by the checkpoint hooks
            self.epoch_losses = []
            self.noted = 0

        def loss(self, batch):
            return nn.functional.cross_entropy(self.layers(batch["input_ids"]).transpose(1, 2), batch["labels"])

        def train_dataloader(self):
            return loader()

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch  # in no state dict
            self.trainer.optimizers[0].param_groups[0]["weight_decay"] *= 2  # which must not happen twice

        def training_step(self, batch, index):
            self.batches += 1
            loss = self.loss(batch) * self.scale
            self.last_loss = loss.item()
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=2)
            if manual:
                self.manual_backward(loss)
                if index % 3 == 2 or self.trainer.is_last_batch:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def on_train_batch_start(self, batch, index):
            self.noted = self.global_step

        def on_train_batch_end(self, output, batch, index):
            if self.global_step != self.noted:
                faults.at("step", self.global_step)

        def validation_step(self, batch, index):
            self.log("val_loss", self.loss(batch), batch_size=2, sync_dist=True)
            if not self.trainer.sanity_checking:
                faults.at("evaluation", self.global_step)

        def on_train_epoch_end(self):
            self.epoch_losses.append(self.trainer.callback_metrics["loss"].item())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = self.batches, self.epoch_losses

        def on_load_checkpoint(self, checkpoint):
            self.batches, self.epoch_losses = checkpoint["mine"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
            schedulers = torch.optim.lr_scheduler
            plateau = schedulers.ReduceLROnPlateau(optimizer, "max", patience=0)
            return [optimizer], [
                {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
                {"scheduler": schedulers.ExponentialLR(optimizer, 0.5), "interval": "epoch"},
                {"scheduler": plateau, "monitor": "val_loss"},
            ]

    return Module()


def train(faults, folder, callback=None, data="noisy", samples=harness.SAMPLES, arguments=None, **options):
    package = pytorch_lightning if options.get("old_package") else lightning.pytorch
    package.seed_everything(1, verbose=False)
    manual = options.get("manual", False)
    module = make_module(package, faults, lambda: make_loader(data, samples, options.get("loader", {})), manual)
    callbacks = [] if callback is None else [CheckpointerCallback(**callback)]
    if "patience" in options:
        callbacks.append(package.callbacks.EarlyStopping("val_loss", min_delta=100, patience=options["patience"]))
    if "pause_at" in options:

        class Pause(package.Callback):
            def on_train_batch_end(self, trainer, *_):
                trainer.should_stop |= trainer.global_step == options["pause_at"]

        callbacks.append(Pause())
    if options.get("averaging"):
        callbacks.append(package.callbacks.WeightAveraging())
    if options.get("own_checkpoints"):
        callbacks.append(package.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1))
    defaults = {
        "accelerator": "cpu",
        "devices": RANKS,
        "strategy": "ddp" if RANKS > 1 else "auto",
        "max_epochs": 2,
        "accumulate_grad_batches": 1 if manual else 3,
        "logger": False,
        "enable_checkpointing": options.get("own_checkpoints", False),
        "enable_model_summary": False,
        "default_root_dir": folder,
    }
    if "pretend" in options:  # DeepSpeed is not installed, and needs a GPU
        name = {"__module__": f"{package.__name__}.strategies.deepspeed"}
        defaults["strategy"] = type(options["pretend"], (package.strategies.DDPStrategy,), name)()
    if options.get("scaler"):
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
        defaults["plugins"] = [package.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    if options.get("two_callbacks"):
        callbacks.append(CheckpointerCallback())
    trainer = package.Trainer(callbacks=callbacks, **{**defaults, **(arguments or {})})
    validation = DataLoader([harness.plain(index) for index in range(4)], 4)
    if faults.interrupt:
        with contextlib.suppress(harness.Interrupted):
            trainer.fit(module, val_dataloaders=validation)
    trainer.fit(module, val_dataloaders=validation, ckpt_path=options.get("checkpoint"))
    if options.get("twice"):
        trainer.fit_loop.max_epochs *= 2
        trainer.fit(module, val_dataloaders=validation)
    assert not {"run", "advance"} & {*vars(trainer.fit_loop), *vars(trainer.fit_loop.epoch_loop)}
    same = {
        "weights": harness.digest(module),
        "logs": module.epoch_losses,
        "step": trainer.global_step,
        "batches": module.batches,
        "counters": {key: each for key, each in trainer.fit_loop.state_dict().items() if key != "state_dict"},
        "precision": trainer.precision_plugin.state_dict(),
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
    }
    trainer.validate(module, validation, verbose=False)
    return {"same": same, "last_loss": getattr(module, "last_loss", None)}


if __name__ == "__main__":
    harness.main(train)
