"""A job in a namespace with a quota and a LimitRange, under a user id such as OpenShift assigns."""

from support.cluster import ALL_REDUCE, BUILT, ON_EACH_NODE
from support.jobs import job, shell, wait_for

ASSIGNED = 1000680000


def test_a_guaranteed_job_runs_under_a_namespaces_rules_as_an_assigned_user(namespace):
    hard = {"limits.cpu": "9", "limits.memory": "9Gi"}
    rule = {"type": "Container", "min": {"memory": "100Mi"}, "maxLimitRequestRatio": {"cpu": "2"}}
    for kind, spec in [("ResourceQuota", {"hard": hard}), ("LimitRange", {"limits": [rule]})]:
        namespace.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": "rules"}, "spec": spec})
    wait_for(lambda: namespace.list("resourcequotas")[0].get("status", {}).get("used"), "the quota to be counted")
    trainer = {**BUILT["trainer"], "resources": {"limits": {"cpu": "250m", "memory": "256Mi"}}}
    pod = {**BUILT["pod"], "securityContext": {"runAsUser": ASSIGNED, "runAsGroup": 0, "fsGroup": ASSIGNED}}
    script = f"while read line; do echo $line; done </proc/self/status; {ALL_REDUCE}"
    namespace.apply(job(shell(script), workers=ON_EACH_NODE, trainer=trainer, pod=pod))
    namespace.wait("Succeeded")
    assert f"Uid: {ASSIGNED}" in namespace.logs(0)
    assert [pod["status"]["qosClass"] for pod in namespace.pods()] == ["Guaranteed"] * 2
