"""The order of GPU jobs, on two nodes with eight simulated GPUs each."""

import pytest

from support.cluster import SYSTEM
from support.jobs import wait_for

OVER_HALF_OF_EACH_NODE = [{"gpuCount": 5, "replicas": 2}]
LIGHT = {"aggregation": {"mode": "none"}}


@pytest.mark.slow  # tests/operator/admission shows the same with a real scheduler
def test_a_sweep_runs_one_job_after_another_and_an_urgent_job_preempts_a_whole_one(gpu_jobs, namespace):
    def position(name):
        return namespace.status(name).get("queue", {}).get("position")

    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    SYSTEM.apply({**kind, "metadata": {"name": "deadline"}, "value": 1000})
    try:
        gpu_jobs.apply(OVER_HALF_OF_EACH_NODE, name="trial-b", **LIGHT)
        gpu_jobs.apply(OVER_HALF_OF_EACH_NODE, name="trial-a", **LIGHT)
        gpu_jobs.apply([{"gpuCount": 1}], name="typo", pod={"priorityClassName": "dedline"})
        namespace.wait("Running", "trial-b")
        gpu_jobs.waiting("held by job trial-b", "trial-a")
        gpu_jobs.waiting("there is no PriorityClass dedline", "typo")

        gpu_jobs.apply([{"gpuCount": 4}], name="paper", pod={"priorityClassName": "deadline"}, **LIGHT)
        namespace.wait("Running", "paper")
        assert "preempted by job paper" in namespace.warning("Preempted", "trial-b")
        wait_for(lambda: [position("trial-b"), position("trial-a")] == [1, 2], "the places in line")
        gpu_jobs.finish("paper")
        namespace.wait("Running", "trial-b")
        assert gpu_jobs.pods("trial-a") == []
        status = gpu_jobs.finish("trial-b")
        assert (status["failures"], status["restarts"], status["queue"]["preemptions"]) == (0, 0, 1)
        assert gpu_jobs.finish("trial-a")["attempt"] == 0
    finally:
        SYSTEM.kubectl("delete", "priorityclass", "deadline")
