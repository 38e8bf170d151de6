"""Standbys with the real PyTorch."""

import socket
from types import SimpleNamespace

import pytest

from gradkeel._standby import store_wait
from support.standbys import Project

TRAIN = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "2"
assert "torch" not in sys.modules
import numpy, torch, torch.distributed as dist, probe
unseeded = [torch.initial_seed(), numpy.random.random()]
os.environ["PYTHONHASHSEED"] = str(7)
torch.manual_seed(7)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
model(torch.rand(4) + dist.get_rank()).sum().backward()
optimizer.step()
probe.report(unseeded=unseeded, same=[model.module.weight.tolist(), torch.get_num_threads(), dist.get_backend(),
    sorted(name for name in sys.modules if name.startswith("torch")), sorted(os.environ),
    {os.sched_getscheduler(int(each)) for each in os.listdir("/proc/self/task")}])
"""


@pytest.mark.parametrize(
    "flags",
    [pytest.param(["--aggregation", "none"], marks=pytest.mark.slow), ["--intercept"]],
    ids=["gloo", "intercepted"],
)
def test_ddp_with_adam_is_warm_to_its_last_import_and_trains_as_it_did_cold(tmp_path, flags):
    project = Project(tmp_path)
    project.write("train.py", TRAIN)
    with project.run(ranks=2, flags=flags) as run:
        cold = [run.report(0), run.report(1)]
        warm = [run.restart_warm(), run.report(1)]
        assert [each["warm"] for each in warm] == [True, True]
        assert [each["same"] for each in warm] == [each["same"] for each in cold]
        assert len({seed for each in cold + warm for seed in each["unseeded"]}) == 8
        assert "standby" not in run.text()


@pytest.mark.slow  # the test above shows a standby with PyTorch, and test_in_place.py a restart of torchrun
def test_under_per_pod_torchrun_is_warm_and_its_ranks_are_said_to_be_cold(tmp_path):
    project = Project(tmp_path)
    project.write("train.py", "import os, probe; probe.report(pid=os.getppid())")
    with project.run("torchrun", "train.py", flags=["--launch", "perPod", "--aggregation", "none"]) as run:
        run.report()
        standbys = run.wait_for(lambda: len(ready := run.standbys()) == 2 and ready, "torchrun's standbys")
        assert all(any("libtorch" in each.path for each in standby.memory_maps()) for standby in standbys)
        report = run.restart()
        assert report["pid"] in [each.pid for each in standbys]
        assert not report["warm"]
        run.said("worker 0 has a standby for its command alone: the ranks that the command starts are cold")


def test_a_warm_rank_makes_its_store_once_rank_0_listens(monkeypatch):
    with socket.socket() as master:
        master.bind(("127.0.0.1", 0))
        rendezvous = SimpleNamespace(_create_c10d_store=lambda *address: socket.create_connection(address[:2]).close())
        original = rendezvous._create_c10d_store
        monkeypatch.setitem(store_wait.sys.modules, "torch.distributed.rendezvous", rendezvous)
        monkeypatch.setattr(store_wait, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: master.listen()))
        store_wait.install()
        rendezvous._create_c10d_store(*master.getsockname(), 1)
        assert rendezvous._create_c10d_store is original
