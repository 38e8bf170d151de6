"""The last release's operator begins GPU jobs, and this one takes them over, under each allocation.

The API server and the scheduler are real, and the kubelets are stand-ins, so it needs no images and no root.
"""

import contextlib
import re

import pytest
import yaml

from support.api_server import CRD, CRDS
from support.gpu_cluster import ALLOCATIONS, CLAIMS, JOBS, NAMESPACE, PODS, gpu_cluster, node_name
from support.jobs import job, wait_for
from support.kubelets import has_ended, job_of, kubelets
from support.release import build_release


@pytest.fixture(scope="module")
def release():
    return build_release("gradkeel-operator")


class Cluster:
    """Four nodes of 8 GPUs."""

    def __init__(self, api, allocation):
        self.api, self.allocation, self.nodes = api, allocation, None

    @contextlib.contextmanager
    def operator(self, **options):
        """It comes with new kubelets, since theirs is a watch that the CRD's upgrade would end."""
        flags = f"--gpu-allocation={self.allocation}", "--identity=only"
        with kubelets(self.api) as self.nodes, self.api.operator(NAMESPACE, *flags, **options):
            yield

    def worker(self, node, gpus, named):
        """It names its GPUs where it must, or where it can and is asked to."""
        if self.allocation == "direct" or (named and self.allocation == "dra"):
            return {"node": node_name(node), "gpus": list(gpus)}
        return {"node": node_name(node), "gpuCount": len(gpus)}

    def apply(self, name, *workers, named=False, **spec):
        self.api("POST", JOBS, job(["train"], name=name, workers=[self.worker(*w, named) for w in workers], **spec))

    def suspend(self, name, value):
        self.api("PATCH", f"{JOBS}/{name}", {"spec": {"suspend": value}})

    def status(self, name):
        self.nodes.check()
        return self.api("GET", f"{JOBS}/{name}").get("status", {})

    def wait(self, name, **fields):
        wait_for(lambda: self.status(name).items() >= fields.items(), f"{name} to have {fields}")

    def wait_until_blocked(self, name):
        wait_for(lambda: re.search("waiting for GPUs|Unschedulable", self.status(name).get("message", "")), name)

    def children(self, name):
        selected = (self.api("GET", f"{path}?labelSelector=gradkeel.io/job={name}") for path in (PODS, CLAIMS))
        return {each["metadata"]["uid"] for answer in selected for each in answer["items"]}

    def scheduled(self):
        pods = self.api("GET", PODS)["items"]
        return sorted(job_of(pod) for pod in pods if "nodeName" in pod["spec"] and not has_ended(pod))

    def cordon(self, node, value):
        self.api("PATCH", f"/api/v1/nodes/{node_name(node)}", {"spec": {"unschedulable": value}})

    def upgrade_crd(self):
        crd = yaml.safe_load(CRD.read_text())
        path = f"{CRDS}/{crd['metadata']['name']}"
        crd["metadata"]["resourceVersion"] = self.api("GET", path)["metadata"]["resourceVersion"]
        self.api("PUT", path, crd)
        probe = job(["train"], name="probe", restartStrategy="InPlace")
        wait_for(lambda: "restartStrategy" in self.api("POST", f"{JOBS}?dryRun=All", probe)["spec"], "the new CRD")

    def finish(self, *names):
        for name in names:
            self.nodes.set_work(name, 0)
        for name in names:
            self.wait(name, phase="Succeeded", restarts=0)


@pytest.fixture(params=ALLOCATIONS)
def cluster(request, release, tmp_path):
    with gpu_cluster(tmp_path, request.param, 4, release.crd) as api:
        yield Cluster(api, request.param)


