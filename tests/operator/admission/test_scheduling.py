"""The order of GPU jobs, with a real API server and scheduler. Two nodes offer eight GPUs each, in all three ways."""

import contextlib

import pytest

from support.gpu_cluster import ALLOCATIONS, GPUS_PER_NODE, JOBS, NAMESPACE, PODS, gpu_cluster, node_name
from support.jobs import job, wait_for
from support.kubelets import has_ended, job_of, kubelets

CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with gpu_cluster(tmp_path_factory.mktemp("api"), "dra", 2) as server:
        for number in range(2):
            offer_plugin_gpus(server, node_name(number))
        server("POST", CLASSES, {"metadata": {"name": "high"}, "value": 1000})
        yield server


def offer_plugin_gpus(api, node):
    room = {"nvidia.com/gpu": str(GPUS_PER_NODE)}
    api("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"capacity": room, "allocatable": room}})


class Line:
    def __init__(self, api, nodes, allocation):
        self.api, self.nodes, self.allocation = api, nodes, allocation
        self.running = contextlib.ExitStack()
        self.operator = None

    def restart_operator(self):
        self.running.close()
        flags = ["--identity=same", f"--gpu-allocation={self.allocation}"]
        self.operator = self.running.enter_context(self.api.operator(NAMESPACE, *flags))

    def workers(self, gpus, pods):
        if self.allocation == "direct":
            return [{"node": node_name(number), "gpus": list(range(gpus))} for number in range(pods)]
        return [{"gpuCount": gpus, "replicas": pods}]

    def submit(self, name, gpus=8, pods=2, priority=None, trainer=None, **spec):
        pod = {"priorityClassName": priority} if priority else {}
        spec.setdefault("workers", self.workers(gpus, pods))
        self.api("POST", JOBS, job(["true"], name=name, pod=pod, trainer=trainer, **spec))

    def status(self, name):
        self.nodes.check()
        return self.api("GET", f"{JOBS}/{name}").get("status", {})

    def wait(self, name, message="", position=None, **fields):
        def check():
            status = self.status(name)
            assert status.get("phase") != "Failed", status
            is_placed = position is None or status.get("queue", {}).get("position") == position
            return is_placed and message in status.get("message", "") and fields.items() <= status.items() and status

        try:
            return wait_for(check, f"{name} to have {message!r}, {position}, {fields}")
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.status(name)}") from error

    def pods(self, name):
        pods = self.api("GET", f"{PODS}?labelSelector=gradkeel.io/job={name}")["items"]
        return [pod for pod in pods if not has_ended(pod)]

    def finish(self, name):
        self.nodes.set_work(name, 0)
        return self.wait(name, phase="Succeeded")

    def events(self, reason):
        events = self.api("GET", f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=reason={reason}")["items"]
        return [event["message"] for event in events if event["involvedObject"]["kind"] == "TrainingJob"]

    def pod_changes(self):
        return [change.value for change in self.nodes.history.changes() if change.value["kind"] == "Pod"]

    def order_of_first_pods(self):
        return list(dict.fromkeys(map(job_of, self.pod_changes())))

    def scheduler_has_preempted(self):
        conditions = (each for pod in self.pod_changes() for each in pod["status"].get("conditions", []))
        return any(each.get("reason") == "PreemptionByScheduler" for each in conditions)


@pytest.fixture
def line(api, request):
    with kubelets(api) as nodes:
        running = Line(api, nodes, getattr(request, "param", "devicePlugin"))
        with running.running:
            running.restart_operator()
            yield running
    claims = f"/apis/resource.k8s.io/v1/namespaces/{NAMESPACE}/resourceclaims"
    for path in (JOBS, PODS, claims, f"/api/v1/namespaces/{NAMESPACE}/events"):
        api("DELETE", path, {"gracePeriodSeconds": 0})
    wait_for(lambda: not api("GET", claims)["items"], "the claims to go")


@pytest.mark.parametrize("line", ALLOCATIONS, indirect=True)
def test_whole_jobs_run_in_order_and_a_preempted_one_comes_back_first(line):
    for name in ("z", "y", "x"):
        line.submit(name, gpus=6)
    line.submit("typo", priority="hihg")
    line.wait("z", phase="Running")
    line.wait("x", "held by job z", position=2)
    assert "position" not in line.wait("typo", "there is no PriorityClass hihg", phase="Pending")["queue"]

    line.submit("urgent", gpus=4, pods=1, priority="high")
    line.wait("urgent", phase="Running")
    status = line.wait("z", "held by job urgent", position=1)
    assert (status["failures"], status["restarts"], status["queue"]["preemptions"]) == (0, 0, 1)
    assert line.events("Preempted") == ["preempted by job urgent, which has a higher priority"]
    counted = {'preemptions_total{namespace="default",training_job="z"}': 1, 'jobs_in_line{namespace="default"}': 3}
    wait_for(lambda: line.operator.metrics().items() >= counted.items(), f"the metrics {counted}")

    line.restart_operator()
    for name in ("urgent", "z", "y", "x"):
        line.finish(name)
    assert line.order_of_first_pods() == ["z", "urgent", "y", "x"]
    grace = {pod["metadata"].get("deletionGracePeriodSeconds") for pod in line.pod_changes() if not has_ended(pod)}
    assert grace == {None, 30}
    assert not line.scheduler_has_preempted()


def test_a_job_that_takes_the_operator_long_to_read_is_not_overtaken(line):
    wait_for(lambda: line.operator.get("/readyz"), "the operator")
    line.submit("long", trainer={"env": [{"name": f"V{number}", "value": "$(RANK)"} for number in range(1000)]})
    line.submit("short")
    wait_for(line.order_of_first_pods, "a pod")
    assert line.order_of_first_pods() == ["long"]


@pytest.mark.parametrize("line", ["dra"], indirect=True)
def test_a_later_job_gets_only_gpus_that_no_earlier_one_names(line):
    line.submit("first", workers=[{"node": "node-0", "gpus": [0]}])
    line.submit("named", workers=[{"node": "node-0", "gpus": [0, 1]}])
    line.wait("named", "GPU 0 of node-0 is held by job first", position=1)
    line.submit("later", gpus=6, pods=2)
    wait_for(lambda: sum("gpu" in rank for rank in line.status("later").get("ranks", [])) == 12, "its GPUs")
    ranks = line.status("later")["ranks"]
    assert {rank["gpu"] for rank in ranks if rank["node"] == "node-0"} == {2, 3, 4, 5, 6, 7}
    line.submit("last", workers=[{"gpuCount": 1, "node": "node-0"}])
    line.wait("last", "kept for job named, which is ahead in line", position=2)
    assert line.pods("last") == []


def test_an_elastic_job_shrinks_before_any_is_preempted_and_grows_again(line):
    in_place = {"restartStrategy": "InPlace"}
    line.submit("rigid", gpus=4, pods=1, **in_place)
    line.submit("elastic", workers=[{"gpuCount": 4, "minReplicas": 1, "replicas": 3}], **in_place)
    # With these silent sidecars, the first message soon gives way to the second.
    started = ("waiting for the pods to reach each other", "every pod is running")
    wait_for(lambda: line.wait("elastic", worldSize=12)["message"] in started, "all its pods to start")
    line.submit("urgent", gpus=4, pods=1, priority="high")
    line.wait("urgent", phase="Running")
    line.wait("elastic", worldSize=8, restartsByCause={"Resized": 1})
    assert line.events("Preempted") == []
    line.finish("urgent")
    line.wait("elastic", worldSize=12)

    line.submit("all", priority="high")
    line.wait("all", phase="Running")
    line.wait("elastic", position=2)
    line.finish("all")
    for name in ("rigid", "elastic"):
        assert line.finish(name)["failures"] == 0
    assert not line.scheduler_has_preempted()


def test_a_job_that_is_too_large_holds_nothing_and_runs_once_a_node_is_added(line, api):
    cordon = f"/api/v1/nodes/{node_name(1)}"
    api("PATCH", cordon, {"spec": {"unschedulable": True}})
    try:
        line.restart_operator()  # or it could hear of the job before the cordon
        line.submit("huge", priority="high")
        status = line.wait("huge", "Unschedulable")
        assert status["message"].startswith("the cluster is too small: the job needs 2 pods with 8 GPUs")
        assert status["conditions"][0]["reason"] == "ClusterTooSmall"
        line.submit("small", pods=1)
        line.wait("small", phase="Running")
        assert [pod["spec"].get("nodeName") for pod in line.pods("huge")] == [None]
        line.finish("small")
    finally:
        api("PATCH", cordon, {"spec": {"unschedulable": None}})
    assert line.finish("huge")["failures"] == 0


def test_other_peoples_pods_count_and_a_job_that_the_scheduler_refuses_lets_the_others_by(line, api):
    line.submit("greedy", trainer={"resources": {"requests": {"cpu": "2000"}}}, priority="high", startTimeoutSeconds=1)
    line.submit("modest")
    line.wait("modest", phase="Running")
    assert "refusedTime" in line.wait("greedy", "held by job modest", position=1)["queue"]
    assert line.events("Preempted") == []
    api("DELETE", f"{JOBS}/greedy")
    line.finish("modest")

    # The stand-in kubelets follow only jobs' pods.
    line.nodes.history.close()
    container = {"name": "main", "image": "notebook", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    api("POST", PODS, {"metadata": {"name": "notebook"}, "spec": {"nodeName": "node-0", "containers": [container]}})
    line.restart_operator()  # or it could hear of the job before that pod
    line.submit("pinned", workers=[{"gpuCount": 8, "node": "node-0"}])
    line.wait("pinned", "1 GPU of node-0 is held by pod notebook", position=1)
    api("DELETE", f"{PODS}/notebook", {"gracePeriodSeconds": 0})
    line.wait("pinned", phase="Starting")
