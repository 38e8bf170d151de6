"""A namespace with an operator of its own on a real API server. There are no kubelets, so tests write pods' status."""

import json
import subprocess
import uuid

from support.api_server import jobs_in, pods_in
from support.jobs import TIMEOUT, wait_for


class Team:
    def __init__(self, api):
        self.api, self.name = api, api.add_namespace(f"team-{uuid.uuid4().hex[:8]}")
        self.kubeconfig = api.kubeconfig(self.name)

    def operator(self, *flags):
        return self.api.operator(self.name, f"--watch-namespace={self.name}", *flags)

    def kubectl(self, *arguments, document=None):
        cache = f"--cache-dir={self.api.folder}/kubectl"
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", cache, *map(str, arguments)]
        return subprocess.run(command, input=json.dumps(document), capture_output=True, text=True, timeout=TIMEOUT)

    def path(self, name="job"):
        return f"{jobs_in(self.name)}/{name}"

    def create(self, document):
        return self.api("POST", jobs_in(self.name), document)

    def edit(self, name="job", **spec):
        return self.api("PATCH", self.path(name), {"spec": spec})

    def get(self, name="job"):
        return self.api("GET", self.path(name))

    def wait(self, name="job", saying="", **fields):
        """The job's status, once it is about the latest spec and has these fields and this text in its message."""

        def check():
            stored = self.get(name)
            status = stored["status"]
            wanted = fields | {"observedGeneration": stored["metadata"]["generation"]}
            return status.items() >= wanted.items() and saying in status.get("message", "") and status

        return wait_for(check, f"{name} to have {fields} and to say {saying!r}")

    def pods(self, count, attempt=0, name="job"):
        """Waits for that many."""
        path = f"{pods_in(self.name)}?labelSelector=gradkeel.io/attempt={attempt},gradkeel.io/job={name}"
        return wait_for(lambda: len(found := self.api("GET", path)["items"]) == count and found, f"{count} pods")

    def pod_path(self, pod):
        return f"{pods_in(self.name)}/{pod['metadata']['name']}"

    def report(self, pod, message="", **containers):
        """Plays the kubelet. Each container has its exit code, or None while it runs."""
        codes = list(containers.values())
        states = [
            {"running": {}} if code is None else {"terminated": {"exitCode": code, "message": message}}
            for code in codes
        ]
        status = {
            "phase": "Running" if None in codes else "Failed" if any(codes) else "Succeeded",
            "containerStatuses": [
                {"name": name, "state": state} for name, state in zip(containers, states, strict=True)
            ],
        }
        self.api("PATCH", f"{self.pod_path(pod)}/status", {"status": status})

    def event(self, reason):
        """Waits for its message."""
        path = f"/api/v1/namespaces/{self.name}/events?fieldSelector=reason={reason}"
        return wait_for(lambda: self.api("GET", path)["items"], f"the event {reason}")[0]["message"]
