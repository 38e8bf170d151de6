"""Entries of more than 16 pods. All but the first of those are sent as protobuf if they can be, and not read back."""

import contextlib
import json
import re

import pytest

from support.api_proxy import ApiProxy
from support.api_server import api_server
from support.jobs import job, wait_for
from support.operator_jobs import Team

PODS = 20
PROTOBUF = b"k8s\0"
TERM = {
    "matchExpressions": [{"key": "pool", "operator": "In", "values": ["a", "b"]}],
    "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["c"]}],
}
# With the fields that gradkeel adds, these and the other cases below have every field of operator/kube/pod_protobuf.cc.
TRAINER = {
    "args": ["", "é" * 200],
    "workingDir": "/work",
    "imagePullPolicy": "Never",
    "terminationMessagePath": "/end",
    "ports": [{"name": "web", "containerPort": 6006, "hostPort": 6006, "protocol": "UDP"}],
    "env": [
        {"name": "A", "valueFrom": {"configMapKeyRef": {"name": "map", "key": "a", "optional": True}}},
        {"name": "B", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "status.podIP"}}},
    ],
    "envFrom": [{"prefix": "P", "configMapRef": {"name": "map"}}, {"secretRef": {"name": "keys", "optional": False}}],
    "resources": {
        "limits": {"cpu": 2, "memory": "1Gi"},
        "requests": {"cpu": 0.5},
        "claims": [{"name": "own", "request": "one"}],
    },
    "volumeMounts": [{"name": "nfs", "mountPath": "/data", "subPath": "part", "readOnly": True}],
    "securityContext": {
        "capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]},
        "privileged": False,
        "runAsUser": 1000680000,
        "runAsGroup": 0,
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}
POD = {
    "volumes": [
        {"name": "host", "hostPath": {"path": "/host", "type": "Directory"}},
        {"name": "empty", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
        {"name": "secret", "secret": {"secretName": "keys", "defaultMode": 0o400}},
        {"name": "nfs", "nfs": {"server": "files", "path": "/data", "readOnly": True}},
        {"name": "claim", "persistentVolumeClaim": {"claimName": "disk", "readOnly": True}},
        {"name": "map", "configMap": {"name": "map", "defaultMode": 0o444}},
    ],
    "terminationGracePeriodSeconds": 300,
    "dnsPolicy": "Default",
    "nodeSelector": {"pool": "a", "empty": ""},
    "serviceAccountName": "trainer",
    "automountServiceAccountToken": False,
    "hostIPC": True,
    "securityContext": {
        "runAsUser": 5,
        "runAsGroup": 6,
        "fsGroup": 7,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "Unconfined"},
    },
    "imagePullSecrets": [{"name": "registry"}],
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [TERM]},
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 9, "preference": TERM}],
        }
    },
    "schedulerName": "other",
    "tolerations": [{"key": "k", "operator": "Equal", "value": "v", "effect": "NoExecute", "tolerationSeconds": -1}],
    "priorityClassName": "high",
    "runtimeClassName": "runtime",
    "schedulingGates": [{"name": "example.com/gate"}],
    "resourceClaims": [{"name": "own", "resourceClaimName": "a"}, {"name": "made", "resourceClaimTemplateName": "b"}],
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api")) as server:
        server("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
        server("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "high"}, "value": 9})
        server("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "runtime"}, "handler": "runc"})
        yield server


@pytest.fixture
def team(api):
    team = Team(api)
    with (
        contextlib.closing(ApiProxy(api)) as team.proxy,
        api.operator(team.name, f"--watch-namespace={team.name}", server=team.proxy.url),
    ):
        yield team


def large_job(*more_workers, **spec):
    return job(["true"], workers=[*more_workers, {"cpuRanks": 1, "replicas": PODS}], **spec)


def sent_pods(team):
    return [body for method, path, body in team.proxy.writes if (method, path.split("?")[0][-5:]) == ("POST", "/pods")]


def as_any_worker(pod):
    """Without what differs between the pods of one entry."""
    metadata = {key: pod["metadata"][key] for key in ("name", "namespace", "labels", "annotations", "ownerReferences")}
    worker = metadata["labels"]["gradkeel.io/node-rank"]
    return json.loads(re.sub(rf"\b{worker}\b", "99", json.dumps({"metadata": metadata, "spec": pod["spec"]})))


@pytest.mark.parametrize(
    ("settings", "as_protobuf"),
    [
        ({"trainer": TRAINER, "pod": POD, "restartStrategy": "InPlace"}, PODS - 1),
        ({"pod": {"nodeName": "node"}}, PODS - 1),
        ({"pod": {"hostNetwork": True}}, PODS - 1),
        ({"pod": {"hostAliases": [{"ip": "10.0.0.1", "hostnames": ["files"]}]}}, 0),
    ],
    ids=["every-field", "on-a-node", "host-network", "another-field"],
)
def test_every_pod_of_an_entry_is_stored_like_its_first(team, settings, as_protobuf):
    first = 11  # so that no other number in a pod is taken for a worker's
    team.create(large_job({"cpuRanks": 3, "replicas": first}, **settings))
    pods = {int(pod["metadata"]["labels"]["gradkeel.io/node-rank"]): pod for pod in team.pods(first + PODS)}
    for worker in (first + 1, first + PODS - 2):
        assert as_any_worker(pods[worker]) == as_any_worker(pods[first])
    wait_for(lambda: len(sent_pods(team)) == len(pods), "the proxy's record")
    assert sum(body.startswith(PROTOBUF) for body in sent_pods(team)) == as_protobuf


def test_a_misspelt_field_fails_the_job_before_any_pod_is_made(team):
    team.create(large_job(pod={"nodeSelectors": {"pool": "a"}}))
    team.wait(phase="Failed", saying='unknown field "spec.nodeSelectors"')
    assert sent_pods(team) == []


def test_a_quota_that_holds_only_some_of_the_pods_is_named_and_the_rest_follow_once_it_is_gone(team):
    quotas = f"/api/v1/namespaces/{team.name}/resourcequotas"
    hard = {"pods": "2", "configmaps": "0"}
    team.api("POST", quotas, {"metadata": {"name": "few"}, "spec": {"hard": hard}})
    team.api("PATCH", f"{quotas}/few/status", {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}})
    maps = f"/api/v1/namespaces/{team.name}/configmaps?dryRun=All"
    wait_for(lambda: b"exceeded quota" in team.api.request("POST", maps, {"metadata": {"name": "a"}})[1], "the quota")
    team.create(large_job(pod={"nodeName": "node"}))
    team.wait(saying="exceeded quota: few")
    team.api("DELETE", f"{quotas}/few")
    assert len(team.wait(phase="Starting")["ranks"]) == PODS


def test_the_first_status_has_every_pod_although_the_watch_brings_none(team):
    with contextlib.ExitStack() as cut:
        # The first write is the Secret, which no pod comes before.
        team.proxy.on_write = lambda: len(team.proxy.writes) == 1 and cut.enter_context(team.proxy.watches_cut())
        team.create(large_job(pod={"nodeName": "node"}))
        _, _, first = wait_for(lambda: [each for each in team.proxy.writes if "/status" in each[1]], "a status")[0]
    assert len(json.loads(first)["status"]["ranks"]) == PODS
