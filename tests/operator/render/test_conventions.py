"""What a cluster's other programs find in a pod. Istio, the autoscalers and OpenShift do not run here: the
functions below apply their documented rules to the rendered pods."""

import json

import pytest

from support.chart import render
from support.jobs import gradkeel, job, write

GPU_TAINT = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
ISTIO = "traffic.sidecar.istio.io/"
MARKS = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


def pods(document, *flags, annotations=None):
    document["spec"]["template"]["metadata"] = {"annotations": annotations or {}}
    result = gradkeel("render", "-", "--output=json", *flags, stdin=json.dumps(document))
    assert result.returncode == 0, result.stderr
    return [each for each in json.loads(result.stdout)["items"] if each["kind"] == "Pod"]


def mixed(allocation, **pod):
    gpus = {"node": "a", "gpus": [0]} if allocation == "direct" else {"gpuCount": 1}
    return job(["true"], workers=[gpus, {"cpuRanks": 1}], pod=pod)


@pytest.mark.parametrize("allocation", ["dra", "devicePlugin", "direct"])
def test_only_gpu_pods_tolerate_the_gpu_taint_and_only_under_direct_get_the_runtime_class(allocation, tmp_path):
    values = write(tmp_path, {"gpuAllocation": allocation, "directRuntimeClass": "nvidia-legacy"})
    own = {"key": "team", "operator": "Exists"}
    gpu, cpu = (pod["spec"] for pod in pods(mixed(allocation, tolerations=[own]), "--values", values))
    assert (gpu["tolerations"], cpu["tolerations"]) == ([own, GPU_TAINT], [own])
    assert gpu.get("runtimeClassName") == ("nvidia-legacy" if allocation == "direct" else None)
    assert "runtimeClassName" not in cpu
    own = {"tolerations": [{"operator": "Exists"}], "runtimeClassName": "mine"}
    assert pods(mixed(allocation, **own), "--values", values)[0]["spec"].items() >= own.items()


def test_pods_are_marked_against_consolidation_unless_the_template_says_otherwise():
    pod = pods(job(["true"]))[0]
    assert pod["metadata"]["annotations"].items() >= MARKS.items()
    # The cluster autoscaler takes a failed pod for ended only under this policy.
    assert pod["spec"]["restartPolicy"] == "Never"
    own = dict(zip(MARKS, ["false", "true"], strict=True))
    assert pods(job(["true"]), annotations=own)[0]["metadata"]["annotations"].items() >= own.items()


def listed(pod, name, default=""):
    return pod["metadata"]["annotations"].get(ISTIO + name, default).replace(" ", "").split(",")


def proxy_takes_inbound(pod, port):
    included = listed(pod, "includeInboundPorts", "*")
    return str(port) not in listed(pod, "excludeInboundPorts") if included == ["*"] else str(port) in included


def test_under_istio_only_the_templates_own_ports_go_through_the_proxy():
    ports = [{"containerPort": 6006}, {"containerPort": 23456}, {"containerPort": 7000}]
    document = job(["true"], trainer={"ports": ports}, masterPort=23456)
    own = {ISTIO + "excludeInboundPorts": "7000", ISTIO + "excludeOutboundPorts": "5432, 9411"}
    pod = pods(document, annotations=own)[0]
    nccls = 41873
    assert [port for port in (6006, 7000, 9410, 9411, 23456, nccls) if proxy_takes_inbound(pod, port)] == [6006]
    assert listed(pod, "excludeOutboundPorts") == ["5432", "9411", "23456"]
    assert pod["metadata"]["annotations"]["sidecar.istio.io/nativeSidecar"] == "true"
    assert not proxy_takes_inbound(pods(job(["true"]))[0], nccls)
    pod = pods(document, annotations={ISTIO + "includeInboundPorts": "*"})[0]
    assert [port for port in (9410, 9411, 23456, nccls) if proxy_takes_inbound(pod, port)] == [nccls]


def test_under_istio_the_operator_is_scraped_and_polls_without_the_proxy_and_the_test_pod_has_none():
    objects = render()
    operator = objects["Deployment", "gk-operator"]["spec"]["template"]
    assert not proxy_takes_inbound(operator, 8080)
    assert listed(operator, "excludeOutboundPorts") == ["9410"]
    assert objects["Pod", "gk-test"]["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


def fixed_ids(spec):
    """OpenShift's restricted-v2 refuses any that is outside the namespace's range."""
    parts = [spec, *spec.get("initContainers", []), *spec["containers"]]
    return [
        part.get("securityContext", {}).get(name) for part in parts for name in ("runAsUser", "runAsGroup", "fsGroup")
    ]


def test_nothing_fixes_a_user_id_so_that_openshift_can_assign_one():
    objects = render()
    operator = objects["Deployment", "gk-operator"]["spec"]["template"]
    for pod in [operator, objects["Pod", "gk-test"], *pods(objects["TrainingJob", "gk-test"]), *pods(mixed("dra"))]:
        assert set(fixed_ids(pod["spec"])) == {None}


def test_the_install_container_gets_the_sidecars_user_but_not_its_privileges():
    user = {"runAsUser": 1000680000, "runAsGroup": 0}
    sidecar = {"securityContext": {**user, "capabilities": {"add": ["IPC_LOCK"]}}}
    install, _ = pods(job(["true"], sidecar=sidecar))[0]["spec"]["initContainers"]
    assert install["securityContext"].items() >= {**user, "capabilities": {"drop": ["ALL"]}}.items()
