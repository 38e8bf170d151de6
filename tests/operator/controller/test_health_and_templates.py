"""What kubectl, Helm and Argo CD's health check make of a job, and what becomes of its template and of edits to it."""

import json
import subprocess
import sys
import urllib.parse

import pytest
import yaml

from support.api_server import process
from support.jobs import ROOT, TIMEOUT, extra, job, started, wait_for, write
from support.operator_jobs import Team

ON_NODE = {"nodeName": "node"}
MISSPELT = {**ON_NODE, "nodeSelectors": {"pool": "a"}}
ARGO_PATCH = yaml.safe_load((ROOT / "charts/argocd/argocd-cm.yaml").read_text())


@pytest.fixture
def team(api):
    yield Team(api)
    if (log := api.folder / "operator.log").exists():
        print(log.read_text()[-4000:])


def one_pod(name="job", pod=ON_NODE, **spec):
    return job(["true"], [1], name, pod=pod, **spec)


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{as_lua(key)}]={as_lua(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ",".join(map(as_lua, value)) + "}"
    return f"([==[{value}]==])" if isinstance(value, str) else json.dumps(value)


def health(stored):
    """The conditions that hold, and Argo CD's health. As there, the check has only Lua's base and table libraries."""
    script = ARGO_PATCH["data"]["resource.customizations.health.gradkeel.io_TrainingJob"]
    program = f"""obj = {as_lua(stored)}
        getmetatable("").__index, string, math, io, os, debug = nil
        local result = (function() {script} end)()
        print(result.status .. ": " .. result.message)"""
    argo = subprocess.check_output([extra("lua", "lua5.1"), "-"], input=program, text=True).strip()
    return {each["type"] for each in stored["status"].get("conditions", []) if each["status"] == "True"}, argo


def test_each_stage_of_a_job_has_its_health(team):
    team.create(one_pod(suspend=True))
    created = team.get()
    assert created["status"] == {"observedGeneration": 0}
    assert health(created) == (set(), "Progressing: waiting for the gradkeel operator to see the job's spec")
    with team.operator():
        team.wait(phase="Suspended")
        assert health(team.get()) == ({"Suspended"}, "Suspended: the job is suspended")
        assert health(team.edit(suspend=False))[1].startswith("Progressing: waiting for the gradkeel operator")
        team.wait(phase="Starting")
        assert health(team.get()) == ({"Reconciling"}, "Progressing: waiting for the pods to start")
        (pod,) = team.pods(1)
        team.report(pod, trainer=None)
        team.wait(phase="Running")
        assert health(team.get()) == ({"Running"}, "Progressing: every pod is running")
        team.report(pod, trainer=0)
        assert team.kubectl("wait", "--for=condition=complete", "tj/job", f"--timeout={TIMEOUT}s").returncode == 0
        finished = team.wait(phase="Succeeded")
        team.edit(ttlSecondsAfterFinished=9999)
        assert team.wait() == finished | {"observedGeneration": 3}
        assert health(team.get()) == ({"Succeeded", "Complete"}, "Healthy: every rank has finished")


def test_a_job_that_failed_under_an_earlier_release_becomes_stalled_and_keeps_the_rest(team):
    team.create(one_pod())
    when = "2020-01-01T00:00:00Z"
    failed = {
        "type": "Failed",
        "status": "True",
        "reason": "FatalExitCode",
        "message": "why",
        "lastTransitionTime": when,
    }
    old = {"phase": "Failed", "message": "why", "worldSize": 1, "conditions": [failed]}
    assert health(team.api("PUT", f"{team.path()}/status", team.get() | {"status": old}))[1] == "Degraded: why"
    with team.operator():
        status = team.wait()
    assert health(team.get()) == ({"Failed", "Stalled"}, "Degraded: why")
    assert failed in status["conditions"]
    assert status | {"conditions": [failed]} == old | {"observedGeneration": 1}


@pytest.mark.parametrize(("code", "succeeds"), [(None, True), (1, False)], ids=["running", "failed"])
def test_helm_waits_until_the_job_runs_or_fails(team, tmp_path, code, succeeds):
    (tmp_path / "chart/templates").mkdir(parents=True)
    write(tmp_path / "chart", {"apiVersion": "v2", "name": "jobs", "version": "1.0.0"}, "Chart.yaml")
    write(tmp_path / "chart/templates", one_pod(), "job.yaml")
    log = tmp_path / "helm.log"
    install = ["helm", f"--kubeconfig={team.kubeconfig}", "install", "jobs", tmp_path / "chart", "--wait", "--debug"]
    with process(install, log) as helm:
        # The operator has not seen the job yet.
        wait_for(lambda: helm.poll() is not None or "InProgress" in log.read_text(), "Helm to wait")
        with team.operator():
            team.wait(phase="Starting")
            assert helm.poll() is None, log.read_text()
            team.report(team.pods(1)[0], trainer=code)
            assert (helm.wait(TIMEOUT) == 0) == succeeds, log.read_text()
    assert succeeds or "status: Failed" in log.read_text()


def test_applying_an_unchanged_file_changes_nothing(team):
    examples = [each for path in sorted(ROOT.glob("examples/*.yaml")) for each in yaml.safe_load_all(path.read_text())]
    jobs = [each for each in examples if each["kind"] == "TrainingJob"]
    document = {
        "apiVersion": "v1",
        "kind": "List",
        "items": [*jobs, job(["a"], aggregation={"placement": {"exclude": [0]}})],
    }

    def apply(*flags):
        result = team.kubectl("apply", "-f", "-", *flags, document=document)
        assert result.returncode == 0, result.stderr
        return {line.split()[-1] for line in result.stdout.splitlines()}

    def versions():
        return [each["metadata"]["resourceVersion"] for each in team.api("GET", team.path(""))["items"]]

    assert (apply(), apply()) == ({"created"}, {"unchanged"})
    apply("--server-side")  # which takes the fields over
    before = versions()
    apply("--server-side")
    assert versions() == before


def test_a_misspelt_field_fails_a_new_job_but_not_one_that_an_earlier_release_began(team):
    team.create(one_pod("old", MISSPELT))
    old = {"phase": "Restarting", "attempt": 1}
    team.api("PUT", f"{team.path('old')}/status", team.get("old") | {"status": old})
    team.create(one_pod("new", MISSPELT))
    team.create(one_pod("deep", {"volumes": [{"name": "a", "csi": {"driver": "a", "readonly": True}}]}))
    with team.operator():
        team.wait("new", phase="Failed", saying='unknown field "spec.nodeSelectors"')
        team.wait("deep", phase="Failed", saying='unknown field "spec.volumes[0].csi.readonly"')
        team.report(team.pods(1, 1, "old")[0], trainer=0)
        team.wait("old", phase="Succeeded", dropsUnknownFields=True)


def test_a_suspended_job_resumes_as_edited_and_keeps_its_history(team):
    def suspend(attempt, count):
        pods = team.pods(count, attempt)
        team.edit(suspend=True)
        team.wait(phase="Suspended")
        for pod in pods:
            team.api.request("DELETE", f"{team.pod_path(pod)}?gracePeriodSeconds=0")

    team.create(one_pod(backoffLimit=3))
    with team.operator():
        team.report(team.pods(1)[0], trainer=1)
        suspend(1, 1)
        team.edit(template={"spec": {"hostname": "mine"}})
        team.wait(phase="Suspended", saying="would fail if it were resumed: spec.template.spec.hostname")

        template = {"spec": {"hostname": None, "containers": [{"name": "trainer", "image": "new", "command": ["a"]}]}}
        team.edit(template=template, workers=[{"cpuRanks": 2, "replicas": 2}], restartStrategy="InPlace", suspend=False)
        assert [pod["spec"]["containers"][0]["image"] for pod in team.pods(2, 2)] == ["new", "new"]
        team.wait(worldSize=4, failures=1, restarts=1)
        suspend(2, 2)

        team.edit(workers=[{"cpuRanks": 1, "replicas": 3}], restartStrategy="Recreate", masterPort=7, suspend=False)
        for pod in team.pods(3, 3):
            team.report(pod, trainer=0)
        assert "inPlace" not in team.wait(phase="Succeeded", worldSize=3, masterPort=7, failures=1, restarts=1)


def test_an_edit_gives_a_suspended_job_its_new_gpus(team):
    labels = {"nvidia.com/gpu.count": "4"}
    ready = {
        "conditions": [{"type": "Ready", "status": "True"}],
        "allocatable": {"cpu": "8", "memory": "8Gi", "pods": "99"},
    }
    team.api("POST", "/api/v1/nodes", {"metadata": {"name": "gpus", "labels": labels}, "status": ready})
    team.api("PATCH", "/api/v1/nodes/gpus", {"spec": {"taints": None}})
    team.create(job(["true"], workers=[{"node": "gpus", "gpus": [0]}]))
    with team.operator("--gpu-allocation=direct"):
        team.pods(1)
        team.edit(suspend=True)
        team.wait(phase="Suspended")
        team.edit(workers=[{"cpuRanks": 1}, {"node": "gpus", "gpus": [3, 2]}], suspend=False)
        held = [pod["metadata"]["annotations"].get("gradkeel.io/gpus") for pod in team.pods(2, 1)]
    assert held == [None, "gpus/3,2"]


def with_uploader(**spec):
    document = one_pod(**spec)
    document["spec"]["template"]["spec"]["containers"].append({"name": "uploader", "image": "a"})
    return document


def test_an_uploader_learns_the_exit_code_and_the_job_waits_for_it(team):
    team.create(with_uploader(finishTimeoutSeconds=9999))
    with team.operator():
        (pod,) = team.pods(1)
        team.report(pod, trainer=3, uploader=None)
        assert "completionTime" not in team.wait(saying="waiting for container uploader of pod")
        shown = wait_for(
            lambda: team.api("GET", team.pod_path(pod))["metadata"]["annotations"].get("gradkeel.io/trainer-exit-code"),
            "the exit code",
        )
        assert shown == "3"
        team.report(pod, trainer=3, uploader=0)
        assert "pendingEnd" not in team.wait(phase="Failed", failures=1, saying="exited with code 3")
    assert "activeDeadlineSeconds" not in team.api("GET", team.pod_path(pod))["spec"]


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_a_container_that_is_stopped_is_named(team, strategy):
    team.create(with_uploader(finishTimeoutSeconds=9999, restartStrategy=strategy))
    ending = {"attempt": 0, "counts": {"failures": 0, "byCause": {}}, "end": "Succeeded"}
    with team.operator():
        (pod,) = team.pods(1)
        team.report(pod, f"gradkeel-exit {json.dumps(ending)}\n", trainer=0, uploader=None)
        assert team.wait(saying="waiting for container uploader")["pendingEnd"]["phase"] == "Succeeded"
        team.edit(finishTimeoutSeconds=1)
        named = f"stopped container uploader of pod {pod['metadata']['name']}"
        team.wait(phase="Succeeded", saying=named)
        assert team.event("ContainerStopped").startswith(named)
    assert team.api("GET", team.pod_path(pod))["spec"]["activeDeadlineSeconds"] == 1


REPORTING = """
import itertools, os, time, gradkeel
for step in itertools.count(500_000):
    time.monotonic_ns = lambda: step * 10**8
    gradkeel.report(step=step, total=1_000_000, loss=1 / step)
    if step == 500_001:
        print(os.environ["GRADKEEL_METRICS_URL"])
    time.sleep(0.01)
"""


def test_kubectl_shows_a_real_ranks_progress_and_its_last_step(team):
    def columns():
        header, row = team.kubectl("get", "tj").stdout.splitlines()
        return row[header.index("PROGRESS") :].split()

    with team.operator(), started("--cpu-ranks", 1, "--", sys.executable, "-c", REPORTING) as rank:
        port = urllib.parse.urlsplit(rank.stdout.readline().split()[-1]).port
        team.create(one_pod())
        (pod,) = team.pods(1)
        team.report(pod, trainer=None)
        team.wait(phase="Running")
        team.api("PATCH", team.pod_path(pod), {"metadata": {"annotations": {"gradkeel.io/metrics-port": str(port)}}})
        team.api("PATCH", f"{team.pod_path(pod)}/status", {"status": {"podIP": "127.0.0.1"}})
        progress = wait_for(lambda: team.get()["status"].get("progress"), "the progress")
        assert (progress["total"], progress["secondsPerStep"]) == (1_000_000, 0.1)
        assert float(progress["loss"]) == pytest.approx(1 / progress["step"], rel=1e-5)
        done, left = columns()
        assert (done, left[:3]) == ("50%", "13h")

        team.report(pod, ' gradkeel-progress {"loss":"NaN","step":1000000,"total":1000000}', trainer=0)
        assert team.wait(phase="Succeeded")["progress"]["loss"] == "NaN"
        assert columns() == ["100%"]
