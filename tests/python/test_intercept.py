"""Scripts that were not written for gradkeel."""

import os
import subprocess
import sys

from support import intercept, jobs
from support.intercept import WARNING


def test_every_way_to_ask_for_nccl_or_gloo_gets_the_sidecar():
    intercept.check_groups(sys.executable)


def test_fsdp2_and_distributed_checkpoints_match_gloo(tmp_path):
    intercept.check_fsdp_and_checkpoints(sys.executable, tmp_path, ranks=(1, 2))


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
        jobs.started("--aggregation", "none", *command, stdin=subprocess.PIPE) as meant,
        jobs.started("--intercept", *command, stdin=subprocess.PIPE, stderr=errors) as defeated,
    ):
        jobs.wait_for(lambda: WARNING in log.read_text(), "the warning")
        assert jobs.finish(defeated, "\n").returncode == 0
        quiet = jobs.finish(meant, "\n")
    assert log.read_text().count(WARNING) == 1
    assert "a Python without -E" in log.read_text()
    assert jobs.succeeded(quiet) == ["[rank 0] training"]
    assert WARNING not in quiet.stderr


def test_intercept_needs_the_sidecar():
    result = jobs.run("--cpu-ranks", 1, "--aggregation", "none", "--intercept", "--", "true")
    assert result.returncode == 2
    assert "--intercept needs the aggregation sidecar" in result.stderr
