"""$(RANK) and the other rank variables in a job file's command, args and env, under `gradkeel run`."""

import json
import sys

import pytest

from support.jobs import job, run, shell, started, succeeded, write
from support.standbys import Project, Run

SHOW = [sys.executable, "-c", "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"]
ENV = {"OUT": "/out/$(RANK)", "LOG": "$(OUT)/log", "ESCAPED": "$$(RANK)", "NCCL_DEBUG_FILE": "$(GROUP_RANK)"}


def seen_by_ranks(tmp_path, words, variables, **spec):
    trainer = {"args": words, "env": [{"name": name, "value": value} for name, value in variables.items()]}
    lines = succeeded(run(write(tmp_path, job(SHOW, trainer=trainer, **spec))))
    return [json.loads(line.partition("] ")[2]) for line in lines]


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_each_rank_gets_its_own_values_by_a_kubelets_rules(tmp_path, strategy):
    expected = {
        "--rank=$(RANK)/$(WORLD_SIZE)": "--rank={RANK}/3",
        "$(GROUP_RANK)$(LOCAL_RANK)$(LOCAL_WORLD_SIZE)": "{GROUP_RANK}{LOCAL_RANK}{LOCAL_WORLD_SIZE}",
        "tcp://$(MASTER_ADDR):$(MASTER_PORT)": "tcp://{MASTER_ADDR}:{MASTER_PORT}",
        "$(LOG)": "/out/{RANK}/log",
        "$$(RANK)": "$(RANK)",
        "$$$(RANK)": "${RANK}",
        "$$$$(RANK)": "$$(RANK)",
        "$(ESCAPED)": "$(RANK)",
        "$(date +%s) $((RANK + 1)) $RANK $(rank) $(RANK)": "$(date +%s) $((RANK + 1)) $RANK $(rank) {RANK}",
        "$(echo $(RANK))": "$(echo $(RANK))",
        "$(RANK:0123) $(PET_NNODES) $(RANK": "$(RANK:0123) $(PET_NNODES) $(RANK",
    }
    seen = seen_by_ranks(tmp_path, list(expected), ENV, restartStrategy=strategy)
    assert [env["RANK"] for _, env in seen] == ["0", "1", "2"]
    for words, env in seen:
        assert words == [each.format(**env) for each in expected.values()]
        assert [env[name] for name in ENV] == [f"/out/{env['RANK']}", words[3], "$(RANK)", env["GROUP_RANK"]]
        assert "GRADKEEL_PLACEHOLDER_TAG" not in env


def test_a_command_for_each_pod_gets_the_pods_values(tmp_path):
    words = ["$(GROUP_RANK) $(PET_NODE_RANK) $(WORLD_SIZE) $(RANK) $(PET_NNODES)"]
    seen = seen_by_ranks(tmp_path, words, {"PET_NNODES": "own"}, launch="perPod")
    assert [words for words, _ in seen] == [["0 0 3 $(RANK) own"], ["1 1 3 $(RANK) own"]]
    assert not any("WORLD_SIZE" in env for _, env in seen)


def test_a_command_on_the_command_line_is_not_expanded():
    assert succeeded(run("--cpu-ranks", 1, "--", *shell("echo '$(RANK)'"))) == ["[rank 0] $(RANK)"]


@pytest.mark.parametrize(
    ("word", "variable", "seen", "why_cold"),
    [
        ("$(RANK)", "$(WORLD_SIZE)", ("0", "1"), None),
        ("$(GRADKEEL_ATTEMPT)", "$(RANK)", ("1", "0"), "a variable in its command has another value"),
        ("$(RANK)", "$(GRADKEEL_ATTEMPT)", ("0", "1"), "TRY has changed"),
    ],
)
def test_a_restart_in_place_has_its_own_values_and_is_warm_if_they_are_the_same(
    tmp_path, word, variable, seen, why_cold
):
    project = Project(tmp_path)
    project.write("train.py", "import os, sys, probe\nprobe.report(word=sys.argv[1], variable=os.environ['TRY'])")
    for name in ("reports", "imported"):
        (tmp_path / name).mkdir()
    trainer = {"env": [{"name": "TRY", "value": variable}]}
    document = job([sys.executable, "train.py", word], [1], trainer=trainer, restartStrategy="InPlace", backoffLimit=1)
    with (
        open(tmp_path / "stderr", "w") as stderr,
        started(write(tmp_path, document), cwd=project.code, env=project.env, stderr=stderr) as process,
    ):
        running = Run(tmp_path, process, 1)
        running.await_standbys()
        report = running.restart()
        assert (report["word"], report["variable"], report["warm"]) == (*seen, not why_cold), running.text()
        assert running.finish() == 0
    assert not why_cold or f"starts cold: {why_cold}" in running.text()
