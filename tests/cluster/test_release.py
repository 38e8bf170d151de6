"""A release with every option on: its RBAC, network policies, logs and metrics, and what uninstalling leaves."""

import contextlib
import json
import os
import re
import time
import urllib.request

import pytest
import yaml
from gpu_jobs import GpuJobs, replace_operator

import prometheus
from support.chart import CHART, WITH_PROMETHEUS_OPERATOR
from support.cluster import GPU_ALL_REDUCE, SYSTEM, Namespace, in_cluster, on_the_clusters_network
from support.dashboards import RESTART_PANELS, WINDOW, Dashboard, measured_by, promtool
from support.jobs import ROOT, job, wait_for

TEAM = Namespace("release-team")
RELEASE = ["gradkeel", CHART, "-n", SYSTEM.name]
VALUES = {
    "watchNamespace": TEAM.name,
    "networkPolicy.enabled": "true",
    "monitoring.scrapeAnnotations": "true",
    "sidecar.imagePullSecrets[0].name": "registry",
    "sidecar.logFormat": "json",
    "jobDefaults.ttlSecondsAfterFinished": "86400",
    "jobDefaults.template.spec.containers[0].env[0].name": "FROM_CHART",
    "jobDefaults.template.spec.containers[0].env[0].value": "$(POD_NAME)",
}
SETTINGS = [f"--set={name}={value}" for name, value in VALUES.items()]


def names(pods):
    return sorted(pod["metadata"]["name"] for pod in pods)


@pytest.fixture(scope="module")
def jobs(cluster, tmp_path_factory):
    """`job` runs on three GPUs after one restart, `small` runs on one, and `bad` has failed."""
    TEAM.create()
    replace_operator("helm", "upgrade", *RELEASE, *SETTINGS, "--wait")
    jobs = GpuJobs(TEAM, tmp_path_factory.mktemp("finish"))
    workers = [{"node": "node-0", "gpus": [1, 2]}, {"node": "node-1", "gpus": [0]}]
    jobs.apply(workers, f"[ $GRADKEEL_ATTEMPT$RANK != 00 ] && {GPU_ALL_REDUCE}", backoffLimit=1)
    jobs.apply([{"node": "node-1", "gpus": [5]}], name="small")
    TEAM.apply(job(["torchrun", "train.py"], name="bad"))
    jobs.wait_until(lambda status: status["phase"] == "Running" and status["restarts"] == 1)
    jobs.running("small")
    yield jobs
    TEAM.kubectl("delete", "trainingjobs,pods", "--all")
    if in_cluster("helm", "get", "values", "gradkeel", "-n", SYSTEM.name, "-o=json", check=False).strip() != "null":
        in_cluster("helm", "upgrade", "--install", *RELEASE, "--reset-values", "--wait")
    TEAM.kubectl("delete", "namespace", TEAM.name, "--wait=false")


def running_pods(name):
    return TEAM.get("pods", "-l", f"gradkeel.io/job={name}", "--field-selector=status.phase=Running")["items"]


def test_two_replicas_run_apart_and_one_at_a_time_may_be_drained(jobs):
    assert sorted(pod["spec"]["nodeName"] for pod in SYSTEM.pods()) == ["node-0", "node-1"]
    wait_for(lambda: SYSTEM.get("pdb", "gradkeel-operator")["status"]["currentHealthy"] == 2, "the budget")
    assert SYSTEM.get("pdb", "gradkeel-operator")["status"]["disruptionsAllowed"] == 1


def test_the_logs_are_json_and_pods_get_the_pull_secret(jobs):
    (pod,) = running_pods("small")
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    for log, said in [
        (SYSTEM.kubectl("logs", "-l", "app.kubernetes.io/name=gradkeel", "--tail=-1"), "leading"),
        (TEAM.kubectl("logs", pod["metadata"]["name"], "-c", "gradkeel-sidecar"), "serving worker 0"),
    ]:
        assert any(json.loads(line)["message"].startswith(said) for line in log.splitlines())
        assert {json.loads(line)["level"] for line in log.splitlines()} <= {"info", "warning"}


def test_jobs_get_the_charts_defaults_as_they_are_written(jobs):
    assert TEAM.status("job")["defaults"]["spec"]["ttlSecondsAfterFinished"] == 86400
    for pod in running_pods("job"):
        assert {"name": "FROM_CHART", "value": "$(POD_NAME)"} in pod["spec"]["containers"][0]["env"]


