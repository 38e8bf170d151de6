"""The operator beside Kueue, quotas and autoscalers, and with pods that cannot start.

The API server, the scheduler and the controllers for quotas and claims are real. Kueue is a stand-in, and the tests
write what kubelets and autoscalers would.
"""

import contextlib
import time
import uuid

import pytest

from support import kueue
from support.api_server import api_server, jobs_in, pods_in, process
from support.jobs import job, wait_for

DRA = "/apis/resource.k8s.io/v1"
DRA_QUOTA = "gpu.nvidia.com.deviceclass.resource.k8s.io/devices"
RUNNING = {"phase": "Running", "containerStatuses": [{"name": "trainer", "state": {"running": {}}}]}
FAILED = {
    "phase": "Failed",
    "containerStatuses": [{"name": "trainer", "state": {"terminated": {"exitCode": 1, "reason": "Error"}}}],
}
STRATEGIES = pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])


def waiting(message):
    state = {"waiting": {"reason": "CreateContainerConfigError", "message": message}}
    return {"containerStatuses": [{"name": "trainer", "state": state}]}


def now():
    return time.strftime("%FT%TZ", time.gmtime())


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    with api_server(folder) as server, kueue.webhook(server), contextlib.ExitStack() as running:
        server("POST", f"{DRA}/deviceclasses", {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}})
        flags = ["--kubeconfig", server.kubeconfig("default"), "--leader-elect=false", "--secure-port=0"]
        controllers = "--controllers=resourcequota,resource-claim-controller"
        for command in (["kube-scheduler"], ["kube-controller-manager", controllers]):
            running.enter_context(process([*command, *flags], folder / f"{command[0]}.log"))
        yield server


