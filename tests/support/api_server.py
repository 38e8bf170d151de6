"""A real etcd and API server on loopback, with no kubelet or controller, and the operator as a plain process."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess
import threading
import urllib.request

import yaml

from support.jobs import ROOT, TIMEOUT, wait_for, write
from support.scripted_api import make_certificate

TOKEN = "admin"
USER = "researcher"  # a name and its token. With --authorization-mode=RBAC it has only the rights that a test gives it
CRD = ROOT / "crds/trainingjobs.yaml"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def jobs_in(namespace):
    return f"/apis/gradkeel.io/v1alpha1/namespaces/{namespace}/trainingjobs"


def pods_in(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"


@contextlib.contextmanager
def process(command, log):
    with log.open("a") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as child:
        try:
            yield child
        finally:
            child.kill()


class ApiServer:
    def __init__(self, folder, port, certificate, etcd_port=None):
        self.folder, self.port, self.certificate, self.etcd_port = folder, port, certificate, etcd_port
        self.tls = ssl.create_default_context(cafile=certificate)
        self.per_thread = threading.local()

    def connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls, timeout=TIMEOUT)

    def request(self, method, path, body=None, **headers):
        if not hasattr(self.per_thread, "connection"):
            self.per_thread.connection = self.connect()
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": kind, **headers}
        try:
            self.per_thread.connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = self.per_thread.connection.getresponse()
            return response.status, response.read()
        except OSError:
            self.per_thread.connection.close()
            raise

    def __call__(self, method, path, body=None, **headers):
        status, answer = self.request(method, path, body, **headers)
        assert status < 300, f"{method} {path}: {answer.decode()}"
        return json.loads(answer)

    def serves(self, path):
        with contextlib.suppress(OSError):
            return self.request("GET", path)[0] == 200
        return False

    def add_namespace(self, name):
        self("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def kubeconfig(self, namespace, server=None, token=TOKEN):
        cluster = {"server": server or f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.certificate)}
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u", "namespace": namespace}}],
            "clusters": [{"name": "k", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
        }
        return write(self.folder, config, f"{namespace}-{token}.kubeconfig")

    @contextlib.contextmanager
    def operator(self, namespace, *flags, server=None, program="gradkeel-operator", sidecar_image="sidecar"):
        """Its lease is in `namespace`."""
        (port,) = free_ports(1)
        command = [program, "--kubeconfig", self.kubeconfig(namespace, server), f"--sidecar-image={sidecar_image}"]
        with process([*command, "--host=127.0.0.1", f"--port={port}", *flags], self.folder / "operator.log") as child:
            yield Operator(child, port)


class Operator:
    def __init__(self, child, port):
        self.process, self.port = child, port

    def get(self, path):
        """None until it answers."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{self.port}{path}") as response:
            return response.read().decode()
        return None

    def metrics(self):
        lines = (self.get("/metrics") or "").splitlines()
        pairs = (line.removeprefix("gradkeel_operator_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series: float(value) for series, value in pairs}


@contextlib.contextmanager
def api_server(folder, crd=CRD, flags=()):
    client, peer, port = free_ports(3)
    certificate, key = make_certificate(folder, "api")
    (folder / "tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n{USER},{USER},{USER}\n")
    etcd = f"""etcd --data-dir={folder}/etcd --unsafe-no-fsync --experimental-watch-progress-notify-interval=1s
        --listen-client-urls=http://127.0.0.1:{client} --advertise-client-urls=http://127.0.0.1:{client}
        --listen-peer-urls=http://127.0.0.1:{peer}"""
    server = f"""kube-apiserver --etcd-servers=http://127.0.0.1:{client} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16
        --tls-cert-file={certificate} --tls-private-key-file={key} --token-auth-file={folder}/tokens.csv
        --service-account-issuer=https://api.test --service-account-key-file={certificate}
        --service-account-signing-key-file={key} --disable-admission-plugins=ServiceAccount"""
    with contextlib.ExitStack() as running:
        running.enter_context(process(etcd.split(), folder / "etcd.log"))
        # Advances etcd's revision, so that the API server finds resource version 1 too old to watch from.
        put = ["etcdctl", f"--endpoints=127.0.0.1:{client}", "put", "age", "1"]
        for _ in range(3):
            wait_for(lambda: subprocess.run(put, capture_output=True).returncode == 0, "etcd")
        child = running.enter_context(process([*server.split(), *flags], folder / "api.log"))
        api = ApiServer(folder, port, certificate, client)
        wait_for(lambda: child.poll() is not None or api.serves("/readyz"), "the API server")
        assert child.poll() is None, (folder / "api.log").read_text()
        api("POST", CRDS, yaml.safe_load(crd.read_text()))
        wait_for(lambda: api.serves(jobs_in("default")), "the CRD")
        yield api
