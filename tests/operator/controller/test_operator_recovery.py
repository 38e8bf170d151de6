"""The operator is killed, or loses its watches, at the worst moments.

The API server is real. There are no kubelets, so the tests write the pods' status.
"""

import contextlib
import json
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.api_proxy import ApiProxy
from support.api_server import jobs_in, pods_in
from support.jobs import job, wait_for

RUNNING = {"phase": "Running", "containerStatuses": [{"name": "trainer", "state": {"running": {}}}]}


def ended(code):
    state = {"running": None, "terminated": {"exitCode": code, "reason": "Error", "message": f"code {code}"}}
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": [{"name": "trainer", "state": state}]}


class OperatorNamespace:
    """A namespace, with an operator of its own behind a proxy."""

    def __init__(self, api, proxy):
        self.api, self.proxy, self.name = api, proxy, api.add_namespace(f"team-{uuid.uuid4().hex[:8]}")

    def operator(self, *flags):
        return self.api.operator(self.name, f"--watch-namespace={self.name}", *flags, server=self.proxy.url)

    def apply(self, name="job", **spec):
        spec.setdefault("backoffLimit", 3)
        self.api("POST", jobs_in(self.name), job(["true"], name=name, pod={"nodeName": "node"}, **spec))

    def wait(self, name="job", **fields):
        def check():
            status = self.api("GET", f"{jobs_in(self.name)}/{name}").get("status", {})
            return status if status.items() >= fields.items() else None

        return wait_for(check, f"{name} to have {fields}")

    def pods(self, attempt, name="job"):
        path = f"{pods_in(self.name)}?labelSelector=gradkeel.io/attempt={attempt},gradkeel.io/job={name}"
        wait_for(lambda: len(self.api("GET", path)["items"]) == 2, f"the pods of attempt {attempt}")
        return [f"{pods_in(self.name)}/{pod['metadata']['name']}" for pod in self.api("GET", path)["items"]]

    def report(self, pods, status):
        for pod in pods:
            self.api("PATCH", f"{pod}/status", {"status": status})

    def start(self, attempt, name="job"):
        self.report(pods := self.pods(attempt, name), RUNNING)
        self.wait(name, phase="Running", attempt=attempt)
        return pods

    def ignored_settings(self, name="job"):
        """The paths that the job's events warn of, sorted."""
        selector = f"involvedObject.name={name},reason=SettingIgnored,type=Warning"
        events = self.api("GET", f"/api/v1/namespaces/{self.name}/events?fieldSelector={selector}")["items"]
        return sorted(event["message"].split(":")[0] for event in events)

    def pods_made(self):
        made = (json.loads(body) for method, path, body in self.proxy.writes if path.split("?")[0].endswith("/pods"))
        return sorted(pod["metadata"]["name"][-3:] for pod in made)


@pytest.fixture
def team(api):
    with contextlib.closing(ApiProxy(api)) as proxy:
        yield OperatorNamespace(api, proxy)
    print((api.folder / "operator.log").read_text()[-4000:])


@contextlib.contextmanager
def killed_after_every_write(team):
    done, processes = threading.Event(), []

    def restart_until_done():
        while not done.is_set():
            with team.operator("--identity=restarted") as operator:
                processes.append(operator.process)
                while operator.process.poll() is None and not done.wait(0.01):
                    pass

    team.proxy.on_write = lambda: processes[-1].kill()
    thread = threading.Thread(target=restart_until_done)
    thread.start()
    try:
        yield processes
    finally:
        done.set()
        thread.join()


def test_killed_after_every_write_it_makes_no_pod_twice_and_counts_each_restart_once(team):
    with killed_after_every_write(team) as processes:
        team.apply(backoffLimit=1)
        team.report(team.start(0), ended(3))
        first, second = team.start(1)
        team.api("DELETE", f"{second}?gracePeriodSeconds=0")
        wait_for(lambda: team.api("GET", first)["spec"].get("activeDeadlineSeconds"), "the survivor to be stopped")
        team.report([first], ended(143))
        team.report(team.start(2), ended(0))
        status = team.wait(phase="Succeeded")
    assert (status["restartsByCause"], status["failures"]) == ({"ContainerFailed": 1, "PodDeleted": 1}, 1)
    assert team.pods_made() == ["0-0", "0-1", "1-0", "1-1", "2-0", "2-1"]
    assert len(processes) > 15


