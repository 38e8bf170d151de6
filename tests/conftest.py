"""Every `gradkeel run` that a test starts keeps its record in a temporary folder, and not in the developer's home."""

import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    state = tempfile.TemporaryDirectory(prefix="gradkeel-state-", ignore_cleanup_errors=True)
    environment = pytest.MonkeyPatch()
    environment.setenv("XDG_STATE_HOME", state.name)
    config.add_cleanup(state.cleanup)
    config.add_cleanup(environment.undo)
