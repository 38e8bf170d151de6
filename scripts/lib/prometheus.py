"""Runs a real Prometheus on loopback, for the demo and the tests."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ScrapeConfig = dict[str, Any]
Sample = tuple[dict[str, str], float]  # a series' labels and value


def sidecars_in_cluster() -> ScrapeConfig:
    labels = ["__meta_kubernetes_pod_labelpresent_gradkeel_io_job", "__meta_kubernetes_pod_container_port_name"]
    keep = {"action": "keep", "source_labels": labels, "regex": "true;metrics"}
    pods = {"role": "pod", "kubeconfig_file": os.environ["KUBECONFIG"]}
    return {"kubernetes_sd_configs": [pods], "relabel_configs": [keep]}


def sidecars_at(urls: list[str], **labels: str) -> ScrapeConfig:
    return {"static_configs": [{"targets": [urllib.parse.urlsplit(url).netloc for url in urls], "labels": labels}]}


class Prometheus:
    def __init__(self, address: str) -> None:
        self._address = address
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path: str, parameters: dict[str, Any]) -> Any:
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with self._opener.open(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as refusal:
            raise OSError(f"{parameters}: {refusal.read().decode()}") from refusal

    def query(self, expression: str, at: float | None = None) -> list[Sample]:
        series = self.get("query", {"query": expression, "time": at or ""})["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    def by_rank(self, expression: str) -> dict[int, Sample]:
        return {int(labels["rank"]): (labels, value) for labels, value in self.query(expression)}

    def answers(self) -> bool:
        try:
            self.by_rank("gradkeel_device_memory_used_bytes")
        except OSError:
            return False
        return True


@contextlib.contextmanager
def running(*targets: ScrapeConfig) -> Iterator[Prometheus]:
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reservation.getsockname()[1]}"
        config, log = Path(folder, "prometheus.yml"), Path(folder, "log")
        jobs = [{"job_name": f"job-{number}", **each, "scrape_interval": "1s"} for number, each in enumerate(targets)]
        config.write_text(json.dumps({"scrape_configs": jobs}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"]
        with log.open("w") as output, subprocess.Popen(["prometheus", *flags], stderr=output) as process:
            try:
                server = Prometheus(address)
                deadline = time.monotonic() + 60
                while not server.answers():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"Prometheus did not start:\n{log.read_text()}")
                    time.sleep(0.1)
                yield server
            finally:
                process.kill()
