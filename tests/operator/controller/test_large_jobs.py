"""Entries of more than 16 pods. All but the first of those are sent without being read back."""

import contextlib
import json
import re

import pytest

from support.api_proxy import ApiProxy
from support.jobs import job, wait_for
from support.operator_jobs import Team

PODS = 20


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
    return [path for method, path, _ in team.proxy.writes if (method, path.split("?")[0][-5:]) == ("POST", "/pods")]


def as_any_worker(pod):
    """Without what differs between the pods of one entry."""
    metadata = {key: pod["metadata"][key] for key in ("name", "namespace", "labels", "annotations", "ownerReferences")}
    worker = metadata["labels"]["gradkeel.io/node-rank"]
    return json.loads(re.sub(rf"\b{worker}\b", "99", json.dumps({"metadata": metadata, "spec": pod["spec"]})))


def test_every_pod_of_an_entry_is_stored_like_its_first_which_alone_is_read_back(team):
    first = 11  # so that no other number in a pod is taken for a worker's
    team.create(large_job({"cpuRanks": 3, "replicas": first}, pod={"nodeSelector": {"pool": "a"}}))
    pods = {int(pod["metadata"]["labels"]["gradkeel.io/node-rank"]): pod for pod in team.pods(first + PODS)}
    for worker in (first + 1, first + PODS - 2):
        assert as_any_worker(pods[worker]) == as_any_worker(pods[first])
    wait_for(lambda: len(sent_pods(team)) == len(pods), "the proxy's record")
    assert sum("includeObject=None" in path for path in sent_pods(team)) == PODS - 1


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