def test_viewers_read_jobs_editors_write_them_and_the_operator_stays_in_its_namespace(jobs):
    def may(user, *request, where=TEAM):
        return where.kubectl("auth", "can-i", *request, f"--as={user}", check=False).startswith("yes")

    for role in ("view", "edit", "admin"):
        TEAM.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
        wait_for(lambda role=role: may(role, "list", "trainingjobs"), "the binding")
        assert may(role, "create", "trainingjobs") == (role != "view")
        assert not may(role, "update", "trainingjobs", "--subresource=status")
    operator = f"system:serviceaccount:{SYSTEM.name}:gradkeel-operator"
    assert may(operator, "create", "pods")
    assert not may(operator, "list", "pods", where=Namespace("default"))


def test_a_jobs_policy_admits_its_own_pods_anywhere_and_only_the_operator_and_prometheus_to_its_metrics(jobs):
    """No plugin here enforces policies, so this asks the API server whom the selectors mean."""

    def selected(kind, selector, where):
        labels = ",".join(f"{name}={value}" for name, value in selector.get("matchLabels", {}).items())
        return names(where.get(kind, "-l", labels)["items"])

    policies = {each["metadata"]["labels"]["gradkeel.io/job"]: each for each in TEAM.get("networkpolicies")["items"]}
    assert policies.keys() == {"job", "small"}
    assert policies["job"]["metadata"]["ownerReferences"][0]["name"] == "job"
    spec = policies["job"]["spec"]
    assert spec["policyTypes"] == ["Ingress"]
    assert selected("pods", spec["podSelector"], TEAM) == names(jobs.pods("job"))
    own, metrics = spec["ingress"]
    assert own == {"from": [{"podSelector": spec["podSelector"]}]}
    assert metrics["ports"] == [{"protocol": "TCP", "port": 9410}]
    operator, *others = metrics["from"]
    assert selected("namespaces", operator["namespaceSelector"], SYSTEM) == [SYSTEM.name]
    assert selected("pods", operator["podSelector"], SYSTEM) == names(SYSTEM.pods())
    assert others == yaml.safe_load((CHART / "values.yaml").read_text())["networkPolicy"]["metricsFrom"]


def scrape_job_of(monitor, discovery):
    """As the Prometheus Operator reads a PodMonitor."""

    def keep(label, pattern):
        return {"action": "keep", "source_labels": [re.sub(r"\W", "_", f"__meta_kubernetes_{label}")], "regex": pattern}

    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    where = spec.get("namespaceSelector", {"matchNames": [monitor["metadata"]["namespace"]]})
    required = [each["key"] for each in spec["selector"].get("matchExpressions", []) if each["operator"] == "Exists"]
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [{**discovery, "namespaces": {"names": where["matchNames"]}}],
        "relabel_configs": [
            keep("pod_phase", "Pending|Running"),
            *(keep(f"pod_label_{name}", value) for name, value in spec["selector"].get("matchLabels", {}).items()),
            *(keep(f"pod_labelpresent_{name}", "true") for name in required),
            keep("pod_container_port_name", endpoint["port"]),
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        ],
    }


