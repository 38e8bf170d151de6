"""`make images push`, against a real registry on loopback."""

import json
import os
import re
import socket
import ssl
import subprocess
import tarfile
import urllib.request

import pytest

from support.jobs import ROOT, extra, wait_for, write


def push(*variables, **environment):
    command = ["make", "--silent", "push", *variables]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True)


@pytest.fixture
def registry(tmp_path):
    """Its address and its certificate."""
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=registry -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        host, port = reservation.getsockname()
        http = {"addr": f"{host}:{port}", "tls": {"key": key, "certificate": certificate}}
        config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(tmp_path / "store")}}, "http": http}
        with subprocess.Popen([extra("registry", "docker-registry"), "serve", write(tmp_path, config)]) as server:

            def listens():
                assert server.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex((host, port)) == 0

            try:
                wait_for(listens, "the registry")
                yield http["addr"], certificate
            finally:
                server.kill()


def test_the_registry_gets_the_images_that_the_printed_command_installs(cluster, registry):
    address, certificate = registry
    result = push(f"REGISTRY={address}/ml", "TAG=1.0", "IMAGES=operator sidecar", SSL_CERT_FILE=certificate)
    assert result.returncode == 0, result.stderr
    settings = result.stdout.split()[-2:]
    chart = subprocess.check_output(["helm", "template", ROOT / "charts/gradkeel", *settings], text=True)
    images = set(re.findall(rf'"{address}/ml/gradkeel-(\w+):(\S+)"', chart))
    assert images == {("operator", "1.0"), ("sidecar", "1.0")}

    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    opener.addheaders = [("Accept", "application/vnd.docker.distribution.manifest.v2+json")]
    for name, tag in images:
        repository = f"https://{address}/v2/ml/gradkeel-{name}"
        manifest = json.load(opener.open(f"{repository}/manifests/{tag}"))
        with tarfile.open(ROOT / f"build/images/{name}.tar") as archive:
            (built,) = json.load(archive.extractfile("manifest.json"))
            config = json.load(archive.extractfile(built["Config"]))
        assert json.load(opener.open(f"{repository}/blobs/{manifest['config']['digest']}")) == config
        assert len(manifest["layers"]) == len(built["Layers"])


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        (["REGISTRY="], "as in REGISTRY=registry.example.com/ml"),
        (["REGISTRY=127.0.0.1:1", "TAG=a/b"], "TAG is 'a/b'"),
        (["REGISTRY=127.0.0.1:1", "IMAGES=all"], "there are operator, sidecar and example"),
    ],
)
def test_a_bad_argument_is_named(variables, said):
    result = push(*variables)
    assert result.returncode != 0
    assert said in result.stderr
