"""What gradkeel.report() sends, with this process as the rank and a plain socket in the sidecar's place.

tests/charts/test_progress_panels.py follows it through a real job.
"""

import contextlib
import math
import socket
import struct
import subprocess
import sys
import tempfile
import types

import numpy as np
import pytest
import torch

import gradkeel
from gradkeel import _progress
from support.jobs import TIMEOUT


class Sidecar:
    def __init__(self, listener):
        self.listener = listener

    def next(self):
        _, _, step, total, loss, has_loss = struct.unpack("=QqqqdQ", self.listener.recv(100))
        return step, total, loss if has_loss else None

    def all(self):
        reports = []
        with contextlib.suppress(BlockingIOError):
            while True:
                reports.append(self.next())
        return reports


@pytest.fixture
def sidecar(monkeypatch):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"{folder}/socket.progress")
        listener.setblocking(False)
        monkeypatch.setenv("GRADKEEL_SOCKET", f"{folder}/socket")
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setattr(_progress, "_reporters", {})
        yield Sidecar(listener)


def test_it_takes_numbers_of_any_kind_and_keeps_what_is_left_out(sidecar, capsys, recwarn):
    gradkeel.report(step=0)
    gradkeel.report(step=np.int64(1), total=1e3, loss=torch.ones(1, requires_grad=True) / 2)
    gradkeel.report(step=torch.tensor(2))
    gradkeel.report(step=3, total=math.inf, loss=np.float32(-math.inf))
    assert sidecar.all() == [(0, 0, None), (1, 1000, 0.5), (2, 1000, 0.5), (3, 0, -math.inf)]
    assert (capsys.readouterr().err, recwarn.list) == ("", [])


def test_a_bad_argument_gets_one_warning_and_the_others_still_count(sidecar, capsys):
    gradkeel.report(step=-1, total=10)
    gradkeel.report(step=1, total=0, loss=2)
    gradkeel.report(step=2, loss=torch.ones(3))
    for bad in ("x", 1.5j, [], object(), 1 << 2000):
        gradkeel.report(step=bad, total=bad, loss=bad)
    assert sidecar.all() == [(1, 10, 2)] + 6 * [(2, 10, 2)]
    assert capsys.readouterr().err.splitlines() == [
        "gradkeel: warning: report() leaves out a step that is not a whole number of at least 0: it is -1",
        "gradkeel: warning: report() leaves out a total that is not a whole number of at least 1: it is 0",
        "gradkeel: warning: report() leaves out a loss that cannot be read as one number: it has 3 elements",
    ]


@pytest.mark.parametrize(
    ("variables", "group_rank", "counts"),
    [
        ({"RANK": "1", "LOCAL_RANK": "0"}, None, False),
        ({"PET_NODE_RANK": "0"}, 0, True),  # as under mp.spawn
        ({"PET_NODE_RANK": "0"}, 1, False),
        ({"PET_NODE_RANK": "0"}, None, True),
        ({"PET_NODE_RANK": "0", "LOCAL_RANK": "1"}, None, False),
        ({"PET_NODE_RANK": "1"}, None, False),
    ],
)
def test_only_rank_0_counts(sidecar, monkeypatch, variables, group_rank, counts):
    monkeypatch.delenv("RANK")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: group_rank is not None)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: group_rank)
    gradkeel.report(step=1)
    assert bool(sidecar.all()) == counts


def test_a_loss_on_a_gpu_is_read_only_once_its_copy_has_ended_and_never_during_a_capture(sidecar, monkeypatch, capsys):
    gpu = types.SimpleNamespace(copied=0, queued=0, capturing=False)

    class Loss(torch.Tensor):
        is_cuda = True

        def to(self, device, non_blocking):
            assert (device, non_blocking, gpu.capturing) == ("cpu", True, False)
            gpu.queued += 1
            return self.as_subclass(torch.Tensor)

    def record_event():
        position = gpu.queued
        return types.SimpleNamespace(
            query=lambda: pytest.fail("capturing") if gpu.capturing else gpu.copied >= position
        )

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(record_event=record_event))
    for step, (gpu.copied, gpu.capturing) in enumerate([(0, False), (0, False), (1, True), (1, False), (2, False)]):
        gradkeel.report(step=step, loss=torch.tensor(10.0 + step).as_subclass(Loss))
    assert [loss for _, _, loss in sidecar.all()] == [None, None, None, 10, 13]
    assert capsys.readouterr().err == ""


def test_a_sidecar_that_reads_nothing_holds_up_no_step_and_gets_the_last_one_at_exit(sidecar):
    script = """if True:
        import sys, gradkeel
        gradkeel._progress._SECONDS_AT_EXIT = 999
        for step in range(5001):
            gradkeel.report(step=step)
        print("torch" in sys.modules, flush=True)"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as rank:
        assert rank.stdout.readline() == "False\n"
        steps = [step for step, _, _ in sidecar.all()]
        assert rank.wait(TIMEOUT) == 0
    steps += [step for step, _, _ in sidecar.all()]
    assert steps == [*range(len(steps) - 1), 5000]
    assert len(steps) < 5000


@pytest.mark.parametrize("path", [None, "/nowhere/socket", "/" + 200 * "x"], ids=["unset", "absent", "too long"])
def test_without_a_sidecar_it_does_nothing(sidecar, monkeypatch, path):
    monkeypatch.setenv("GRADKEEL_SOCKET", path) if path else monkeypatch.delenv("GRADKEEL_SOCKET")
    script = "import gradkeel; gradkeel.report(step=1, total=2, loss=3)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT)
    assert (result.returncode, result.stdout, result.stderr, sidecar.all()) == (0, "", "", [])
