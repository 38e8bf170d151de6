"""Exact GPUs under DRA, with the real scheduler and kubelets, and eight simulated GPUs on each node."""

import json
import re

import pytest
from gpu_jobs import (
    GpuJobs,
    changed,
    gpus,
    places,
    places_of,
    records,
    records_since,
    restart_operator,
    uuids,
)

from support.cluster import GPU_ALL_REDUCE, Namespace
from support.jobs import job, shell, wait_for

PCI = "resource.kubernetes.io/pciBusID"
SLICE = ("resourceslice", "node-0-gpu.nvidia.com")


def test_three_and_four_named_gpus_reduce_through_nccl_and_no_other_is_touched(gpu_jobs, namespace):
    before = records()
    named = {"node-0": [0, 1, 2], "node-1": [2, 3, 6, 7]}
    gpu_jobs.apply([{"node": node, "gpus": indices} for node, indices in named.items()], GPU_ALL_REDUCE)
    expected = [place for node, indices in named.items() for place in places_of(node, *indices)]
    assert places(gpu_jobs.running()) == expected
    assert gpu_jobs.claimed() == [
        {(node, f"gpu-{gpu.minor}") for gpu in gpus(node, *indices)} for node, indices in named.items()
    ]
    described = namespace.kubectl("describe", "tj", "job")
    assert re.search(rf"Gpu: +7\s+Node: +node-1\s+Pod: +\S+\s+Rank: +6\s+Uuid: +{expected[6][2]}", described)

    assert gpu_jobs.finish()["worldSize"] == 7
    wanted = [uuid for _, _, uuid in expected]
    assert gpu_jobs.output() == [f"sum 7 14 on {uuid}" for uuid in wanted]
    communicators = records_since(before, "communicator")
    assert {(int(each["nccl_rank"]), each["gpu"], each["nranks"], each["program"]) for each in communicators} == {
        (rank, uuid, "7", "gradkeel-sidecar") for rank, uuid in enumerate(wanted)
    }
    contexts = records_since(before, "context")
    assert {each["gpu"] for each in contexts} == set(wanted)
    assert all(each["gpu"] == wanted[int(each["rank"])] for each in contexts if each["program"] != "gradkeel-sidecar")
    assert records_since(before, "misuse") + records_since(before, "peer_access") == []
    wait_for(lambda: not gpu_jobs.claimed(), "the claims to be released")


def test_ranks_follow_the_order_written_and_a_count_takes_what_is_left(gpu_jobs, namespace):
    before = records()
    helper = {"name": "helper", "image": "gradkeel-example:dev", "command": shell("env")}
    gpu_jobs.apply(
        [{"node": "node-0", "gpuCount": 2}, {"node": "node-0", "gpus": [7, 6]}, {"gpus": uuids("node-1", 5, 1)}],
        "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES",
        others=[helper],
        gpuVisibility="own",
        aggregation={"mode": "none"},
    )
    gpu_jobs.running()
    found = places(gpu_jobs.finish())
    counted = sorted({index for _, index, _ in found[:2]} - {6, 7})
    assert found == places_of("node-0", *counted, 7, 6) + places_of("node-1", 5, 1)
    assert gpu_jobs.output() == [f"0 {uuid}" for _, _, uuid in found]
    assert "NVIDIA_VISIBLE_DEVICES=void" in namespace.logs(0, "helper")
    assert "GPU_SIM" not in namespace.logs(0, "helper")
    assert records_since(before, "context") == []


def test_a_job_waits_for_taken_gpus_and_keeps_its_cards_across_a_restart(gpu_jobs, namespace, tmp_path):
    def swap_addresses(spec):
        by_uuid = {device["attributes"]["uuid"]["string"]: device["attributes"] for device in spec["devices"]}
        one, other = (by_uuid[uuid] for uuid in uuids("node-0", 1, 5))
        one[PCI], other[PCI] = other[PCI], one[PCI]

    gpu_jobs.apply([{"node": "node-0", "gpus": [2, 3]}], name="first")
    gpu_jobs.running("first")
    gpu_jobs.apply([{"node": "node-0", "gpus": [3, 1]}], "echo $CUDA_VISIBLE_DEVICES")
    gpu_jobs.waiting("waiting for GPUs: GPU 3 of node-0 is held by job first")
    gpu_jobs.apply([{"node": "node-0", "gpuCount": 7}], name="many")
    gpu_jobs.waiting("GPUs 2, 3 of node-0 are held by job first", "many")
    namespace.kubectl("delete", "tj", "many")

    with changed(*SLICE, swap_addresses):
        restart_operator()
        foreign = GpuJobs(Namespace("default"), tmp_path)
        foreign.apply([{"gpus": uuids("node-0", 2)}], name="foreign")
        try:
            assert "first" not in foreign.waiting("held by a job in another namespace", "foreign")["message"]
        finally:
            foreign.namespace.kubectl("delete", "tj", "foreign")
        assert gpu_jobs.pods("job") == []
        gpu_jobs.finish("first")
        assert places(gpu_jobs.finish()) == places_of("node-0", 3, 1)
    assert gpu_jobs.output() == [",".join(uuids("node-0", 3, 1))] * 2


