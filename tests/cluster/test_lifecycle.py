"""Jobs that fail, restart or finish with no fault from outside. They run side by side, and each test checks one."""

import re

import pytest

from support.cluster import ALL_REDUCE, BUILT, ON_EACH_NODE, Namespace
from support.jobs import job, shell, wait_for

HELPER = {"name": "helper", "image": "gradkeel-example:dev"}


def on_the_hosts_network(name, workers):
    pod = {**BUILT["pod"], "hostNetwork": True}
    script = f"{ALL_REDUCE} && echo $MASTER_PORT && exec sleep 999"
    return job(shell(script), name=name, workers=workers, trainer=BUILT["trainer"], pod=pod)


def with_proxy(document):
    proxy = {**HELPER, "command": shell("trap 'echo drained; exit 1' TERM; sleep 999 & wait")}
    document["spec"]["template"]["spec"]["containers"].append(proxy)
    return document


JOBS = [
    job(
        shell(f"{ALL_REDUCE}; test $RANK = 1 && kill -STOP $$$$; {ALL_REDUCE}"),  # the kubelet halves $$
        name="frozen",
        workers=ON_EACH_NODE,
        hangTimeoutSeconds=25,
        backoffLimit=0,
        sidecar={"env": [{"name": "GRADKEEL_LATE_SECONDS", "value": "1"}]},
        **BUILT,
    ),
    job(
        ["true"],
        [1],
        name="no-volume",
        **{**BUILT, "pod": {"volumes": [{"name": "built", "secret": {"secretName": "absent"}}]}},
    ),
    job(["true"], [1], name="no-image", trainer={"image": "absent", "imagePullPolicy": "Never"}),
    job(
        # The ranks meet first, or the job could fail before rank 0's pod has started.
        shell(f"echo attempt $GRADKEEL_ATTEMPT; {ALL_REDUCE}; test $RANK = 1 && exit 3; exec sleep 999"),
        name="always-fails",
        workers=ON_EACH_NODE,
        backoffLimit=1,
        **BUILT,
    ),
    job(shell("echo attempt $GRADKEEL_ATTEMPT; test $GRADKEEL_ATTEMPT = 1"), [1], name="recovers", backoffLimit=1),
    job(shell("exit 42"), [1], name="fatal", fatalExitCodes=[42], backoffLimit=3),
    job(["sleep", "999"], [1], name="overdue", activeDeadlineSeconds=10),
    with_proxy(job(["true"], [1], name="meshed")),
    on_the_hosts_network("host-a", ON_EACH_NODE),
    on_the_hosts_network("host-b", [{"node": "node-0", "cpuRanks": 1, "replicas": 2}]),
]


@pytest.fixture(scope="module")
def jobs(cluster):
    space = Namespace("lifecycle")
    space.create()
    space.apply({"apiVersion": "v1", "kind": "List", "items": JOBS})
    yield space
    print(space.kubectl("get", "trainingjobs,pods,events", "-o", "wide"))
    space.kubectl("delete", "namespace", space.name, "--wait=false")


def test_a_job_restarts_until_its_limit_and_keeps_the_first_cause_and_the_last_logs(jobs):
    status = jobs.wait("Failed", "always-fails")
    assert (status["restarts"], status["failures"], status["lastFailure"]["reason"]) == (1, 2, "RankFailed")
    assert re.search(r"rank 1 .*code 3.*attempt 1", status["message"], re.S)
    assert "node-1" in status["message"]
    wait_for(lambda: jobs.attempts("always-fails") == ["1", "1"], "the pods of the attempt before to go")
    assert "[rank 1] attempt 1" in jobs.logs_of("always-fails")
    wait_for(lambda: jobs.warnings("always-fails")[-1] == ("BackoffLimitExceeded", status["message"]), "the event")
    assert [reason for reason, _ in jobs.warnings("always-fails")].count("RankFailed") == 2


