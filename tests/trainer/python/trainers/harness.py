"""What the two training scripts of test_callbacks.py share: data, faults, and two ways to run.

`SCRIPT job FOLDER` is a rank under `gradkeel run`. It trains once without the callback, and then with it and faults.
`SCRIPT serve` reads a line of JSON options for each training, and runs it in a forked child, to import only once.
"""

import gc
import hashlib
import json
import os
import random
import signal
import sys
import time
import traceback
import urllib.request
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # which each child would import for its optimizer

from gradkeel._snapshots import disk

SAMPLES, TOKENS, VOCABULARY = 28, 6, 32


def noisy(index):
    """A sample, with one token from each global generator."""
    tokens = [index % VOCABULARY, index * 7 % VOCABULARY, index * 11 % VOCABULARY]
    tokens += [random.randrange(VOCABULARY), np.random.randint(VOCABULARY), torch.randint(VOCABULARY, ()).item()]
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor(tokens)}


def plain(index):
    tokens = torch.arange(1, TOKENS + 1) * (index + 1) % VOCABULARY
    return {"input_ids": tokens, "labels": tokens}


class Samples(torch.utils.data.Dataset):
    loaded = 0  # by this process

    def __init__(self, count=SAMPLES, make=noisy):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        Samples.loaded += 1
        return self.make(index)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=SAMPLES):
        self.count = count

    def __iter__(self):
        return map(noisy, range(self.count))


def digest(model):
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest()


class Interrupted(Exception):
    pass


class Faults:
    """Notes each step, and kills this process at an event such as ["step", 4] or ["evaluation", 7]."""

    def __init__(self, kill=None, wait_for_disk=None, log=None, interrupt=None):
        self.interrupt = interrupt  # an event at which it raises, once
        self.kill, self.wait_for_disk, self.log, self.steps = kill, wait_for_disk, log, []

    def at(self, event, step):
        if event == "step":
            self.steps.append(step)
            if self.log:
                with self.log.open("a") as file:
                    print(step, file=file)
        if [event, step] == self.interrupt:
            self.interrupt = None
            raise Interrupted
        if [event, step] == self.kill:
            while self.wait_for_disk and not is_on_disk(*self.wait_for_disk):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)


def is_on_disk(path, step):
    return os.path.isdir(path) and any(each.save.step == step for each in disk.list_saves(path))


def run_in_child(train, options):
    faults = Faults(
        options.pop("kill", None), options.pop("wait_for_disk", None), interrupt=options.pop("interrupt", None)
    )
    try:
        result = train(faults, **options)
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    return {**result, "steps": faults.steps, "loaded": Samples.loaded}


def serve(train):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.freeze()  # or each child's collections copy all the memory
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            signal.alarm(240)
            print(json.dumps(run_in_child(train, json.loads(line))), file=replies)
            os._exit(0)
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)  # its loaders' workers
        os.waitpid(child, 0)
        if ended.si_code != os.CLD_EXITED:
            print(json.dumps({"signal": ended.si_status}), file=replies)


def progress_at(step):
    """What the sidecar has heard, once that is this step or a minute has passed."""
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 60
    while True:
        progress = json.load(opener.open(os.environ["GRADKEEL_METRICS_URL"].replace("/metrics", "/progress")))
        if progress["step"] == step or time.monotonic() > deadline:
            return progress
        time.sleep(0.01)


def run_as_rank(train, folder):
    rank, attempt = int(os.environ["RANK"]), int(os.environ["GRADKEEL_ATTEMPT"])
    options = json.loads((folder / "options.json").read_text())
    kills, callback = options.pop("kills"), options.pop("callback")
    if attempt == 0:
        unbroken = train(Faults(), folder=str(folder / "unbroken"), **options)
        (folder / f"unbroken-{rank}.json").write_text(json.dumps(unbroken))
    kill = kills[attempt] if attempt < len(kills) and rank == attempt % 2 else None
    result = train(
        Faults(kill, log=folder / f"steps-{rank}"), folder=str(folder / "broken"), callback=callback, **options
    )
    if rank == 0:
        (folder / "progress.json").write_text(json.dumps(progress_at(result["same"]["step"])))
    (folder / f"broken-{rank}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


def main(train):
    torch.set_num_threads(1)
    if sys.argv[1] == "serve":
        serve(train)
    else:
        run_as_rank(train, Path(sys.argv[2]))