class Team:
    """A namespace with an operator and nodes of its own."""

    def __init__(self, api):
        self.api, self.name = api, api.add_namespace(f"team-{uuid.uuid4().hex[:8]}")
        self.core = f"/api/v1/namespaces/{self.name}"
        self.kueue = kueue.Kueue(api, self.name, quota=0)

    def operator(self, allocation="auto"):
        flags = f"--watch-namespace={self.name}", f"--gpu-allocation={allocation}", "--identity=only"
        return self.api.operator(self.name, *flags)

    def add_node(self, kind, gpus=4):
        """Its GPUs are offered by `kind`: dra or devicePlugin."""
        name = f"{self.name}-{kind.lower()}"
        room = {"cpu": "99", "memory": "99Gi", "pods": "99", "nvidia.com/gpu": str(gpus * (kind != "dra"))}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        labels = {"team": self.name, "kind": kind}
        self.api("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
        self.api("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
        if kind == "dra":
            devices = []
            for index in range(gpus):
                values = {"type": "gpu", "uuid": f"GPU-{uuid.uuid4()}", "pcieBusID": f"0000:0{index}:00.0"}
                attributes = {key: {"string": value} for key, value in values.items()}
                devices.append({"name": f"gpu-{index}", "attributes": attributes})
            pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices}
            self.api("POST", f"{DRA}/resourceslices", {"metadata": {"name": name}, "spec": spec})
        return name

    def add_quota(self, name, hard):
        path = f"{self.core}/resourcequotas"
        self.api("POST", path, {"metadata": {"name": name}, "spec": {"hard": hard}})
        wait_for(lambda: self.api("GET", f"{path}/{name}")["status"].get("used", {}).keys() == hard.keys(), "the quota")

    def apply(self, name="job", labels=None, nodes=None, pod=None, **spec):
        pod = {"nodeSelector": {"team": self.name, **(nodes or {})}, **(pod or {})}
        document = job(["true"], name=name, pod=pod, **{"workers": [{"gpuCount": 2, "replicas": 2}], **spec})
        document["metadata"]["labels"] = labels
        self.api("POST", jobs_in(self.name), document)

    def edit(self, name="job", **spec):
        self.api("PATCH", f"{jobs_in(self.name)}/{name}", {"spec": spec})

    def all_pods(self, name=None):
        return self.api("GET", f"{pods_in(self.name)}?labelSelector=gradkeel.io/job{f'={name}' if name else ''}")[
            "items"
        ]

    def end_pods(self):
        """As kubelets do with the pods that have been stopped or deleted."""
        for pod in self.all_pods():
            path, is_deleted = f"{pods_in(self.name)}/{pod['metadata']['name']}", "deletionTimestamp" in pod["metadata"]
            if (is_deleted or "activeDeadlineSeconds" in pod["spec"]) and not kueue.has_ended(pod):
                self.api.request("PATCH", f"{path}/status", {"status": {"phase": "Failed"}})
            if is_deleted:
                self.api.request("DELETE", f"{path}?gracePeriodSeconds=0")

    def until(self, condition, what):
        def check():
            self.end_pods()
            self.kueue.reconcile()
            return condition()

        return wait_for(check, what)

    def status(self, name="job"):
        status = self.api("GET", f"{jobs_in(self.name)}/{name}").get("status", {})
        return {"message": "", "reason": status.get("conditions", [{}])[0].get("reason"), **status}

    def wait(self, name="job", says="", **fields):
        def check():
            status = self.status(name)
            return status if status.items() >= fields.items() and says in status["message"] else None

        return self.until(check, f"{name} to have {fields} and say {says!r}")

    def pods(self, name="job", count=2, scheduled=True, other_than=()):
        def check():
            old = {pod["metadata"]["uid"] for pod in other_than}
            pods = [pod for pod in self.all_pods(name) if pod["metadata"]["uid"] not in old]
            pods = [pod for pod in pods if ("nodeName" in pod["spec"]) == scheduled and not kueue.has_ended(pod)]
            return pods if len(pods) == count else None

        return self.until(check, f"{count} pods of {name}")

    def report(self, pods, status):
        for pod in pods:
            self.api("PATCH", f"{pods_in(self.name)}/{pod['metadata']['name']}/status", {"status": status})

    def start(self, name="job", **options):
        pods = self.pods(name, **options)
        self.report(pods, RUNNING)
        if "inPlace" in self.status(name):  # with no sidecars to meet, it is never Running
            self.until(lambda: all(pod.get("uid") for pod in self.status(name)["inPlace"]["pods"]), "the pods")
        else:
            self.wait(name, phase="Running")
        return pods

    def add_event(self, pod, kind, reason, message):
        about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
        event = {"involvedObject": about, "type": kind, "reason": reason, "message": message, "lastTimestamp": now()}
        self.api("POST", f"{self.core}/events", {"metadata": {"generateName": "event-"}, **event})

    def secret_of(self, pod):
        return f"{self.core}/secrets/{pod['spec']['subdomain']}"


@pytest.fixture
def team(api):
    team = Team(api)
    yield team
    print((api.folder / "operator.log").read_text()[-3000:])
    for each in api("GET", jobs_in(team.name))["items"]:
        print(each.get("status"))


def group_of(pods):
    return pods[0]["metadata"]["labels"][kueue.GROUP]


def test_a_job_whose_volume_cannot_be_mounted_gives_its_gpus_to_the_next_and_keeps_saying_why(team):
    team.add_node("devicePlugin")
    with team.operator():
        team.apply(startTimeoutSeconds=2)
        slow, stuck = team.pods()
        team.apply("next")
        team.add_event(slow, "Normal", "Pulling", 'Pulling image "large"')
        team.add_event(stuck, "Warning", "FailedMount", 'configmap "settings" not found')
        team.start("next")
        status = team.wait(reason="WaitingForGpus", says='configmap "settings" not found')
        assert (status["failures"], status["gpuAssignment"]["reserved"]) == (0, False)


def test_a_job_whose_volume_claim_is_missing_releases_its_gpus(team):
    team.add_node("devicePlugin")
    with team.operator():
        volume = {"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}
        team.apply(startTimeoutSeconds=1, pod={"volumes": [volume]})
        status = team.wait(reason="Requeued", says='persistentvolumeclaim "absent" not found')
        assert not status["gpuAssignment"]["reserved"]


@STRATEGIES
def test_kueue_counts_admits_preempts_and_deactivates_a_job_under_dra(team, strategy):
    team.add_node("dra")
    with team.operator("dra"):
        team.apply(labels={kueue.QUEUE: "gpus"}, restartStrategy=strategy)
        team.wait(says="waiting for Kueue to admit it")
        (workload,) = team.until(lambda: list(team.kueue.workloads.values()), "the workload")
        assert (workload.gpus, len(workload.roles)) == (4, 1)
        team.kueue.quota = 4
        first = team.start()
        if strategy == "Recreate":
            team.until(lambda: {rank.get("gpu") for rank in team.status()["ranks"]} == {0, 1, 2, 3}, "the ranks' GPUs")

        team.kueue.evict(group_of(first), *kueue.PREEMPTED)
        second = team.start(other_than=first)
        assert group_of(second) != group_of(first)

        team.kueue.evict(group_of(second), *kueue.DEACTIVATED)
        team.wait(phase="Suspended", reason="Deactivated", says="The workload is deactivated")
        team.apply("next", labels={kueue.QUEUE: "gpus"})
        team.start("next")
        assert (team.all_pods("job"), team.status()["reason"]) == ([], "Deactivated")

        team.edit(suspend=True)
        team.edit(suspend=False)
        assert team.wait(says="waiting for Kueue to admit it")["failures"] == 0


def test_a_queued_job_that_has_claims_keeps_its_pods_and_gets_templates_at_its_next_attempt(team):
    team.add_node("dra")
    team.kueue.quota = 4
    with team.operator("dra"):
        team.apply()
        old = team.start()
    # It is now as an earlier release left a job with this label.
    team.api("PATCH", f"{jobs_in(team.name)}/job", {"metadata": {"labels": {kueue.QUEUE: "gpus"}}})
    claims = f"{DRA}/namespaces/{team.name}/resourceclaims?labelSelector=gradkeel.io/job"
    with team.operator("dra") as operator:
        wait_for(
            lambda: any('phase="Running"' in key and value for key, value in operator.metrics().items()),
            "the job to be reconciled",
        )
        assert team.pods()[0]["metadata"]["uid"] == old[0]["metadata"]["uid"]
        assert len(team.api("GET", claims)["items"]) == 2
        team.api("DELETE", f"{pods_in(team.name)}/{old[0]['metadata']['name']}")
        for pod in team.start(other_than=old):
            assert "resourceClaimTemplateName" in pod["spec"]["resourceClaims"][0]
        assert team.api("GET", claims)["items"] == []


def test_the_maximum_execution_time_holds_although_it_runs_out_while_the_operator_is_down(team):
    team.add_node("devicePlugin")
    team.kueue.quota = 4
    with team.operator():
        team.apply(labels={kueue.QUEUE: "gpus", kueue.MAX_SECONDS: "3600"})
        pods = team.start()
    workload = team.kueue.workloads[group_of(pods)]
    assert workload.max_seconds == 3600
    workload.admitted_at -= 3600
    team.until(lambda: not team.all_pods(), "the pods to go")
    with team.operator():
        team.wait(phase="Suspended", reason="Deactivated", says="exceeding the maximum execution time")
        assert team.all_pods() == []


@pytest.mark.parametrize("allocation", ["dra", "direct"])
def test_named_gpus_are_not_reserved_while_kueue_queues_the_job_nor_taken_from_another_afterwards(team, allocation):
    workers = [{"node": team.add_node("dra" if allocation == "dra" else "devicePlugin"), "gpus": [1, 2]}]
    team.kueue.quota = -1
    with team.operator(allocation):
        team.apply("queued", labels={kueue.QUEUE: "gpus"}, workers=workers)
        team.wait("queued", says="waiting for Kueue to admit it")
        team.apply("other", workers=workers)
        team.start("other", count=1)
        team.kueue.quota = 4
        team.until(lambda: "Kueue" not in team.status("queued")["message"], "Kueue to admit it")
        team.wait("queued", says="other")
        team.pods("queued", count=1, scheduled=False)
        team.edit("other", suspend=True)
        team.start("queued", count=1)
        team.edit("other", suspend=False)
        team.wait("other", reason="WaitingForGpus", says="queued")


def test_auto_leaves_dra_when_the_first_nodes_for_a_job_turn_out_to_lack_it(team):
    with team.operator():
        team.apply()
        assert team.wait(reason="ClusterTooSmall")["gpuAssignment"]["allocation"] == "dra"
        team.add_node("devicePlugin")
        team.start()
        assert team.status()["gpuAssignment"]["allocation"] == "devicePlugin"


def test_auto_follows_the_nodes_that_a_job_may_use_and_its_namespaces_quotas(team):
    dra_node = team.add_node("dra")
    team.add_node("devicePlugin")

    def allocation(name, **options):
        team.apply(name, **{"workers": [{"gpuCount": 1}], **options})
        team.pods(name, count=1)
        return team.status(name)["gpuAssignment"]["allocation"]

    with team.operator():
        assert allocation("anywhere") == "dra"
        assert allocation("without-dra", nodes={"kind": "devicePlugin"}) == "devicePlugin"
    team.add_quota("gpus", {"requests.nvidia.com/gpu": "2"})
    with team.operator():
        assert allocation("counted") == "devicePlugin"
        team.apply("over", workers=[{"gpuCount": 1}])
        team.wait("over", says="exceeded quota: gpus")
        team.apply("apart", sidecar={"container": "own"})
        team.wait("apart", says="the ResourceQuota gpus limits nvidia.com/gpu")
        team.edit("apart", suspend=True)
        team.apply("named", workers=[{"node": dra_node, "gpus": [3]}])
        team.wait("named", reason="WaitingForGpus", says="the ResourceQuota gpus limits nvidia.com/gpu")
        assert team.all_pods("named") == []
        team.add_quota("devices", {DRA_QUOTA: "2"})
        team.pods("named", count=1)


@STRATEGIES
@pytest.mark.parametrize(("resource", "keeps_logs"), [("pods", True), ("count/pods", False)])
def test_a_job_restarts_under_quotas_that_it_fills(team, strategy, resource, keeps_logs):
    team.add_node("dra")
    team.add_quota("full", {resource: "2", "secrets": "1", "count/resourceclaims.resource.k8s.io": "2"})
    with team.operator():
        team.apply(backoffLimit=1, restartStrategy=strategy)
        old = team.start()
        team.report(old[:1], FAILED)
        team.pods(other_than=old, count=2 if strategy == "Recreate" else 1)
        assert (old[0]["metadata"]["uid"] in {pod["metadata"]["uid"] for pod in team.all_pods()}) == keeps_logs


def test_a_job_whose_node_is_being_added_says_so_past_its_start_timeout(team):
    reason, message = "TriggeredScaleUp", "pod triggered scale-up: [{gpus 1->2 (max: 4)}]"
    team.add_node("devicePlugin")
    with team.operator():
        pod = {"containers": [{"name": "trainer", "image": "i", "command": ["true"]}]}
        pod["containers"][0]["resources"] = {"requests": {"cpu": "60"}}
        team.apply(pod=pod, workers=[{"cpuRanks": 1, "replicas": 2}], startTimeoutSeconds=2)
        # On a busy machine the job may be requeued before the event is written.
        told = set()

        def announce_and_read():
            for each in team.all_pods():
                if "nodeName" not in each["spec"] and each["metadata"]["uid"] not in told:
                    told.add(each["metadata"]["uid"])
                    team.add_event(each, "Normal", reason, message)
            return message in team.status()["message"]

        team.until(announce_and_read, "the autoscaler's message")
        assert team.status()["reason"] == "Scheduling"


@STRATEGIES
def test_a_deleted_service_and_secret_are_made_again_and_no_two_pods_get_different_secrets(team, strategy):
    team.add_node("devicePlugin")
    with team.operator():
        team.apply(restartStrategy=strategy)
        first = team.start()
        secret, service = team.secret_of(first[0]), f"{team.core}/services/{first[0]['spec']['subdomain']}"
        team.api("DELETE", secret)
        team.api("DELETE", service)
        team.until(lambda: team.api.serves(service), "the Service")
        assert not team.api.serves(secret), "the pods that run have no use for another"

        team.api("DELETE", f"{pods_in(team.name)}/{first[1]['metadata']['name']}")
        second = team.pods(other_than=first)
        assert team.api.serves(secret)

        team.api("DELETE", secret)
        team.report(second[:1], RUNNING)
        team.report(second[1:], waiting(f'secret "{first[0]["spec"]["subdomain"]}" not found'))
        team.pods(other_than=first + second)
        assert team.api.serves(secret)
        assert team.status()["failures"] == 0