def test_a_job_that_recovers_keeps_the_logs_of_its_failure(jobs):
    assert jobs.wait("Succeeded", "recovers")["restarts"] == 1
    assert re.findall(r"^\[rank 0\] attempt (\d)", jobs.logs_of("recovers"), re.M) == ["0", "1"]


def test_a_fatal_exit_code_is_not_retried(jobs):
    assert jobs.wait("Failed", "fatal")["restarts"] == 0


def test_the_deadline_and_the_time_to_live_need_no_other_event(jobs):
    assert "activeDeadlineSeconds: 10" in jobs.wait("Failed", "overdue")["message"]
    jobs.kubectl("patch", "tj", "overdue", "--type=merge", "-p", '{"spec": {"ttlSecondsAfterFinished": 1}}')
    wait_for(lambda: "NotFound" in jobs.kubectl("get", "tj", "overdue", check=False), "the job to go")


def test_a_proxy_that_never_ends_does_not_keep_a_job_from_finishing(jobs):
    pod = jobs.wait("Succeeded", "meshed")["ranks"][0]["pod"]
    wait_for(lambda: jobs.kubectl("logs", pod, "-c", "helper", check=False) == "drained\n", "the proxy to be stopped")
    assert jobs.status("meshed")["phase"] == "Succeeded"


def test_host_network_jobs_share_a_node(jobs):
    ports = {name: jobs.wait("Running", name)["masterPort"] for name in ("host-a", "host-b")}
    assert len(set(ports.values())) == 2
    for name, port in ports.items():
        wait_for(lambda: jobs.logs_of(name).count(f"] {port}\n") == 2, "the ranks")  # noqa: B023
        assert jobs.logs_of(name).count("sum 2 4") == 2
        assert jobs.status(name)["restarts"] == 0


@pytest.mark.parametrize(
    ("name", "why"), [("no-image", "ErrImageNeverPull"), ("no-volume", 'secret "absent" not found')]
)
def test_what_keeps_a_pod_from_starting_is_in_the_status(jobs, name, why):
    wait_for(lambda: why in jobs.status(name).get("message", ""), why)
    assert jobs.status(name)["phase"] == "Starting"


def test_a_frozen_rank_is_named_in_an_event_and_then_fails_the_job(jobs):
    status = jobs.wait("Failed", "frozen")
    assert status["lastFailure"]["reason"] == "Hang"
    assert "rank 1" in status["message"]
    reason, message = jobs.warnings("frozen")[0]
    assert (reason, "rank 1" in message) == ("RankLate", True)


def test_a_quota_is_in_the_status_and_a_partly_created_job_is_requeued(namespace):
    namespace.kubectl("create", "quota", "one", "--hard=pods=1")
    wait_for(lambda: namespace.get("quota", "one").get("status"), "the quota to count")
    namespace.apply(job(["true"], workers=[{"cpuRanks": 1, "replicas": 2, "node": "nowhere"}], startTimeoutSeconds=2))
    assert "exceeded quota: one" in namespace.warning("Requeued")
    assert "exceeded quota: one" in namespace.warning("Blocked")
    namespace.kubectl("delete", "quota", "one")
    wait_for(lambda: len(namespace.status().get("ranks", [])) == 2, "both pods")


def test_all_that_gradkeel_adds_is_admitted_under_the_restricted_standard(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    least = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    held = {"workers": [{"cpuRanks": 1}, {"gpuCount": 1}], "pod": {"schedulingGates": [{"name": "example.com/wait"}]}}
    namespace.apply(job(["true"], trainer={"securityContext": least}, **held))
    namespace.apply(job(["true"], name="lax", **held))
    wait_for(lambda: "SchedulingGated" in namespace.status().get("message", ""), "both pods to be admitted")
    wait_for(lambda: "violates PodSecurity" in namespace.status("lax").get("message", ""), "the refusal")
    assert "gradkeel-" not in namespace.status("lax")["message"]
