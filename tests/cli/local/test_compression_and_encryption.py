"""The two settings under `gradkeel run`, with real processes on loopback."""

import json

import psutil
import pytest

from support import jobs
from support.jobs import gradkeel, job, run, shell, started, succeeded, worker_config, write

BOTH = {"aggregation": {"compression": "bfloat16"}, "encryption": "tls"}


def sidecars_settings(*arguments):
    with started(*arguments) as process:
        assert all(process.stdout.readline() for _ in range(2))
        children = psutil.Process(process.pid).children(recursive=True)
        configs = [worker_config(child) for child in children if "serve" in child.cmdline()]
    return [(config.get("compression"), config.get("encryption")) for config in configs]


@pytest.mark.parametrize(
    ("spec", "flags", "expected"),
    [
        (BOTH, "", ("bfloat16", "tls")),
        ({}, "--compression bfloat16 --encryption tls", ("bfloat16", "tls")),
        (BOTH, "--compression none --encryption none", (None, None)),
    ],
)
def test_the_fields_reach_every_sidecar_and_the_flags_override_them(tmp_path, spec, flags, expected):
    file = write(tmp_path, job(shell("echo ready; exec sleep 1000"), [1, 1], **spec))
    assert sidecars_settings(file, *flags.split()) == [expected] * 2


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_an_encrypted_job_reduces_and_restarts(tmp_path, strategy):
    command = shell(f"test $GRADKEEL_ATTEMPT = 1 && exec {jobs.C_RANK}")
    result = run(write(tmp_path, job(command, [1, 2], encryption="tls", restartStrategy=strategy, backoffLimit=1)))
    assert succeeded(result) == [f"[rank {rank}] sum 3 6" for rank in range(3)]


@pytest.mark.parametrize("command", ["run", "submit --dry-run --image a"])
@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--compression fp16", "must be none or bfloat16, not fp16"),
        ("--encryption ssl", "must be none or tls, not ssl"),
    ],
)
def test_an_unknown_value_is_refused_with_the_known_ones(command, flag, said):
    result = gradkeel(*command.split(), "--cpu-ranks", 1, *flag.split(), "--", "true")
    assert (result.returncode, flag.split()[0] in result.stderr, said in result.stderr) == (2, True, True)


@pytest.mark.parametrize("flag", ["--compression bfloat16", "--encryption tls"])
def test_a_flag_that_a_single_worker_has_no_use_for_gets_a_warning(flag):
    result = run("--cpu-ranks", 1, *flag.split(), "--", "true")
    assert f"warning: {flag.split()[0]}: has no effect, since nothing crosses between pods" in result.stderr


def test_submit_puts_the_flags_in_the_job():
    flags = "--image a --no-code --cpu-ranks 1 --replicas 2 --compression bfloat16 --encryption tls --dry-run -o json"
    result = gradkeel("submit", *flags.split(), "--", "true")
    spec = json.loads(result.stdout)["spec"]
    assert ({name: spec[name] for name in BOTH}, "warning" in result.stderr) == (BOTH, False)
