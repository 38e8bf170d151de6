"""The sidecar as a process, with no launcher."""

import json
import os
import socket
import subprocess

import pytest

from support import jobs


@pytest.mark.parametrize("in_place", [True, False])
def test_once_stopped_it_refuses_callers_though_another_process_holds_its_socket(tmp_path, in_place):
    """As `gradkeel run` does. Otherwise a sidecar that dials it on its own way out waits 10 s for the handshake."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = listener.getsockname()
        config = {"ranks": "1", "job": "job", "jobId": "1", "node": "node", "socket": str(tmp_path / "socket")}
        config |= {"peers": f"127.0.0.1:{address[1]}", "peerFd": listener.fileno(), "metricsHost": "127.0.0.1"}
        config |= {"restartStrategy": "InPlace", "member": "pod", "replaceable": True} if in_place else {}
        with subprocess.Popen(
            ["gradkeel-sidecar", "serve", "--config", json.dumps(config)],
            env={**os.environ, "GRADKEEL_SECRET": "secret"},
            pass_fds=[listener.fileno()],
        ) as sidecar:
            try:
                jobs.wait_for((tmp_path / "socket").exists, "the sidecar")
            finally:
                sidecar.terminate()
        assert sidecar.returncode == 0
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
