"""Faults from outside a job: pods, ranks, links, nodes, the operator and the API server."""

import json
import re

import faults
import pytest
from gpu_jobs import places, places_of

from support.cluster import ALL_REDUCE, BUILT, ON_EACH_NODE, lease_holder
from support.jobs import job, shell, wait_for

SAVES_ON_SIGTERM = shell("trap 'sleep 1; echo saved; exit 0' TERM; echo up $GRADKEEL_ATTEMPT; sleep 999 & wait")
KEEPS_SUMMING = shell(
    f"{ALL_REDUCE} && echo up $GRADKEEL_ATTEMPT; while {ALL_REDUCE} >/dev/null; do sleep 1; done; false"
)


def running(namespace, name, attempt=0):
    """Its status, once every rank of that attempt has said that it is up."""

    def check():
        status = namespace.status(name)
        assert status.get("phase") != "Failed", status["message"]
        if (status.get("phase"), status.get("attempt")) != ("Running", attempt):
            return None
        logs = namespace.logs_with(f"gradkeel.io/job={name},gradkeel.io/attempt={attempt}")
        return status if logs.count(f"] up {attempt}") >= status["worldSize"] else None

    return wait_for(check, f"attempt {attempt} of {name}")


def with_folder(folder):
    folder.chmod(0o777)
    return {
        "trainer": {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]},
        "pod": {"volumes": [{"name": "shared", "hostPath": {"path": str(folder)}}]},
    }


def test_an_eviction_or_a_suspension_is_free_and_a_killed_rank_is_not(namespace, tmp_path):
    saves = shell(SAVES_ON_SIGTERM[2].replace("echo saved", "touch /shared/$GRADKEEL_ATTEMPT-$RANK"))
    namespace.apply(job(saves, workers=ON_EACH_NODE, backoffLimit=0, **with_folder(tmp_path)))
    faults.evict(namespace, running(namespace, "job")["ranks"][0]["pod"])
    assert running(namespace, "job", 1)["restartsByCause"] == {"Evicted": 1}

    namespace.kubectl("patch", "tj", "job", "--type=merge", "-p", json.dumps({"spec": {"suspend": True}}))
    assert namespace.wait("Suspended")["phase"] == "Suspended"
    wait_for(lambda: "1" not in namespace.attempts("job"), "its pods to go")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-0", "0-1", "1-0", "1-1"]
    namespace.kubectl("patch", "tj", "job", "--type=merge", "-p", json.dumps({"spec": {"suspend": False}}))

    faults.rank("sh", running(namespace, "job", 2), 1).kill()
    status = namespace.wait("Failed")
    assert (status["restarts"], status["failures"]) == (1, 1)
    assert re.search(r"rank 1 .*(SIGKILL|signal 9)", status["message"])


@pytest.mark.slow  # restart_test.cc shows when a job is requeued, and test_lifecycle.py requeues one
def test_two_jobs_that_each_get_half_of_their_pods_both_finish_and_the_older_first(gpu_jobs, namespace):
    """They have no GPUs, so they do not wait in line. No two of their pods may share a node."""
    halves = [{"cpuRanks": 1, "replicas": 2}]
    any_job = {"matchExpressions": [{"key": "gradkeel.io/job", "operator": "Exists"}]}
    apart = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": any_job}]
    alone = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}
    namespace.kubectl("taint", "node", "node-1", "younger:NoSchedule")
    try:
        gpu_jobs.apply(halves, name="a-older", startTimeoutSeconds=10, pod=alone)
        gpu_jobs.waiting("Unschedulable", "a-older")
        tolerant = {"tolerations": [{"key": "younger", "operator": "Exists"}]}
        gpu_jobs.apply(halves, name="b-younger", startTimeoutSeconds=10, pod=alone | tolerant)
        gpu_jobs.waiting("Unschedulable", "b-younger")
    finally:
        namespace.kubectl("taint", "node", "node-1", "younger-")
    namespace.wait("Running", "a-older")
    assert "has given back what it held" in namespace.warning("Requeued", "b-younger")
    gpu_jobs.finish("a-older")
    assert gpu_jobs.finish("b-younger")["failures"] == 0


