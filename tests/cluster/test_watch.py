"""A program that calls NCCL itself, unchanged, on simulated GPUs of two nodes. All its jobs are started at once."""

import json
import re

import pytest

from support.cluster import Namespace
from support.jobs import job, wait_for
from support.nccl_program_job import PROGRAM, counts_in
from support.nccl_program_steps import (
    FINISH,
    MISMATCHES,
    SYNC,
    call,
    check_disagreement,
    described,
    expected_counts,
    group,
    on,
    repeat,
    split,
    step,
    transfer,
    world,
)

FIRST, SECOND = call("allreduce", 10), call("allreduce", 20)
START = [world(3), FIRST, SYNC]
NEVER = step("pause", until="never")
CORRECT = [
    *START,
    repeat(100, call("allreduce", 1000, "float32")),
    split(pair=[2, 0]),
    group(call("broadcast", 11, "int64", root=2), call("reduce_scatter", 50), *transfer(0, 1, 123, "uint8")),
    call("allgather", 100, "float16", "pair"),
    call("reduce", 300, "float64", "pair", root=0),
    SYNC,
    on([1], step("load_batch", until="go")),
    SECOND,
    *FINISH,
]
# By the job's name: its plan, and more fields of its spec.
JOBS = {
    "correct": (CORRECT, {"sidecar": {"env": [{"name": "GRADKEEL_LATE_SECONDS", "value": "5"}]}}),
    "skipped": ([*START, on([1], step("load_batch", until="never")), SECOND, SYNC], {"hangTimeoutSeconds": 10}),
    "frozen": ([*START, on([1], step("kill", name="SIGSTOP")), SECOND, SYNC], {"hangTimeoutSeconds": 10}),
    **{
        f"wrong-{name}": ([*START, on([0, 2], usual), on([1], other), NEVER], {})
        for name, (usual, other) in MISMATCHES.items()
    },
}


def document(number, name, folder):
    """Rank 1 is in the second worker. Jobs take turns in the node that has it, and in their mode."""
    paths = {"program": PROGRAM.parent, "plans": folder}
    nodes = ["node-0", "node-1"] if number % 2 else ["node-1", "node-0"]
    return job(
        ["python", f"/program/{PROGRAM.name}", f"/plans/{name}.json"],
        name=name,
        workers=[{"node": nodes[0], "gpuCount": 1}, {"node": nodes[1], "gpuCount": 2}],
        aggregation={"mode": ["sidecar", "none"][number // 2 % 2]},
        trainer={"volumeMounts": [{"name": key, "mountPath": f"/{key}", "readOnly": True} for key in paths]},
        pod={
            "volumes": [{"name": key, "hostPath": {"path": str(path)}} for key, path in paths.items()],
            "terminationGracePeriodSeconds": 2,
        },
        **JOBS[name][1],
    )


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    for name, (plan, _) in JOBS.items():
        (folder / f"{name}.json").write_text(json.dumps(plan))
    return folder


@pytest.fixture(scope="module")
def jobs(cluster, plans):
    space = Namespace("watch")
    space.create()
    space.apply({"apiVersion": "v1", "kind": "List", "items": [document(*each, plans) for each in enumerate(JOBS)]})
    yield space
    print(space.kubectl("get", "trainingjobs,pods,events", "-o", "wide"))  # shown if a test has failed
    space.kubectl("delete", "trainingjobs,pods", "--all")  # the next test may need these GPUs
    space.kubectl("delete", "namespace", space.name, "--wait=false")


@pytest.mark.slow  # tests/trainer/nccl_plugin has the warning and the counts, and tests/operator the event
def test_a_late_rank_gets_an_event_and_the_job_goes_on_and_is_counted_exactly(jobs, plans):
    def late_in_second_call():
        pattern = rf"rank [02] has waited 5 s in {described(SECOND)} for rank 1\b"
        return [text for reason, text in jobs.warnings("correct") if reason == "RankLate" and re.match(pattern, text)]

    def counts():
        pods = [each["metadata"]["name"] for each in jobs.get("pods", "-l", "gradkeel.io/job=correct")["items"]]
        paths = (f"/api/v1/namespaces/{jobs.name}/pods/{pod}:9410/proxy/metrics" for pod in pods)
        return counts_in("".join(jobs.kubectl("get", "--raw", path) for path in paths))

    assert " in load_batch" in wait_for(late_in_second_call, "the event RankLate")[0]
    (plans / "go").touch()
    expected = expected_counts([CORRECT], 3)
    wait_for(lambda: all(counts().get((rank, "allreduce"), (0, 0))[0] >= 102 for rank in range(3)), "the last call")
    assert counts() == expected
    assert expected[0, "allreduce"] == (102, 400_120)
    (plans / "finish").touch()
    jobs.wait("Succeeded", "correct")


@pytest.mark.parametrize("wrong", MISMATCHES)
def test_a_mismatch_is_in_the_status(jobs, wrong):
    usual, other = MISMATCHES[wrong]
    message = jobs.wait("Failed", f"wrong-{wrong}")["message"]
    check_disagreement(message, ([0, 2], usual), ([1], other))


@pytest.mark.parametrize(
    ("name", "state"), [("skipped", "is running, but has not made the call.* in load_batch"), ("frozen", "is frozen")]
)
def test_a_rank_that_never_calls_is_in_the_status(jobs, name, state):
    status = jobs.wait("Failed", name)
    assert status["lastFailure"]["reason"] == "Hang"
    assert re.search(f"{described(SECOND)} timed out after 10 s waiting for rank 1\n", status["message"])
    assert re.search(rf"Rank 1 \(node node-[01], [^)]+\) {state}", status["message"], re.S)
