"""Trains a classifier of scikit-learn's handwritten digits with DistributedDataParallel.

gradkeel run --cpu-ranks 3 -- python examples/digits.py

It saves its state in the sidecar after every step, and goes on from there after a restart in place. With --checkpoint
the state also goes to disk, and so outlives the job.
"""

import argparse
import hashlib
import itertools
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradkeel.torch


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """Returns the digits to train on, and the fifth that is held out."""
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, train = order.tensor_split([len(labels) // 5])
    return TensorDataset(images[train], labels[train]), TensorDataset(images[held_out], labels[held_out])


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--pause", type=float, default=0, help="seconds to rest after each epoch")
    parser.add_argument("--checkpoint", help="a folder that all ranks share, to save to and to resume from")
    arguments = parser.parse_args()

    dist.init_process_group("gradkeel")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, held_out = load_data()
    sampler: DistributedSampler[int] = DistributedSampler(train)
    batches = DataLoader(train, batch_size=16, sampler=sampler)
    model = nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    checkpointer = gradkeel.torch.Checkpointer(
        {"model": model, "optimizer": optimizer},
        path=arguments.checkpoint,
        persist_every=len(batches) if arguments.checkpoint else None,
    )
    steps = checkpointer.restore()

    for epoch in range(steps // len(batches) + 1, arguments.epochs + 1):
        sampler.set_epoch(epoch)
        losses = []
        for images, labels in itertools.islice(batches, steps % len(batches), None):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.detach())
            steps += 1
            checkpointer.save(steps)
            gradkeel.report(step=steps, total=arguments.epochs * len(batches), loss=loss)
        mean_loss = torch.stack(losses).mean()
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
        report(f"epoch {epoch:2}/{arguments.epochs}  loss {mean_loss:.4f}")
        time.sleep(arguments.pause)
    checkpointer.close()

    images, labels = held_out.tensors
    accuracy = (model.module(images).argmax(1) == labels).float().mean()
    report(f"accuracy {accuracy:.1%} on {len(labels)} held-out digits, with {dist.get_world_size()} ranks")
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    report(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
