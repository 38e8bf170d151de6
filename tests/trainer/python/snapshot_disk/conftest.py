"""Folders of saves that are claimed for the length of a test."""

import pytest

from gradkeel._snapshots import disk
from gradkeel._snapshots.parts import DiskSettings


@pytest.fixture
def claimed(tmp_path):
    claims = []

    def claim(name="saves", keep=2, owner="ours"):
        settings = DiskSettings(str(tmp_path / name), keep, owner)
        claims.append(disk.Claim(settings, f"job {owner} on this host"))
        return settings

    yield claim
    for each in claims:
        each.release()


@pytest.fixture
def settings(claimed):
    return claimed()