def test_a_dropped_link_between_live_nodes_fails_the_attempt(namespace):
    namespace.apply(job(KEEPS_SUMMING, workers=ON_EACH_NODE, hangTimeoutSeconds=5, **BUILT))
    running(namespace, "job")
    with faults.pods_cut_off_from_each_other():
        status = namespace.wait("Failed")
    assert status["lastFailure"]["reason"] == "WorkerLost"
    assert "or the network is cut" in status["message"]


@pytest.mark.slow
def test_a_lost_node_is_free_and_a_stuck_pod_keeps_only_its_gpus(namespace, gpu_jobs, start):
    preference = {
        "weight": 100,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}]},
    }
    pod = {
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}},
        "terminationGracePeriodSeconds": 3,
    }
    workers = [{"node": "node-0", "cpuRanks": 1}, {"cpuRanks": 1}]
    summing = {"trainer": BUILT["trainer"], "pod": pod | BUILT["pod"], "hangTimeoutSeconds": 5}
    namespace.apply(job(KEEPS_SUMMING, workers=workers, **summing))
    gpu_jobs.apply([{"node": "node-1", "gpus": [4]}], name="named", pod=pod, backoffLimit=0)
    in_place = start(workers, "in-place", pod=pod, hangTimeoutSeconds=5, backoffLimit=0)
    assert in_place.await_training()["ranks"][1]["node"] == "node-1"
    survivor = in_place.identities()[0]
    lost = running(namespace, "job")["ranks"][1]
    assert lost["node"] == "node-1"
    stuck = gpu_jobs.running("named")["ranks"][0]["pod"]

    with faults.node_1_unplugged():
        namespace.kubectl("delete", "pod", stuck, "--wait=false")
        status = running(namespace, "job", 1)
        assert status["restartsByCause"] == {"NodeLost": 1}
        assert f"node node-1 was lost with pod {lost['pod']}" in status["lastFailure"]["message"]
        assert "deletionTimestamp" in namespace.get("pod", lost["pod"])["metadata"]
        wait_for(lambda: f"pod {stuck} on node-1 has not ended" in str(namespace.events("named")), "the stuck pod")
        gpu_jobs.wait_until(lambda status: status["message"] == "node node-1 is not ready", "named")
        assert namespace.attempts("named") == ["0"]
        assert in_place.await_training()["restartsByCause"] == {"NodeLost": 1}
        assert in_place.identities()[0] == survivor
    assert places(gpu_jobs.running("named")) == places_of("node-1", 4)
    wait_for(
        lambda: not faults.processes("sh", MASTER_ADDR=status["masterAddr"].replace("-1-0.", "-0-0.")), "no orphan"
    )


@pytest.mark.slow  # test_operator_recovery.py kills the operator, expires its watches and changes the leader
def test_the_operator_and_the_api_server_die_and_no_job_is_disturbed_or_restarted_twice(namespace):
    for name in ("job", "other"):
        namespace.apply(job(SAVES_ON_SIGTERM, [1], name=name, backoffLimit=3))
    status = running(namespace, "job")
    running(namespace, "other")
    other = namespace.get("tj", "other")

    # Frozen, it cannot be restarted under its old name, so the other replica has to take over.
    old = wait_for(lease_holder, "a leader")
    (leader,) = wait_for(lambda: faults.processes("gradkeel-operator", old), "the leader's process")
    leader.suspend()
    try:
        faults.rank("sh", status, 0).kill()
        running(namespace, "job", 1)
        assert lease_holder() != old
    finally:
        leader.kill()

    faults.restart_api_server()
    faults.rank("sh", namespace.status(), 0).kill()
    assert running(namespace, "job", 2)["restartsByCause"] == {"RankFailed": 2}
    wait_for(lambda: namespace.attempts("job") == ["1", "2"], "the older attempt's pod to go")
    assert namespace.get("tj", "other") == other
    assert namespace.attempts("other") == ["0"]
