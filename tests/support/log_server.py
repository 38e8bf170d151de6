"""The part of a kubelet that serves containers' logs, for a real API server to ask. Tests write the lines.

Each request has a thread of its own. As Kubernetes does, it compares sinceTime by whole seconds.
"""

import contextlib
import ssl
import threading
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from support.scripted_api import make_certificate

NODE = "node-0"
START = datetime(2030, 1, 1, tzinfo=UTC)


class LogHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        logs, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        pod = url.path.split("/")[3]
        since = datetime.fromisoformat(query["sinceTime"]).replace(microsecond=0) if "sinceTime" in query else START
        self.send_response(200)
        self.end_headers()
        with logs.changed, contextlib.suppress(OSError):
            sent, cuts = 0, logs.cuts
            while cuts == logs.cuts:
                for time, line in logs.lines[pod][sent:]:
                    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.%f000Z ") if query.get("timestamps") == "true" else ""
                    if time >= since:
                        self.wfile.write(f"{stamp}{line}\n".encode())
                sent = len(logs.lines[pod])
                if query.get("follow") != "true" or pod in logs.ended:
                    break
                logs.changed.wait()

    def log_message(self, *arguments):
        pass


class LogServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, api):
        """Registers the node NODE, whose kubelet it is."""
        super().__init__(("127.0.0.1", 0), LogHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*make_certificate(api.folder, "kubelet"))
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.changed = threading.Condition()
        self.lines, self.ended, self.cuts = defaultdict(list), set(), 0
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_port}},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        api("POST", "/api/v1/nodes", {"metadata": {"name": NODE}, "status": status})
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def add(self, pod, *lines):
        """They are 0.3 s apart, so that some share a second and some do not."""
        with self.changed:
            for line in lines:
                self.lines[pod].append((START + timedelta(seconds=0.3 * len(self.lines[pod])), line))
            self.changed.notify_all()

    def end(self, pod):
        with self.changed:
            self.ended.add(pod)
            self.changed.notify_all()

    def cut(self):
        """Ends every response, as a kubelet that restarts does."""
        with self.changed:
            self.cuts += 1
            self.changed.notify_all()

    def close(self):
        self.cut()
        self.shutdown()
        self.server_close()