class InPlaceJob:
    """A job that restarts in place. One server answers for the sidecars of all its pods."""

    def __init__(self, team):
        self.team, self.report = team, None
        owner = self

        class Sidecar(BaseHTTPRequestHandler):
            def do_GET(self):
                report = owner.report if self.path == "/restarts" else None
                self.send_response(200 if report else 404)
                self.end_headers()
                self.wfile.write(json.dumps(report).encode())

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Sidecar)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def pod(self, end):
        def find():
            names = (pod["metadata"]["name"] for pod in self.team.api("GET", pods_in(self.team.name))["items"])
            return next((f"{pods_in(self.team.name)}/{name}" for name in names if name.endswith(end)), None)

        return wait_for(find, f"pod {end}")

    def start(self, *ends):
        for pod in map(self.pod, ends):
            port = {"gradkeel.io/metrics-port": str(self.server.server_port)}
            self.team.api("PATCH", pod, {"metadata": {"annotations": port}})
            self.team.report([pod], {**RUNNING, "podIP": "127.0.0.1"})

    def train(self, first, version, failures=0):
        """Waits for that list, and runs it. Returns the ends of its members' names."""

        def read():
            annotations = self.team.api("GET", self.pod(first))["metadata"]["annotations"]
            members = json.loads(annotations.get("gradkeel.io/members", "{}"))
            return members if members.get("version") == version else None

        members = wait_for(read, f"list {version}")
        counts = members["bySidecars"]
        if failures:
            counts = {"failures": failures, "byCause": {"RankFailed": failures}}
        attempt = members["nextAttempt"] + failures
        self.report = {"phase": "Running", "version": version, "attempt": attempt, "attemptVersion": version}
        self.report |= {"counts": counts, "missing": [], "failures": []}
        self.team.wait(phase="Running", attempt=attempt)
        return [member[0][-3:] for member in members["members"]]

    def set_replicas(self, replicas):
        workers = [{"cpuRanks": 1, "minReplicas": 1, "replicas": replicas}]
        self.team.api("PATCH", f"{jobs_in(self.team.name)}/job", {"spec": {"workers": workers}})


def test_killed_after_every_write_it_replaces_one_pod_and_follows_replicas_in_place(team):
    with contextlib.closing(InPlaceJob(team)) as running, killed_after_every_write(team):
        team.apply(restartStrategy="InPlace", workers=[{"cpuRanks": 1, "minReplicas": 1, "replicas": 2}])
        running.start("0-0", "0-1")
        assert running.train("0-0", 1, failures=2) == ["0-0", "0-1"]
        running.report = None
        team.api("DELETE", f"{running.pod('0-0')}?gracePeriodSeconds=0")
        running.start("3-0")
        assert running.train("3-0", 2) == ["3-0", "0-1"]
        running.set_replicas(3)
        running.start("4-2")
        assert running.train("3-0", 3) == ["3-0", "0-1", "4-2"]
        status = team.wait(worldSize=3, masterAddr="127.0.0.1")
    assert (status["restartsByCause"], status["failures"]) == ({"RankFailed": 2, "PodDeleted": 1, "Resized": 1}, 2)
    assert team.pods_made() == ["0-0", "0-1", "3-0", "4-2"]


def test_after_an_expired_watch_it_finds_what_it_missed_and_disturbs_nothing_else(team):
    with team.operator():
        for name in ("job", "other"):
            team.apply(name)
        pods = team.start(0)
        team.start(0, "other")
        before = team.api("GET", f"{jobs_in(team.name)}/other")
        with team.proxy.watches_cut():
            wait_for(lambda: {"pods", "trainingjobs"} <= team.proxy.held, "the operator to watch again")
            team.api("DELETE", f"{pods[0]}?gracePeriodSeconds=0")
            team.report(pods[1:], ended(1))
            team.apply("new")
        team.start(1)
        team.start(0, "new")
        assert team.wait()["restartsByCause"] == {"PodDeleted": 1}
    assert {"pods", "trainingjobs"} <= team.proxy.expired
    assert team.api("GET", f"{jobs_in(team.name)}/other") == before
    assert len(team.pods_made()) == 8


def test_the_api_server_marks_a_version_that_it_has_not_reached_with_the_cause_that_the_operator_looks_for(api):
    status, answer = api.request("GET", f"/api/v1/nodes?resourceVersion={10**12}&resourceVersionMatch=NotOlderThan")
    causes = json.loads(answer)["details"]["causes"]
    assert (status, [cause["reason"] for cause in causes]) == (504, ["ResourceVersionTooLarge"])


