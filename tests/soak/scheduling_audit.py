"""Replays the API server's record of a run, and finds its faults and figures. Pure: it does no I/O.

Which pod has which GPU is read as a node would read it: from the claim's allocation, the container's limit, or
NVIDIA_VISIBLE_DEVICES. Of a job's status it uses only the outcome, and the counts that it reports.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from support.gpu_cluster import GPUS_PER_NODE, Change, Json
from support.kubelets import has_ended, job_of, size_of, training_pods

PRIORITIES = {"low": -10, "": 0, "high": 10, "patient": 20}  # "patient" never preempts
# A job that was admitted just before another came first in line makes its pods a little later, and later still if the
# operator is killed in between.
ADMISSION_SECONDS = 5

Gpu = tuple[str, int]


@dataclass
class Holding:
    """The GPUs of a pod that has a node, and has not ended."""

    job: str
    node: str
    count: int
    gpus: frozenset[Gpu]  # empty under devicePlugin
    created: float


@dataclass
class Job:
    value: Json
    number: int  # in the order of creation
    created: float
    pods: dict[str, Json] = field(default_factory=dict)
    first_trained: float | None = None
    training_gpus: int = 0

    @property
    def name(self) -> str:
        return str(self.value["metadata"]["name"])

    @property
    def workers(self) -> list[Json]:
        return list(self.value["spec"]["workers"])

    @property
    def priority_class(self) -> str:
        return str(self.value["spec"]["template"]["spec"].get("priorityClassName", ""))

    @property
    def order(self) -> tuple[int, int]:
        return -PRIORITIES[self.priority_class], self.number

    @property
    def named(self) -> set[Gpu]:
        return {(entry["node"], index) for entry in self.workers for index in entry.get("gpus", [])}

    @property
    def gpus_per_pod(self) -> int:
        """It is the same in all of a job's entries."""
        return int(self.workers[0].get("gpuCount") or len(self.workers[0]["gpus"]))

    @property
    def least_pods(self) -> int:
        return sum(entry.get("minReplicas", entry.get("replicas", 1)) for entry in self.workers)

    @property
    def gpus(self) -> int:
        return self.gpus_per_pod * sum(entry.get("replicas", 1) for entry in self.workers)

    @property
    def status(self) -> Json:
        return dict(self.value.get("status", {}))

    @property
    def wants_gpus(self) -> bool:
        has_finished = self.status.get("phase") in ("Succeeded", "Failed")
        return not has_finished and not self.value["spec"].get("suspend")


