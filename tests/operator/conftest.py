"""The API server of the operator's tests.

With --thread-sanitizer, they run the operator of build/tsan, and any report of its fails the test.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from support.api_server import api_server
from support.jobs import ROOT

SANITIZED = ROOT / "build/tsan/dist/bin"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--thread-sanitizer", action="store_true", help="run the operator under ThreadSanitizer")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """A real API server with one node, for a module that does not define its own."""
    with api_server(tmp_path_factory.mktemp("api")) as server:
        server("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
        yield server


@pytest.fixture(autouse=True)
def _thread_sanitizer(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> Iterator[None]:
    if not request.config.getoption("--thread-sanitizer", False):
        yield
        return
    assert (SANITIZED / "gradkeel-operator").exists(), "run make build-sanitizers first"
    monkeypatch.setenv("PATH", str(SANITIZED), prepend=os.pathsep)
    # The tests kill the operator, so its exit code cannot tell of a race.
    monkeypatch.setenv("TSAN_OPTIONS", f"log_path={tmp_path}/race second_deadlock_stack=1")
    yield
    if reports := sorted(tmp_path.glob("race.*")):
        pytest.fail("".join(report.read_text() for report in reports), pytrace=False)
