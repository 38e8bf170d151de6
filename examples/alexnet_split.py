"""Trains an AlexNet-like classifier of handwritten digits, of which each rank holds one part.

gradkeel run --cpu-ranks 3 -- python examples/alexnet_split.py
"""

import argparse
from collections import OrderedDict

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

import gradkeel.torch

BATCH = 64


def load_data() -> tuple[Tensor, Tensor]:
    """Shuffled alike on every rank, since the first needs the images and the last their labels."""
    digits = load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32).unsqueeze(1)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(images[order], size=16), torch.tensor(digits.target)[order]


def make_model() -> nn.Sequential:
    def convolution(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, size, padding="same"), nn.ReLU(inplace=True)]

    features = nn.Sequential(
        *convolution(1, 16, 5),
        nn.MaxPool2d(2),
        *convolution(16, 32, 5),
        nn.MaxPool2d(2),
        *convolution(32, 64, 3),
        *convolution(64, 48, 3),
        *convolution(48, 48, 3),
        nn.MaxPool2d(2),
    )
    classifier = nn.Sequential(
        nn.Dropout(0.1),
        nn.Linear(48 * 2 * 2, 320),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
        nn.Linear(320, 320),
        nn.ReLU(inplace=True),
        nn.Linear(320, 10),
    )
    return nn.Sequential(OrderedDict(features=features, flatten=nn.Flatten(), classifier=classifier))


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.Linear):
        nn.init.kaiming_normal_(module.weight)


def main() -> None:
    schedules = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--schedule", choices=schedules, default="1f1b")
    parser.add_argument("--microbatches", type=int, default=4)
    arguments = parser.parse_args()

    dist.init_process_group("gradkeel")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images, labels = load_data()
    batches = [(images[end - BATCH : end], labels[end - BATCH : end]) for end in range(BATCH, len(labels), BATCH)]
    held_out, train = batches[:5], batches[5:]

    with torch.device("meta"):  # shapes alone: no rank ever holds the whole model
        model = make_model()
    stage = gradkeel.torch.split_model(
        model, images[:BATCH], schedule=arguments.schedule, microbatches=arguments.microbatches, init=initialise
    )
    held, whole = (sum(each.numel() for each in part.parameters()) for part in (stage.submod, model))
    print(f"rank {dist.get_rank()} holds {held} of {whole} parameters")
    # As a group, because a stage may have no parameters, and PyTorch refuses a bare empty list.
    optimizer = torch.optim.Adam([{"params": stage.parameters()}], lr=1e-3)
    schedule = schedules[arguments.schedule](stage, arguments.microbatches, loss_fn=nn.functional.cross_entropy)

    for epoch in range(1, arguments.epochs + 1):
        mean_loss = 0.0
        for images, labels in train:
            losses: list[Tensor] = []  # filled on the last stage
            optimizer.zero_grad()
            inputs = [images.to(stage.device)] if stage.is_first else []
            schedule.step(*inputs, target=labels.to(stage.device), losses=losses)
            optimizer.step()
            mean_loss += sum(loss.item() for loss in losses) / arguments.microbatches / len(train)
        if stage.is_last:
            print(f"epoch {epoch}/{arguments.epochs}  loss {mean_loss:.4f}")

    stage.submod.eval()
    right = 0
    for images, labels in held_out:
        with torch.no_grad():
            inputs = [images.to(stage.device)] if stage.is_first else []
            scores = schedule.eval(*inputs, target=labels.to(stage.device))
        if stage.is_last:
            right += int((scores.argmax(1).cpu() == labels).sum())
    if stage.is_last:
        count = len(held_out) * BATCH
        print(f"accuracy {right / count:.1%} on {count} held-out digits, with {stage.num_stages} stages")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