class Audit:
    def __init__(self, changes: Iterable[Change], nodes: int) -> None:
        self.nodes = nodes
        self.jobs: dict[str, Job] = {}
        self.given_twice: list[str] = []
        self.misplaced: list[str] = []
        self.passed_over: dict[str, str] = {}
        self.began = self.now = 0.0
        self.trained = self.held = 0.0  # in seconds times GPUs
        self.longest_first = 0.0  # the seconds that one job has been first in line
        self._holdings: dict[str, Holding] = {}
        self._created: dict[str, float] = {}
        self._claims: dict[str, frozenset[Gpu]] = {}
        self._first: Job | None = None
        self._first_since = 0.0
        for change in changes:
            self._advance(change.time)
            {"TrainingJob": self._job, "Pod": self._pod, "ResourceClaim": self._claim}[change.value["kind"]](change)
            self._check_line()

    def faults(self) -> list[str]:
        unfinished = [
            f"{job.name} has not succeeded: {job.status.get('phase')}: {job.status.get('message')}"
            for job in self.jobs.values()
            if job.status.get("phase") != "Succeeded" or job.first_trained is None
        ]
        return [*self.given_twice, *self.misplaced, *self.passed_over.values(), *unfinished]

    def _at(self) -> str:
        return f"at {self.now - self.began:.1f} s"

    def _advance(self, time: float) -> None:
        if not self.jobs:
            self.began = self.now = time
        seconds = max(time - self.now, 0)  # the watches of different kinds deliver at their own pace
        self.trained += seconds * sum(job.training_gpus for job in self.jobs.values())
        self.held += seconds * sum(holding.count for holding in self._holdings.values())
        self.now += seconds

    def _job(self, change: Change) -> None:
        job = self.jobs.setdefault(change.value["metadata"]["name"], Job(change.value, len(self.jobs), self.now))
        job.value = change.value

    def _claim(self, change: Change) -> None:
        results = change.value.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
        gpus = frozenset((each["pool"], int(each["device"].removeprefix("gpu-"))) for each in results)
        self._claims[change.value["metadata"]["name"]] = gpus

    def _pod(self, change: Change) -> None:
        pod, name = change.value, change.value["metadata"]["name"]
        job = self.jobs[job_of(pod)]
        if name not in job.pods:
            self._created[name] = self.now
        job.pods[name] = pod
        if change.is_removal:
            del job.pods[name]
        if change.is_removal or has_ended(pod):
            self._holdings.pop(name, None)
        elif "nodeName" in pod["spec"] and name not in self._holdings:
            self._give(name, self._holding_of(pod), job)
        job.training_gpus = job.gpus_per_pod * len(training_pods(job.pods.values(), size_of(job.value)))
        if job.training_gpus and job.first_trained is None:
            job.first_trained = self.now

    def _holding_of(self, pod: Json) -> Holding:
        node, trainer = pod["spec"]["nodeName"], pod["spec"]["containers"][0]
        claims = [*pod["spec"].get("resourceClaims", []), *pod["status"].get("resourceClaimStatuses", [])]
        gpus = {
            gpu for each in claims if "resourceClaimName" in each for gpu in self._claims[each["resourceClaimName"]]
        }
        for variable in trainer.get("env", []):
            if variable["name"] == "NVIDIA_VISIBLE_DEVICES" and variable["value"] != "void":
                gpus |= {(node, int(index)) for index in variable["value"].split(",")}
        count = len(gpus) + int(trainer.get("resources", {}).get("limits", {}).get("nvidia.com/gpu", 0))
        return Holding(job_of(pod), node, count, frozenset(gpus), self._created[pod["metadata"]["name"]])

    def _give(self, pod: str, new: Holding, job: Job) -> None:
        for other, holding in self._holdings.items():
            if shared := sorted(new.gpus & holding.gpus):
                self.given_twice.append(f"{self._at()}, pod {pod} got {shared}, which pod {other} had")
        self._holdings[pod] = new
        if (used := sum(each.count for each in self._holdings.values() if each.node == new.node)) > GPUS_PER_NODE:
            self.given_twice.append(f"{self._at()}, pod {pod} brought the GPUs in use on {new.node} to {used}")
        if new.count != job.gpus_per_pod or (job.named and not new.gpus <= job.named):
            self.misplaced.append(f"pod {pod} got {new.count} GPUs, {sorted(new.gpus)}, and not those it asked for")

    def _check_line(self) -> None:
        """The first in line must fit beside the later jobs that have got pods while it has been first."""
        placed = Counter(holding.job for holding in self._holdings.values())
        waiting = (job for name, job in self.jobs.items() if job.wants_gpus and placed[name] < job.least_pods)
        first = min(waiting, key=lambda job: job.order, default=None)
        if first is not self._first:
            self._first, self._first_since = first, self.now
        if first is None:
            return
        self.longest_first = max(self.longest_first, self.now - self._first_since)
        later = [
            holding
            for holding in self._holdings.values()
            if self.jobs[holding.job].order > first.order and holding.created > self._first_since + ADMISSION_SECONDS
        ]
        if later and not self._fits(first, later):
            names = ", ".join(sorted({holding.job for holding in later}))
            self.passed_over.setdefault(first.name, f"{self._at()}, {first.name} was passed over for {names}")

    def _fits(self, job: Job, holdings: list[Holding]) -> bool:
        if job.named:
            return not any(job.named & holding.gpus for holding in holdings)
        used: dict[str, int] = defaultdict(int)
        for holding in holdings:
            used[holding.node] += holding.count
        free = [GPUS_PER_NODE - count for count in used.values()] + [GPUS_PER_NODE] * (self.nodes - len(used))
        return sum(count // job.gpus_per_pod for count in free) >= job.least_pods
