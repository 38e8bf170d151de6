"""The Kubernetes client behind an HTTP proxy. Only the test's proxy knows where api.test is."""

import base64
import contextlib
import os
import select
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.jobs import TIMEOUT, gradkeel, job, write
from support.scripted_api import Handler, ScriptedApi

PASSWORD = "Basic " + base64.b64encode(b"me:p@ss").decode()


class Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.targets.append(self.path)
        admitted = self.headers["Proxy-Authorization"] == PASSWORD
        self.send_response(200 if admitted else 407, "Connection established" if admitted else None)
        self.end_headers()
        if not admitted:
            return
        with contextlib.suppress(OSError), socket.create_connection(self.server.api.server_address) as api:
            other = {api: self.connection, self.connection: api}
            while ready := select.select(list(other), [], [], TIMEOUT)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def proxy(tmp_path):
    with contextlib.closing(ScriptedApi(tmp_path)) as api, ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as server:
        server.api, server.targets = api, []
        server.url = f"http://me:p%40ss@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def environment(folder, cluster=None, **variables):
    cluster = {"server": "https://api.test:6443", "certificate-authority": "server.crt", **(cluster or {})}
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
        "clusters": [{"name": "k", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    others = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return {**others, "KUBECONFIG": str(write(folder, config, "kubeconfig")), **variables}


def ask(folder, cluster=None, **variables):
    """The error of a command that makes one request."""
    file = write(folder, job(["true"]))
    return gradkeel("validate", file, "--release=a/b", env=environment(folder, cluster, **variables)).stderr


ANSWERED = "has no gradkeel in a release"


def test_the_operator_watches_through_the_proxy_whose_password_the_api_server_never_sees(proxy, tmp_path, monkeypatch):
    seen, get = [], Handler.do_GET
    monkeypatch.setattr(Handler, "do_GET", lambda self: (seen.append(str(self.headers)), get(self)))
    variables = environment(tmp_path, HTTPS_PROXY=proxy.url, NO_PROXY="pi.test")
    command = ["gradkeel-operator", "--sidecar-image=s", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, env=variables) as operator, contextlib.ExitStack() as cleanup:
        cleanup.callback(operator.kill)
        proxy.api.next().answer(200, [{"metadata": {"resourceVersion": "7"}, "items": []}])
        assert proxy.api.next().query["watch"] == "true"
    assert set(proxy.targets) == {"api.test:6443"}
    assert seen
    assert not any(PASSWORD in headers for headers in seen)


def test_the_command_takes_the_variable_in_lower_case_too(proxy, tmp_path):
    assert ANSWERED in ask(tmp_path, HTTPS_PROXY="", https_proxy=proxy.url.removeprefix("http://"))
    assert proxy.targets == ["api.test:6443"]


def test_loopback_is_reached_directly_unless_the_kubeconfig_names_a_proxy(proxy, tmp_path):
    cluster = {"server": f"https://127.0.0.1:{proxy.api.server_port}"}
    assert ANSWERED in ask(tmp_path, cluster, HTTPS_PROXY=proxy.url)
    assert proxy.targets == []
    assert ANSWERED in ask(tmp_path, {**cluster, "proxy-url": proxy.url}, NO_PROXY="*")
    assert len(proxy.targets) == 1


def test_a_proxy_that_refuses_or_cannot_be_used_is_named_without_its_password(proxy, tmp_path):
    address = f"127.0.0.1:{proxy.server_port}"
    for cluster, url, said in [
        ({}, f"http://me:wrong@{address}", f"through the proxy {address}: the proxy answered with status 407"),
        ({}, f"socks5://me:wrong@{address}", "HTTPS_PROXY: gradkeel supports only an http:// proxy"),
        ({}, "http://me:wrong@127.0.0.1:port", "HTTPS_PROXY: is not a proxy's URL"),
        ({"server": "https://127.0.0.1:1", "tls-server-name": "api.test", "proxy-url": address}, "", "tls-server-name"),
    ]:
        error = ask(tmp_path, cluster, HTTPS_PROXY=url)
        assert said in error
        assert "wrong" not in error
