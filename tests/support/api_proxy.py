"""An HTTP proxy between the operator and a real API server. It records the operator's writes, and can cut its watches.

Each request is relayed on a thread of its own, which also calls `on_write`.
"""

import contextlib
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ForwardingHandler(BaseHTTPRequestHandler):
    def forward(self):
        proxy, path = self.server, self.path
        resource = path.split("?")[0].split("/")[-1]
        if "watch=true" in path and not proxy.watches_allowed.is_set():
            proxy.held.add(resource)
            proxy.watches_allowed.wait()
            path = re.sub(r"resourceVersion=\d+", "resourceVersion=1", path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(proxy.api.connect()) as upstream, contextlib.suppress(OSError):
            upstream.request(self.command, path, body, dict(self.headers))
            if "watch=true" in path:
                proxy.watches.append(upstream.sock)
            response = upstream.getresponse()
            if self.command != "GET" and "/leases" not in path and "dryRun" not in path and response.status < 300:
                proxy.writes.append((self.command, path, body))
                proxy.on_write()
            self.send_response(response.status)
            self.end_headers()
            while line := response.readline():
                if b'"reason":"Expired"' in line:
                    proxy.expired.add(resource)
                self.wfile.write(line)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *arguments):
        pass


class ApiProxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), ForwardingHandler)
        self.api, self.url = api, f"http://127.0.0.1:{self.server_port}"
        self.writes, self.watches = [], []
        self.held, self.expired = set(), set()  # resources whose watches were made anew while cut, and then refused
        self.on_write = lambda: None  # called once a write has been made, and before the operator hears of it
        self.watches_allowed = threading.Event()
        self.watches_allowed.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @contextlib.contextmanager
    def watches_cut(self):
        """Cuts every watch. One that is made anew meanwhile is held, and then resumes from too old a version."""
        self.watches_allowed.clear()
        for watch in self.watches:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(watch, socket.SHUT_RDWR)
        try:
            yield
        finally:
            self.watches_allowed.set()

    def handle_error(self, request, client_address):
        """A watch that is cut ends in the middle of a chunk."""

    def close(self):
        self.shutdown()
        self.server_close()