@pytest.fixture
def server(jobs):
    """A Prometheus that scrapes both through the PodMonitors and as the manual says to follow annotations."""
    objects = yaml.safe_load_all(in_cluster("helm", "template", *RELEASE, *SETTINGS, *WITH_PROMETHEUS_OPERATOR))
    example = re.search(r"```yaml\n(scrape_configs:.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)[1]
    (annotated,) = yaml.safe_load(example)["scrape_configs"]
    promtool("--version")  # it cannot be installed from the cluster's network
    with on_the_clusters_network() as kubeconfig:
        discovery = {"role": "pod", "kubeconfig_file": kubeconfig}
        monitors = [scrape_job_of(each, discovery) for each in objects if each and each["kind"] == "PodMonitor"]
        with prometheus.running(*monitors, {**annotated, "kubernetes_sd_configs": [discovery]}) as server:
            yield server


def test_both_ways_of_scraping_feed_the_cluster_dashboard(server):
    """On a busy host a scrape may time out, and its target's series are then missing until the next one."""
    for _ in range(2):
        with contextlib.suppress(AssertionError):
            return check_cluster_dashboard(server)
        time.sleep(3)
    return check_cluster_dashboard(server)


def check_cluster_dashboard(server):
    def by(label, expression):
        return {labels.get(label): value for labels, value in server.query(expression)}

    targets = {"gradkeel-operator": 2, "gradkeel-jobs": 3, "gradkeel": 5}
    wait_for(lambda: by("job", "sum by (job) (up)") == targets, "every target")
    ranks = f'count by (job) (gradkeel_device_memory_used_bytes{{namespace="{TEAM.name}"}})'
    assert by("job", ranks) == {"gradkeel-jobs": 4, "gradkeel": 4}
    gpus = f'sum by (job) (gradkeel_operator_job_gpus{{namespace="{TEAM.name}"}})'
    assert by("job", gpus) == {"gradkeel-operator": 4, "gradkeel": 4}

    def reconciles():
        TEAM.kubectl("annotate", "--overwrite", "tj", "small", f"changed={os.urandom(4).hex()}")
        board = Dashboard("cluster", server)
        return sum(board.shows("Reconciles", "ops").values()) > 0 and board

    board = wait_for(reconciles, f"a reconcile within the last {WINDOW} seconds")
    assert (board.choices("namespace"), {"job", "small"} - set(board.choices("job"))) == ([TEAM.name], set())
    big, small = f"{TEAM.name}/job", f"{TEAM.name}/small"
    for title in ("Jobs by phase", "Jobs over time"):
        assert {phase: n for phase, n in board.shows(title, "none").items() if n} == {"Running": 2, "Failed": 1}
    assert board.shows("GPUs by job", "none") == board.shows("GPUs over time", "none") == {big: 3, small: 1}
    fullest = board.shows("Fullest GPU by job", "percentunit")
    assert fullest == {big: (256 + 80) / 16384, small: 0}  # the sidecar's context and buffer
    assert board.shows("Restarts by cause", "none") == {"RankFailed": 1}
    assert board.shows("Restarts by job", "none") == {big: 1}
    assert board.shows("Leaders", "none") == board.shows("Standing by", "none") == {"": 1}
    durations = board.shows("Reconcile duration", "s")
    assert 0 < durations["median"] <= durations["99th percentile"]
    assert board.shows("Queue depth", "none")["jobs"] <= 3
    assert board.unseen <= RESTART_PANELS
    assert Dashboard("cluster", server, job="small").shows("GPUs by job", "none") == {small: 1}
    assert Dashboard("cluster", server, namespace="default").shows("Jobs by phase", "none") == {}

    assert by("training_job", measured_by("GradkeelRestartLoop")) == {"job": 1}
    rules = in_cluster("helm", "template", *RELEASE, "--set=monitoring.alerts=true", "-s", "templates/alerts.yaml")
    assert server.query(yaml.safe_load(rules)["spec"]["groups"][0]["rules"][-1]["expr"]) == []
    for address in by("instance", "gradkeel_operator_leader"):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as response:
            promtool("check", "metrics", stdin=response.read().decode())


def test_helm_test_runs_a_job_and_waiting_for_a_failed_job_exits_1(jobs):
    assert re.search(r"TEST SUITE: +gradkeel-test", in_cluster("helm", "test", "gradkeel", "-n", SYSTEM.name))
    wait_for(lambda: "Succeeded" in [event["reason"] for event in TEAM.events("gradkeel-test")], "the event")
    output = in_cluster("sh", "-c", f"gradkeel-operator wait {TEAM.name} bad; echo exit $?")
    assert re.fullmatch(r"Failed: .*launch: perPod.*\nexit 1\n", output, re.S)


def test_uninstalling_keeps_jobs_running_and_a_new_release_takes_them_up(jobs):
    before = [pod["metadata"]["uid"] for pod in running_pods("job")]
    in_cluster("helm", "uninstall", "gradkeel", "-n", SYSTEM.name, "--wait")
    wait_for(lambda: not SYSTEM.pods(), "the operator to go")
    assert names(TEAM.get("trainingjobs")["items"]) == ["bad", "job", "small"]
    in_cluster("helm", "install", *RELEASE, "--wait")
    assert [pod["metadata"]["uid"] for pod in running_pods("job")] == before
    assert jobs.finish()["restarts"] == 1