def test_a_standby_is_ready_and_silent_and_as_leader_carries_on_with_the_same_figures(team):
    labels = f'namespace="{team.name}"'
    figures = {
        f'jobs{{{labels},phase="Running"}}': 1,
        f'jobs{{{labels},phase="Failed"}}': 0,
        f'restarts_total{{cause="ContainerFailed",{labels},training_job="job"}}': 1,
        "leader": 1,
        "queue_depth": 0,
    }
    with team.operator() as leader:
        team.apply()
        team.report(team.start(0), ended(3))
        team.start(1)
        wait_for(lambda: leader.metrics().items() >= figures.items(), "the leader's metrics")
        assert leader.metrics()['reconciles_total{result="success"}'] >= 4
        assert leader.metrics()["reconcile_duration_seconds_count"] >= 4
        with team.operator() as standby:
            wait_for(lambda: standby.get("/readyz"), "the standby")
            assert standby.metrics()["leader"] == 0
            assert not any(series.startswith("jobs") for series in standby.metrics())
            leader.process.terminate()
            leader.process.wait()
            writes = len(team.proxy.writes)
            wait_for(lambda: standby.metrics().items() >= figures.items(), "the new leader's metrics")
            assert len(team.proxy.writes) == writes, "nothing changed, so nothing is written"


def test_timers_fire_under_an_operator_that_did_not_set_them(team):
    with team.operator("--identity=same"):
        team.apply(activeDeadlineSeconds=3, ttlSecondsAfterFinished=600)
        wait_for(lambda: "startTime" in team.wait(), "the deadline to be set")
    with team.operator("--identity=same"):
        assert "activeDeadlineSeconds: 3" in team.wait(phase="Failed")["message"]
        team.api("PATCH", f"{jobs_in(team.name)}/job", {"spec": {"ttlSecondsAfterFinished": 2}})
        wait_for(lambda: not team.api.serves(f"{jobs_in(team.name)}/job"), "the job to be deleted")


def test_a_running_job_hears_that_its_node_is_not_ready_and_that_it_is_back(team):
    def set_ready(status):
        conditions = [{"type": "Ready", "status": status}]
        team.api("PATCH", "/api/v1/nodes/node/status", {"status": {"conditions": conditions}})
        taints = [] if status == "True" else [{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}]
        team.api("PATCH", "/api/v1/nodes/node", {"spec": {"taints": taints}})

    with team.operator():
        team.apply()
        team.start(0)
        try:
            set_ready("Unknown")
            wait_for(lambda: "node node is not ready" in team.wait()["message"], "the message")
        finally:
            set_ready("True")
        team.wait(message="every pod is running", attempt=0)


def test_it_serves_only_the_namespace_that_it_is_given(team):
    other = OperatorNamespace(team.api, None)
    other.apply()
    with team.operator():
        team.apply()
        team.start(0)
    assert "phase" not in team.api("GET", f"{jobs_in(other.name)}/job")["status"]


