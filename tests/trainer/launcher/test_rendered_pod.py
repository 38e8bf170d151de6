"""The commands of a pod that `gradkeel render` prints, run as a kubelet would, in namespaces with no network."""

import json
import re
import subprocess
import sys

import pytest

from support.gpus import GPU_RANK, Machine
from support.jobs import C_RANK, DIST, LOOPBACK_UP, TIMEOUT, gradkeel, job, shell, succeeded

ISOLATED = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
# Starts the sidecar's container, if there is one, and then the trainer's.
KUBELET = f"""{LOOPBACK_UP}
import json, subprocess, sys
*sidecars, trainer = json.loads(sys.argv[1])
running = [subprocess.Popen(command) for command in sidecars]
sys.exit(subprocess.call(trainer))
"""
IMAGES = pytest.mark.parametrize("sidecar", [{}, {"image": "older:1"}], ids=["document", "flags"])


@pytest.fixture
def run_pod(tmp_path):
    if subprocess.run([*ISOLATED, "true"]).returncode != 0:
        pytest.skip("this host allows no user namespaces")
    variables = {"GRADKEEL_NODE": "node-7", "FROM_A_SECRET": "$(RANK)$$"}
    folders = {"/gradkeel/tools": DIST, "/opt/gradkeel": DIST, "/gradkeel/run": tmp_path}

    def expand(word):
        word = re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", word)
        return re.sub("|".join(folders), lambda found: str(folders[found[0]]), word)

    def run(document, *flags, sim=None):
        rendered = gradkeel("render", "-", "-o", "json", *flags, stdin=json.dumps(document))
        pod = json.loads(rendered.stdout)["items"][-1]["spec"]
        containers = [*pod["initContainers"][1:], pod["containers"][0]]
        for each in containers[-1]["env"]:
            if "value" in each:
                variables[each["name"]] = expand(each["value"])
        commands = [[expand(word) for word in container["command"]] for container in containers]
        assert all(("--config" in command) == ("image" not in document["spec"]["sidecar"]) for command in commands)
        environment = (sim or Machine(tmp_path, 1)).env(**variables)
        kubelet = [*ISOLATED, sys.executable, "-c", KUBELET, json.dumps(commands)]
        return subprocess.run(kubelet, env=environment, capture_output=True, text=True, timeout=TIMEOUT)

    return run


@IMAGES
def test_the_ranks_reduce_and_a_failure_reaches_a_log_of_any_name(run_pod, tmp_path, sidecar):
    log = tmp_path / '$(GRADKEEL_NODE) $$ "\\ é'
    log.touch()
    script = shell(f"{C_RANK} && test $RANK = 1 && exit 7; sleep 999")
    result = run_pod(job(script, [3], trainer={"terminationMessagePath": str(log)}, sidecar=sidecar))
    assert result.returncode == 7, result.stderr
    assert "[rank 1] sum 3 6" in result.stdout
    assert re.match(r"rank 1 exited with code 7 in pod job-\w+-0-0 \(node node-7\)", log.read_text())


def test_a_pod_that_succeeds_leaves_the_last_of_its_many_reports_in_its_log(run_pod, tmp_path):
    log = tmp_path / "log"
    log.touch()
    script = "import gradkeel\nfor step in range(3001): gradkeel.report(step=step, total=3000, loss=step / 2)"
    document = job([sys.executable, "-c", script], [2], trainer={"terminationMessagePath": str(log)}, sidecar={})
    succeeded(run_pod(document))
    last = json.loads(log.read_text().removeprefix(" gradkeel-progress "))
    assert last.items() >= {"step": 3000, "total": 3000, "loss": "1500"}.items()
    log.write_text("the script's own")
    succeeded(run_pod(document))
    assert log.read_text() == "the script's own"


@IMAGES
def test_each_rank_expands_references_but_not_what_the_kubelet_has_put_in(run_pod, sidecar):
    command = [*shell('echo "$@" "$OUT"'), "sh", "$(RANK)/$(WORLD_SIZE)", "$$(RANK)", "$(FROM_A_SECRET)"]
    trainer = {"env": [{"name": "OUT", "value": "$(FROM_A_SECRET)-$(LOCAL_RANK)"}]}
    assert succeeded(run_pod(job(command, [2], trainer=trainer, sidecar=sidecar))) == [
        f"[rank {rank}] {rank}/2 $(RANK) $(RANK)$$ $(RANK)$$-{rank}" for rank in range(2)
    ]


@IMAGES
def test_a_pods_ranks_get_torchruns_variables(run_pod, sidecar):
    script = shell("echo $ROLE_RANK $TORCHELASTIC_RUN_ID $TORCHELASTIC_MAX_RESTARTS $GRADKEEL_RUN_ID")
    document = job(script, [2], sidecar=sidecar, backoffLimit=7)
    document["metadata"]["uid"] = "the-uid"
    assert succeeded(run_pod(document)) == [f"[rank {rank}] {rank} the-uid 7" for rank in range(2)]


@IMAGES
def test_under_the_device_plugin_the_launcher_passes_the_settings_to_its_sidecar(run_pod, tmp_path, sidecar):
    sim = Machine(tmp_path, 2)
    document = job([str(GPU_RANK)], workers=[{"gpuCount": 2}], sidecar=sidecar)
    result = run_pod(document, "--gpu-allocation", "devicePlugin", sim=sim)
    assert succeeded(result) == [f"[rank {rank}] sum 2 4 on {sim.uuids(rank)}" for rank in range(2)]


@pytest.mark.parametrize("program", [["gradkeel-launcher"], ["gradkeel-sidecar", "serve"]])
def test_a_bad_document_exits_2_and_names_the_key(program):
    result = subprocess.run([*program, "--config", '{"ranks": 2}'], capture_output=True, text=True)
    assert result.returncode == 2
    assert "--config: ranks: must be a string, not 2" in result.stderr
