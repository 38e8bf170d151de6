"""A rank of save_cost.py: save_cost_rank.py FOLDER WORK ROUNDS WIDTH LAYERS. The first rank writes FOLDER/results.json.

The ranks of a job with one pod also time `async_save`. They do so last, and one setting after the other, since each
setting takes a copy of the whole state on every rank.
"""

import contextlib
import ctypes
import dataclasses
import gc
import json
import os
import re
import socket
import struct
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpt2 import Gpt2
from save_cost import ASYNC_SAVE, PLAIN_COPY, TUNED_ASYNC_SAVE
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from gradkeel.bench import torch_ranks
from gradkeel.bench.results import OURS
from gradkeel.bench.timer import Implementation, RoundRobinTimer
from gradkeel.torch import Checkpointer

COPY_TIMEOUT = 120


class State:
    """A model under DDP, and AdamW after one step."""

    def __init__(self, width, layers):
        self.model = torch.nn.parallel.DistributedDataParallel(Gpt2(width, layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.objects = {"model": self.model, "optimizer": self.optimizer}
        self.size = sum(each.nbytes for each in self.tensors())

    def tensors(self):
        moments = (each for state in self.optimizer.state.values() for each in state.values())
        return [each.detach() for each in (*self.model.parameters(), *moments)]

    def change(self):
        for tensor in self.tensors():
            tensor.view(-1)[-1] += 1

    def sums(self):
        return [each.sum().item() for each in self.tensors()]


def sidecar_memory():
    """What the kernel has allocated: the sidecar's private pages, and its memory files whoever maps them."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["GRADKEEL_SOCKET"] + ".snapshots")
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared + sum(files.values())


def await_partner_copy(step):
    """The seconds from the start of that save until this pod's sidecar was seen to have had it confirmed."""
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + COPY_TIMEOUT
    while time.monotonic() < deadline:
        with opener.open(os.environ["GRADKEEL_METRICS_URL"]) as response:
            found = dict(re.findall(r'gradkeel_snapshot_(\w+){.*place="partner".*} (.*)', response.read().decode()))
        if float(found.get("step", -1)) == step:
            return float(found["age_seconds"])
        time.sleep(0.02)
    raise TimeoutError(f"the partner has not confirmed step {step}")


class Saves:
    def __init__(self, state, has_partner):
        self._state, self._has_partner = state, has_partner
        self._checkpointer = Checkpointer(state.objects)
        self._step, self._saved = self._checkpointer.restore(), False
        self.sidecar_bytes, self.copy_seconds = 0, []

    def implementation(self):
        return Implementation(OURS, "", self._save, self._state.change, self._finish)

    def _save(self):
        self._step += 1
        self._saved = self._checkpointer.save(self._step)

    def _finish(self):
        if self._saved and self._has_partner:
            self.copy_seconds.append(await_partner_copy(self._step))
        self.sidecar_bytes = max(self.sidecar_bytes, sidecar_memory())
        return self._saved

    def check_the_last(self):
        saved = self._state.sums()
        for tensor in self._state.tensors():
            tensor.zero_()
        if self._checkpointer.restore() != self._step or self._state.sums() != saved:
            raise RuntimeError("the last save does not restore the state")


def plain_copies(size):
    source, target = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)
    ways = {
        "copy_": lambda: target.copy_(source),
        "memmove": lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), size),
    }
    return [
        Implementation(PLAIN_COPY, name, copy, lambda: source[-1].add_(1), lambda: bool(target[-1] == source[-1]))
        for name, copy in ways.items()
    ]


class WaitingPlanner(dcp.DefaultSavePlanner):
    """Keeps the background write from taking a core from a rank that is still being timed."""

    def __init__(self):
        super().__init__()
        self.may_start = threading.Event()

    def set_up_planner(self, *arguments, **options):
        self.may_start.wait()
        super().set_up_planner(*arguments, **options)


def async_save(state, folder, tuned):
    group = dist.new_group(backend="gloo")  # its thread makes collectives
    stager = DefaultStager(StagingOptions(False, False, False, False)) if tuned else None
    writes, options = [], {}

    def prepare():
        gc.collect()  # the last call's copy
        state.change()
        if tuned:
            writer = dcp.FileSystemWriter(folder, sync_files=False)
            options.update(storage_writer=writer, async_stager=stager, planner=WaitingPlanner())

    def run():
        writes.append(dcp.async_save(state.objects, checkpoint_id=folder, process_group=group, **options))

    def finish():
        if tuned:
            options["planner"].may_start.set()
        return len(writes.pop().result().state_dict_metadata) >= len(state.tensors())

    return Implementation(TUNED_ASYNC_SAVE if tuned else ASYNC_SAVE, "", run, prepare, finish)


def main(folder, work, rounds, width, layers):
    dist.init_process_group("gloo")
    ranks, ranks_in_pod = dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    state = State(width, layers)
    share = state.size // ranks

    def measure(implementations, warm_ups):
        timer = RoundRobinTimer(dist.barrier, torch_ranks.gather, rounds, warm_ups)
        return timer.time(work, implementations, size=share)

    saves = Saves(state, has_partner=ranks_in_pod < ranks)
    # The first two saves each touch a slot for the first time.
    timings = measure([saves.implementation(), *plain_copies(share)], warm_ups=3)
    saves.check_the_last()
    if ranks_in_pod == ranks:
        for tuned in (False, True):
            gc.collect()
            timings += measure([async_save(state, folder / "async", tuned)], warm_ups=1)
    results = {
        "timings": [dataclasses.asdict(each) for each in timings],
        "parameters": sum(each.numel() for each in state.model.parameters()),
        "state_bytes": state.size,
        "pod_share_bytes": share * ranks_in_pod,
        "sidecar_bytes": max(torch_ranks.gather(saves.sidecar_bytes)),
        "copy_seconds": [max(each) for each in zip(*torch_ranks.gather(saves.copy_seconds[-rounds:]), strict=True)],
    }
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
