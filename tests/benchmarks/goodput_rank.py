"""A rank of goodput.py: goodput_rank.py FOLDER SAVER INTERVAL WIDTH LAYERS BATCH. It trains until it is stopped.

SAVER is `nothing`, `Checkpointer` or `torch.save`, and saves every INTERVAL steps. After each step, each rank adds a
line of JSON to FOLDER/steps.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gpt2 import Gpt2

VOCABULARY, CONTEXT = 8192, 128


class TorchSave:
    """What a script does without gradkeel. The first rank writes the file, and does not wait for the disk."""

    def __init__(self, objects, path):
        self._objects, self._path = objects, path

    def restore(self):
        if not self._path.exists():
            return 0
        saved = torch.load(self._path)
        for name, each in self._objects.items():
            each.load_state_dict(saved[name])
        return saved["step"]

    def save(self, step):
        if dist.get_rank() == 0:
            partial = self._path.with_suffix(".partial")
            torch.save({"step": step, **{name: each.state_dict() for name, each in self._objects.items()}}, partial)
            partial.replace(self._path)


def make_saver(name, objects, folder):
    if name == "Checkpointer":
        from gradkeel.torch import Checkpointer

        return Checkpointer(objects)
    return {"torch.save": TorchSave(objects, folder / "state.pt"), "nothing": None}[name]


def main(folder, saver_name, interval, width, layers, batch):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Gpt2(width, layers, VOCABULARY, CONTEXT))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    saver = make_saver(saver_name, {"model": model, "optimizer": optimizer}, folder)
    step = saver.restore() if saver else 0
    process = {"rank": rank, "pid": os.getpid(), "parameters": sum(each.numel() for each in model.parameters())}
    with open(folder / "steps", "a", buffering=1) as notes:
        while True:
            data = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
            optimizer.zero_grad()
            loss = model(torch.randint(VOCABULARY, (batch, CONTEXT + 1), generator=data))
            loss.backward()
            optimizer.step()
            step, trained = step + 1, time.monotonic()
            if saver and step % interval == 0:
                saver.save(step)
            now = time.monotonic()
            note = {**process, "step": step, "loss": loss.item(), "time": now, "save_seconds": now - trained}
            notes.write(json.dumps(note) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