def refuse_pods(team, unless="false"):
    """Makes an admission policy refuse the namespace's pods. Returns the path to delete to end that."""
    group, name = "/apis/admissionregistration.k8s.io/v1", {"metadata": {"name": team.name}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": ["pods"]}
    check = {"expression": f"request.namespace != '{team.name}' || {unless}", "message": "not today"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    team.api("POST", f"{group}/validatingadmissionpolicies", {**name, "spec": policy})
    binding = {"policyName": team.name, "validationActions": ["Deny"]}
    team.api("POST", f"{group}/validatingadmissionpolicybindings", {**name, "spec": binding})
    probe = {**name, "spec": job(["true"])["spec"]["template"]["spec"]}
    wait_for(lambda: team.api.request("POST", f"{pods_in(team.name)}?dryRun=All", probe)[0] == 422, "the policy")
    return f"{group}/validatingadmissionpolicybindings/{team.name}"


def test_one_entrys_refused_pod_does_not_keep_another_entry_from_growing(team):
    refuse_pods(team, unless="object.metadata.name.matches('-0-[023]$')")
    with contextlib.closing(InPlaceJob(team)) as running, team.operator():
        team.apply(restartStrategy="InPlace", workers=[{"cpuRanks": 1, "minReplicas": 1, "replicas": 2}] * 2)
        running.start("0-3", "0-2", "0-0")
        assert running.train("0-0", 1) == ["0-0", "0-2", "0-3"]


def test_a_list_of_members_that_an_admission_policy_refuses_blocks_the_job_until_the_policy_changes(team):
    binding = refuse_pods(team, unless="!('gradkeel.io/members' in object.metadata.annotations)")
    with contextlib.closing(InPlaceJob(team)) as running, team.operator():
        team.apply(restartStrategy="InPlace")
        running.start("0-0", "0-1")
        wait_for(lambda: "not today" in team.wait(phase="Starting")["message"], "the refusal")
        team.api("DELETE", binding)
        running.train("0-0", 1)


def test_a_job_that_an_admission_policy_refuses_waits_for_the_policy_to_change(team):
    binding = refuse_pods(team)
    with team.operator():
        team.apply()
        wait_for(lambda: "not today" in team.wait(phase="Pending")["message"], "the refusal")
        team.api("DELETE", binding)
        team.start(0)


def test_a_setting_that_does_nothing_is_one_warning_event_and_the_job_runs(team):
    with team.operator("--identity=same"):
        team.apply("defaults", aggregation={"placement": {}})
        team.apply(gpuVisibility="own", aggregation={"mode": "none"})
        team.start(0, "defaults")
        pods = team.start(0)
        assert team.ignored_settings() == ["spec.gpuVisibility"]
    with team.operator("--identity=same"):
        team.api("PATCH", f"{jobs_in(team.name)}/job", {"spec": {"hangTimeoutSeconds": 5}})
        wait_for(lambda: len(team.ignored_settings()) > 1, "the changed spec's warning")
        team.report(pods, ended(0))
        team.wait(phase="Succeeded")
    assert team.ignored_settings() == ["spec.gpuVisibility", "spec.hangTimeoutSeconds"]
    assert team.ignored_settings("defaults") == []


def test_a_job_whose_gpus_turn_out_to_come_from_the_device_plugin_is_warned_of_its_sidecars_resources(team):
    with team.operator():
        document = job(["true"], workers=[{"gpuCount": 1}], sidecar={"resources": {"limits": {"cpu": "2"}}})
        team.api("POST", jobs_in(team.name), document)
        assert wait_for(team.ignored_settings, "the warning") == ["spec.sidecar.resources"]


@pytest.fixture
def dra(api):
    classes = "/apis/resource.k8s.io/v1/deviceclasses"
    api("POST", classes, {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}})
    yield
    api("DELETE", f"{classes}/gpu.nvidia.com")


def test_the_api_server_takes_an_mps_job_with_rdma_and_its_workers_on_one_node_get_an_event(team, dra):
    trainer = {"resources": {"limits": {"rdma/ib": "1"}}, "ports": [{"name": "metrics", "containerPort": 80}]}
    document = job(["true"], workers=[{"gpuCount": 1, "replicas": 2}], trainer=trainer, aggregation={"mps": True})
    with team.operator():
        team.api("POST", jobs_in(team.name), document)
        for pod in team.pods(0):
            team.api("POST", f"{pod}/binding", {"metadata": {"name": pod.split("/")[-1]}, "target": {"name": "node"}})
        team.start(0)
        path = f"/api/v1/namespaces/{team.name}/events?fieldSelector=reason=WorkersShareNode,type=Warning"
        (event,) = wait_for(lambda: team.api("GET", path)["items"], "the warning")
    assert event["message"].startswith("workers 0 and 1 are both on node node")
    claims = team.api("GET", f"/apis/resource.k8s.io/v1/namespaces/{team.name}/resourceclaims")["items"]
    configs = [claim["spec"]["devices"]["config"][0]["opaque"]["parameters"]["sharing"] for claim in claims]
    assert configs == [{"strategy": "MPS"}] * 2


def test_pods_get_the_document_only_for_a_sidecar_of_this_release_and_a_change_replaces_none(team, monkeypatch):
    def options(pods):
        spec = team.api("GET", pods[0])["spec"]
        containers = (spec["containers"][0], spec["initContainers"][-1])
        return [{"--config", "--ranks"} & set(container["command"]) for container in containers]

    with team.operator("--identity=same"):
        team.apply()
        before = team.start(0)
    monkeypatch.setenv("GRADKEEL_SIDECAR_SAME_RELEASE", "true")
    with team.operator("--identity=same"):
        team.apply("new")
        team.apply("pinned", sidecar={"image": "older"})
        assert options(team.start(0, "new")) == [{"--config"}] * 2
        assert options(team.start(0, "pinned")) == options(before) == [{"--ranks"}] * 2
        team.report(before, ended(0))
        team.wait(phase="Succeeded", attempt=0)
    assert len(team.pods_made()) == 6


def test_the_crd_adds_no_field_that_the_first_releases_operator_would_fail_a_job_for(team):
    """That operator is still running when Helm has upgraded the CRD."""
    document = job(["true"], [1], aggregation={"placement": {}})
    del document["spec"]["backoffLimit"]
    spec = team.api("POST", f"{jobs_in(team.name)}?dryRun=All", document)["spec"]
    assert spec == {
        "aggregation": {"mode": "sidecar", "placement": {"policy": "balanced"}},
        "gpuVisibility": "pod",
        "launch": "perRank",
        "masterPort": 29500,
        "template": document["spec"]["template"],
        "workers": [{"cpuRanks": 1}],
    }


@pytest.mark.parametrize("ports", ["24000", "5-4", "1-2", "0-9", "65000-70000"])
def test_a_bad_range_of_host_ports_is_named(ports):
    command = ["gradkeel-operator", "--sidecar-image=s", f"--host-ports={ports}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, f"such as 24000-26999, not {ports}" in result.stderr) == (2, True)