def test_bad_gpus_get_their_cause_and_what_is_available(gpu_jobs, namespace):
    (uuid,) = uuids("node-0", 2)
    cases = {
        "too-high": ([{"node": "node-1", "gpus": [8]}], "spec.workers[0].gpus: node-1 has GPUs 0-7, not 8"),
        "no-uuid": ([{"gpus": ["GPU-0000"]}], f"{uuid} (index 2) on node-0"),
        "no-node": ([{"node": "node-9", "gpus": [0]}], "there is no node node-9; the nodes are node-0, node-1"),
        "twice": ([{"node": "node-0", "gpus": [2, 2]}], "named twice"),
        "two-ways": ([{"node": "node-0", "gpus": [2]}, {"gpus": [uuid]}], "named twice"),
        "too-many": ([{"node": "node-0", "gpuCount": 9}], "asks for 9 GPUs on node-0, which has 8"),
        "own-means": ([{"gpuCount": 1, "resources": {"limits": {"nvidia.com/gpu": 1}}}], "remove it"),
    }
    for name, (workers, _) in cases.items():
        gpu_jobs.apply(workers, name=name)
    for name, (_, message) in cases.items():
        assert message in namespace.wait("Failed", name)["message"]
    assert namespace.get("pods,resourceclaims")["items"] == []
    assert "add the node" in namespace.apply(job(["true"], workers=[{"gpus": [0]}]), check=False)
    gpu_jobs.apply([{"gpuCount": 9}])
    gpu_jobs.waiting("no node has 9 GPUs: node-0 has 8, node-1 has 8")


def test_without_pci_addresses_an_index_is_refused_and_a_count_still_learns_its_uuids(gpu_jobs, namespace):
    with changed(*SLICE, lambda spec: [device["attributes"].pop(PCI) for device in spec["devices"]]):
        gpu_jobs.apply([{"node": "node-0", "gpus": [0]}], name="by-index")
        message = namespace.wait("Failed", "by-index")["message"]
        assert "no PCI address" in message
        assert all(uuid in message for uuid in uuids("node-0", *range(8)))
        gpu_jobs.apply([{"node": "node-0", "gpuCount": 3}], "echo $CUDA_VISIBLE_DEVICES", gpuVisibility="own")
        gpu_jobs.running()
        assert [uuid for _, _, uuid in places(gpu_jobs.finish())] == gpu_jobs.output()


@pytest.mark.slow  # test_operator.py upgrades the chart beside a running job
def test_a_job_from_before_the_gpu_and_lifecycle_fields_survives_the_upgrade(namespace):
    def remove_gpu_fields(crd):
        schema = crd["versions"][0]["schema"]["openAPIV3Schema"]
        del schema["x-kubernetes-validations"]  # these rules name the fields too
        spec = schema["properties"]["spec"]
        oldest = ("workers", "template", "sidecar", "launch", "masterPort")
        spec["properties"] = {name: spec["properties"][name] for name in oldest}
        spec["x-kubernetes-validations"] = [{"rule": "self == oldSelf"}]

    def knows_gpu_fields():
        probe = json.dumps(job(["true"], name="probe", gpuVisibility="own"))
        answer = namespace.kubectl("create", "--dry-run=server", "--validate=false", "-o=json", "-f", "-", stdin=probe)
        return "gpuVisibility" in json.loads(answer)["spec"]

    document = job(["true"], [1], pod={"serviceAccountName": "late"})
    del document["spec"]["backoffLimit"]
    with changed("crd", "trainingjobs.gradkeel.io", remove_gpu_fields):
        wait_for(lambda: not knows_gpu_fields(), "the old schema")
        namespace.apply(document)
    wait_for(knows_gpu_fields, "the new schema")
    namespace.apply(document)
    namespace.kubectl("label", "tj", "job", "team=a")
    namespace.kubectl("patch", "tj", "job", "--type=merge", "-p", '{"spec": {"activeDeadlineSeconds": 600}}')
    namespace.kubectl("create", "serviceaccount", "late")
    namespace.wait("Succeeded")


def test_the_sidecar_joins_a_trainer_with_rdma_and_elsewhere_takes_nccls_variables_from_env_from(gpu_jobs, namespace):
    def offer_rdma(amount):
        patch = json.dumps({"status": {"capacity": {"rdma/ib": amount}, "allocatable": {"rdma/ib": amount}}})
        namespace.kubectl("patch", "node", "node-1", "--subresource=status", "--type=merge", "-p", patch)

    values = ("NCCL_P2P_DISABLE=1", "NCCL_DEBUG=INFO", "GRADKEEL_LOG_LEVEL=error")
    namespace.kubectl("create", "configmap", "nccl", *(f"--from-literal={each}" for each in values))
    trainer = {"envFrom": [{"configMapRef": {"name": "nccl"}}]}
    workers = [{"node": node, "gpus": [0, 1]} for node in ("node-0", "node-1")]
    workers[1]["resources"] = {"limits": {"rdma/ib": "1"}}
    offer_rdma("1")
    try:
        gpu_jobs.apply(workers, GPU_ALL_REDUCE, trainer=trainer)
        gpu_jobs.running()
        gpu_jobs.finish()
    finally:
        offer_rdma(None)
    own = namespace.logs(0, "gradkeel-sidecar")
    assert "NCCL INFO Using network" in own
    assert "NCCL joins rank 0 to rank 1 by SHM" in own, "the trainer's log level must not apply"
    assert re.search(r"NCCL INFO Channel .* 2\[\d\] -> 3\[\d\] via SHM", namespace.logs(1))