def test_running_jobs_keep_their_pods_and_the_others_follow(cluster, release):
    with cluster.operator(program=release.operator):
        cluster.apply("finished", (0, range(8)))
        cluster.finish("finished")
        cluster.apply("suspended", (0, range(8)))
        cluster.wait("suspended", phase="Running")
        cluster.suspend("suspended", True)
        wait_for(lambda: not cluster.children("suspended"), "the suspended job's pods and claims to go")

        cluster.apply("named", (0, range(4)), (1, range(4)), named=True)
        cluster.wait("named", phase="Running")
        cluster.apply("counted", (0, range(4, 8)))
        cluster.wait("counted", phase="Running")
        cluster.apply("misspelt", (1, range(4, 8)), pod={"nodeSelectors": {"pool": "a"}})
        cluster.wait("misspelt", phase="Running")
        cluster.apply("waiting", (0, range(4)), named=True)
        cluster.apply("pending", (0, range(4, 8)))
        for name in ("waiting", "pending"):
            cluster.wait_until_blocked(name)

        # With a node cordoned, only half of it is scheduled.
        cluster.cordon(3, True)
        cluster.apply("requeued", (2, range(8)), (3, range(8)), startTimeoutSeconds=5)
        cluster.wait("requeued", requeued=True)
    cluster.cordon(3, False)
    running = {name: (cluster.children(name), cluster.status(name)["ranks"]) for name in ("named", "counted")}
    finished = cluster.status("finished")["completionTime"]
    assert len(running["named"][0]) == (4 if cluster.allocation == "dra" else 2)
    assert cluster.status("requeued")["requeued"]

    cluster.upgrade_crd()
    with cluster.operator():
        for name in ("named", "counted", "finished", "suspended"):
            generation = cluster.api("GET", f"{JOBS}/{name}")["metadata"]["generation"]
            cluster.wait(name, observedGeneration=generation)
        cluster.finish("requeued")
        # A new job would be refused for that field. This one's pods go on being made without it.
        cluster.api("DELETE", f"{PODS}?labelSelector=gradkeel.io/job=misspelt")
        cluster.wait("misspelt", phase="Running", attempt=1, failures=0)
        cluster.nodes.set_work("misspelt", 0)
        cluster.wait("misspelt", phase="Succeeded")
        # As kubectl does when the job's file is applied again, which lacks what the release's CRD filled in.
        again = {"spec": {"workers": [cluster.worker(0, range(4, 8), named=False)]}}
        cluster.wait(
            "counted", observedGeneration=cluster.api("PATCH", f"{JOBS}/counted", again)["metadata"]["generation"]
        )
        line = ("waiting", "pending")
        # They may have been created in the same second, and the release stored no finer order.
        wait_for(lambda: {cluster.status(name).get("queue", {}).get("position") for name in line} == {1, 2}, "the line")
        assert cluster.scheduled() == ["counted", "named", "named"]
        assert {name: (cluster.children(name), cluster.status(name)["ranks"]) for name in running} == running
        assert (cluster.status("suspended")["phase"], cluster.children("suspended")) == ("Suspended", set())
        assert cluster.status("finished").items() >= {"phase": "Succeeded", "completionTime": finished}.items()

        cluster.finish(*reversed(running))
        for successor in line:
            cluster.wait(successor, phase="Running")
        cluster.suspend("suspended", False)
        cluster.finish(*line, "suspended")

    for change in cluster.nodes.history.changes():
        if change.value["kind"] == "TrainingJob" and change.value["metadata"]["name"] in running:
            assert (change.value["status"]["phase"], change.value["status"]["attempt"]) in {
                ("Running", 0),
                ("Succeeded", 0),
            }


def test_jobs_that_block_each_other_with_half_their_pods_finish_without_a_start_timeout(cluster, release):
    """Under direct, where the release reserved whole jobs, the second job only waits."""
    both = (0, range(8)), (1, range(8))
    with cluster.operator(program=release.operator):
        cluster.cordon(1, True)
        cluster.apply("first", *both, startTimeoutSeconds=3600)
        wait_for(lambda: cluster.scheduled() == ["first"], "half of the first job")
        # The scheduler places the pod of higher priority first.
        urgent = {"metadata": {"name": "urgent"}, "value": 10, "preemptionPolicy": "Never"}
        cluster.api("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
        cluster.apply("second", *both, startTimeoutSeconds=3600, pod={"priorityClassName": "urgent"})
        cluster.wait_until_blocked("second")
        cluster.cordon(1, False)
        wait_for(lambda: len(cluster.scheduled()) == 2, "the second node to be taken")

    cluster.upgrade_crd()
    with cluster.operator():
        cluster.finish("first", "second")
