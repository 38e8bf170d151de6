"""Scripts that were not written for gradkeel."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from gradkeel import _torch_compat
from support import intercept, jobs
from support.intercept import WARNING


def test_every_way_to_ask_for_nccl_or_gloo_gets_the_sidecar():
    intercept.check_groups(sys.executable)


def test_fsdp2_and_distributed_checkpoints_match_gloo(tmp_path):
    intercept.check_fsdp_and_checkpoints(sys.executable, tmp_path, ranks=(1, 2))


@pytest.mark.slow  # test_callbacks.py runs the Trainer on two ranks, and the tests above intercept DDP and FSDP2
def test_hugging_faces_trainer_matches_gloo(tmp_path):
    counted = intercept.on_both(intercept.python_of("frameworks"), "trainer.py", tmp_path, ranks=(2,))
    ours, theirs = (torch.load(tmp_path / name / "result.pt") for name in ["sidecar", "gloo"])
    assert counted["allreduce"] >= 4 * sum(weight.nbytes for weight in ours["weights"].values())
    assert ours["ranks"] == 2
    assert ours["losses"][-1] < ours["losses"][0] * 0.8
    assert_close(ours, theirs, rtol=0, atol=0)  # a sum of two has only one order


@pytest.mark.slow  # it installs a second PyTorch; the other tests here show the same on the toolchain's
def test_scripts_are_intercepted_on_the_oldest_python_and_pytorch(tmp_path):
    assert (
        f"pytorch={_torch_compat.OLDEST[0]}.{_torch_compat.OLDEST[1]}."
        in (jobs.ROOT / "tests/releases/pytorch-oldest.extra.yml").read_text()
    )
    python = intercept.python_of("pytorch-oldest")
    intercept.check_groups(python)
    intercept.check_fsdp_and_checkpoints(python, tmp_path, ranks=(2,))


@pytest.mark.parametrize("version", ["1.13.1+cu117", "2.6.0", "2.17.0.dev20270101+cpu", "3.0.0a0+git1234"])
def test_a_pytorch_outside_the_supported_ones_brings_a_warning(version):
    with pytest.warns(RuntimeWarning, match=r"supports PyTorch 2\.7 to 2\.16, and this is " + version[:5]):
        _torch_compat.warn_if_unsupported(version)


def test_the_images_own_sitecustomize_still_runs_and_pytorch_is_not_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized'); OWNER = 'image'")
    script = "import sitecustomize, sys; print(sitecustomize.OWNER, 'torch' in sys.modules, 'gradkeel' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = jobs.run("--cpu-ranks", 1, "--intercept", "--", sys.executable, "-c", script, env=environment)
    assert jobs.succeeded(result) == ["[rank 0] customized", "[rank 0] image False False"]


def test_under_torchrun_ranks_are_intercepted_and_their_children_are_not(tmp_path):
    (tmp_path / "script.py").write_text("""
import subprocess, sys, torch.distributed as dist
if sys.argv[1:] == ["child"]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
else:
    dist.init_process_group("gloo")
    subprocess.run([sys.executable, __file__, "child"], check=True)
print(type(dist.group.WORLD).__name__)
dist.destroy_process_group()
""")
    result = jobs.run("--cpu-ranks", 1, "--launch", "perPod", "--intercept", "--", "torchrun", tmp_path / "script.py")
    assert jobs.succeeded(result) == ["[worker 0] ProcessGroup", "[worker 0] ProcessGroupGradkeel"]


def test_the_warning_comes_while_the_job_runs_and_not_where_the_framework_is_meant_to_reduce(tmp_path):
    script = "import sys, torch.distributed as dist; dist.init_process_group('gloo'); print('training'); input()"
    command = ["--cpu-ranks", 1, "--", sys.executable, "-E", "-uc", script]  # -E defeats --intercept
    log = tmp_path / "log"
    with (
        log.open("w") as errors,
        jobs.started("--aggregation", "none", *command, stdin=subprocess.PIPE) as without_sidecar,
        jobs.started("--intercept", *command, stdin=subprocess.PIPE, stderr=errors) as not_intercepted,
    ):
        jobs.wait_for(lambda: WARNING in log.read_text(), "the warning")
        assert jobs.finish(not_intercepted, "\n").returncode == 0
        quiet = jobs.finish(without_sidecar, "\n")
    assert log.read_text().count(WARNING) == 1
    assert "a Python without -E" in log.read_text()
    assert jobs.succeeded(quiet) == ["[rank 0] training"]
    assert WARNING not in quiet.stderr


def test_intercept_needs_the_sidecar():
    result = jobs.run("--cpu-ranks", 1, "--aggregation", "none", "--intercept", "--", "true")
    assert result.returncode == 2
    assert "--intercept needs the aggregation sidecar" in result.stderr
