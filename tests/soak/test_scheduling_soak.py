"""A short run of the random GPU jobs, and proof that its audit can fail."""

import pytest
from scheduling_audit import ADMISSION_SECONDS, Audit
from scheduling_soak import Settings, random_steps, run

from support.gpu_cluster import ALLOCATIONS, Change
from support.jobs import TIMEOUT, job


def test_twenty_random_jobs_all_finish_in_a_fair_order(tmp_path):
    settings = Settings("dra", jobs=20, nodes=6, start_timeout=TIMEOUT)
    assert {step.action for step in random_steps(settings)} == {"submit", "suspend", "resume", "kill"}
    audit = Audit(run(settings, tmp_path), settings.nodes)
    assert len(audit.jobs) == 20
    assert audit.faults() == []


def test_a_seed_gives_the_same_steps_under_every_allocation():
    runs = [random_steps(Settings(allocation)) for allocation in ALLOCATIONS]
    assert len({tuple((step.time, step.action, step.work) for step in steps) for steps in runs}) == 1
    assert random_steps(Settings("dra", seed=2)) != runs[0]


class Record:
    """Changes on a cluster of one node, in which each job has one pod."""

    def __init__(self, allocation):
        self.allocation, self.changes, self.jobs = allocation, [], {}

    def add(self, time, kind, name, **parts):
        metadata = {"name": name, "labels": {"gradkeel.io/job": name, "gradkeel.io/attempt": "0"}}
        self.changes.append(Change(len(self.changes), time, {**parts, "kind": kind, "metadata": metadata}))

    def submit(self, time, name, gpus, priority=""):
        worker = {"node": "n", "gpus": gpus} if self.allocation == "direct" else {"gpuCount": len(gpus)}
        self.jobs[name] = job(["train"], workers=[worker], pod={"priorityClassName": priority})["spec"], gpus
        self.add(time, "TrainingJob", name, spec=self.jobs[name][0])

    def pod(self, time, name, phase="Running", gpus=None):
        gpus, trainer = gpus or self.jobs[name][1], {}
        spec = {"nodeName": "n", "containers": [trainer]}
        if self.allocation == "dra":
            results = [{"pool": "n", "device": f"gpu-{index}"} for index in gpus]
            self.add(time, "ResourceClaim", name, status={"allocation": {"devices": {"results": results}}})
            spec["resourceClaims"] = [{"resourceClaimName": name}]
        elif self.allocation == "direct":
            trainer["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": ",".join(map(str, gpus))}]
        else:
            trainer["resources"] = {"limits": {"nvidia.com/gpu": str(len(gpus))}}
        self.add(time, "Pod", name, spec=spec, status={"phase": phase})

    def end(self, time, name):
        self.pod(time, name, "Succeeded")
        self.add(time, "TrainingJob", name, spec=self.jobs[name][0], status={"phase": "Succeeded"})

    def audit(self):
        return Audit(self.changes, nodes=1)


@pytest.fixture(params=ALLOCATIONS)
def record(request):
    return Record(request.param)


def test_the_audit_measures_jobs_that_take_turns(record):
    record.submit(0, "a", [0, 1, 2, 3])
    record.submit(0, "b", list(range(8)))
    record.pod(1, "a", "Pending")
    record.pod(2, "a")
    record.end(5, "a")
    record.pod(6, "b")
    assert record.audit().faults() == ["b has not succeeded: None: None"]
    record.end(8, "b")
    audit = record.audit()
    assert (audit.faults(), audit.trained, audit.held) == ([], 4 * 3 + 8 * 2, 4 * 4 + 8 * 2)
    assert [job.first_trained for job in audit.jobs.values()] == [2, 6]


def test_the_audit_finds_a_gpu_that_two_pods_have(record):
    for name, gpus in (("a", [0, 1, 2, 3, 4]), ("b", [4, 5, 6, 7])):
        record.submit(0, name, gpus)
        record.pod(0, name)
    found = record.audit().given_twice
    assert found[-1] == "at 0.0 s, pod b brought the GPUs in use on n to 9"
    assert record.allocation == "devicePlugin" or found[0] == "at 0.0 s, pod b got [('n', 4)], which pod a had"


def test_the_audit_finds_a_pod_with_other_gpus_than_it_named():
    record = Record("direct")
    record.submit(0, "a", [0])
    record.pod(0, "a", gpus=[1])
    assert record.audit().misplaced == ["pod a got 1 GPUs, [('n', 1)], and not those it asked for"]


@pytest.mark.parametrize(
    ("needed", "priority", "is_passed_over"), [(8, "", True), (7, "", False), (8, "high", False), (8, "low", True)]
)
def test_the_audit_lets_a_later_job_pass_only_with_gpus_that_the_first_does_not_need(
    record, needed, priority, is_passed_over
):
    record.submit(0, "running", [0, 1])
    record.pod(0, "running")
    record.submit(0, "large", list(range(needed)))
    record.submit(1, "small", [7], priority)
    record.submit(1, "last", [0])
    record.pod(ADMISSION_SECONDS + 2, "small")
    assert list(record.audit().passed_over) == ["large"] * is_passed_over
