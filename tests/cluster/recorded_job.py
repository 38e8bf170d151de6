"""A job of recorded_rank.py ranks on the private cluster. By default it restarts in place.

What its ranks record is the truth, and its status is checked against that.
"""

import json

from support.jobs import job, wait_for
from support.rank_records import RANK_PROGRAM, RankRecords, process_of


def one_pod_for_each_node(name="job", first="node-0"):
    """Fields of a pod's spec. While both nodes are free, a pod goes to `first`."""
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"gradkeel.io/job": name}}}
    preference = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [first]}]}
    return {
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]},
            "nodeAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]
            },
        }
    }


class RecordedJob:
    def __init__(self, namespace, folder, workers, name, command=None, pod=None, records=RankRecords, **spec):
        self.namespace, self.name = namespace, name
        self.records = records(folder, self._check_not_failed)
        self.steps = []  # by rank, a record of the attempt that was last seen to train
        paths = {"support": RANK_PROGRAM.parent, "shared": folder}
        mounts = [{"name": key, "mountPath": f"/{key}", "readOnly": key == "support"} for key in paths]
        volumes = [{"name": key, "hostPath": {"path": str(path)}} for key, path in paths.items()]
        namespace.apply(
            job(
                command or ["python", f"/support/{RANK_PROGRAM.name}", "/shared"],
                name=name,
                workers=workers,
                trainer={"volumeMounts": mounts},
                pod={"volumes": volumes, **(pod or {})},
                **{"restartStrategy": "InPlace", **spec},
            )
        )

    def _check_not_failed(self):
        status = self.status()
        assert status.get("phase") != "Failed", status["message"]

    def status(self):
        return self.namespace.status(self.name)

    @property
    def attempt(self):
        return self.steps[0].attempt if self.steps else -1

    @property
    def members(self):
        """The pods of that attempt, in the order of their ranks."""
        return list(dict.fromkeys(each.pod for each in self.steps))

    def await_ranks(self, size=None):
        """Waits until a later attempt trains, and asks Kubernetes only whether the job has failed."""
        self.steps = self.records.await_training(self.attempt, size)

    def await_status(self):
        """Returns the status once it says what the ranks do."""
        expected = ("Running", self.attempt, len(self.steps), [each.pod for each in self.steps])

        def check():
            assert self.records.attempts()[-1] == self.attempt, f"attempt {self.attempt} has ended"
            status = self.status()
            assert status.get("phase") != "Failed", status["message"]
            pods = [each["pod"] for each in status.get("ranks", [])]
            return (status.get("phase"), status.get("attempt"), status.get("worldSize"), pods) == expected and status

        return wait_for(check, f"the status to say {expected}")

    def await_training(self, size=None):
        self.await_ranks(size)
        return self.await_status()

    def await_end(self):
        status = wait_for(lambda: (now := self.status())["phase"] in ("Succeeded", "Failed") and now, "the job's end")
        wait_for(lambda: all(each["status"]["phase"] != "Running" for each in self.pods().values()), "its pods to end")
        return status

    def pods(self):
        return {each["metadata"]["name"]: each for each in self.namespace.pods(self.name)}

    def identities(self):
        """For each member, its pod's UID and the ids of its containers, which change if any of them is restarted."""
        pods = self.pods()
        return [
            (
                pod["metadata"]["uid"],
                [each["containerID"] for each in status["initContainerStatuses"] + status["containerStatuses"]],
            )
            for pod, status in ((pods[name], pods[name]["status"]) for name in self.members)
        ]

    def kill(self, rank):
        process_of(self.steps[rank]).kill()

    def inject(self, rank, fault):
        self.records.inject(self.attempt, rank, fault)

    def delete(self, pod):
        self.namespace.kubectl("delete", "pod", pod, "--wait=false")

    def set(self, path, value, **options):
        """Changes the field at a path under `spec`."""
        patch = json.dumps([{"op": "add", "path": f"/spec/{path}", "value": value}])
        return self.namespace.kubectl("patch", "tj", self.name, "--type=json", "-p", patch, **options)

    def ranks_that_saved(self):
        """Those that got SIGTERM, and then finished one more step together."""
        return sorted(self.records.of(self.attempt, "saved"))


def counts(status):
    assert status["restarts"] == sum(status.get("restartsByCause", {}).values())
    return status["failures"], status.get("restartsByCause", {})
