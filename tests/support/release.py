"""The last release, built from its own sources."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.jobs import ROOT

RELEASE = "0449d8d"


@dataclass(frozen=True)
class Release:
    root: Path

    @property
    def operator(self) -> Path:
        return self.root / "build/release/dist/bin/gradkeel-operator"

    @property
    def crd(self) -> Path:
        return self.root / "crds/trainingjobs.yaml"


def build_release(*targets: str) -> Release:
    """Its checkout stays under build/, so a second call has little to do."""
    root = ROOT / "build" / f"release-{RELEASE}"
    if not root.exists():
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, root], check=True)
    subprocess.run(["git", "checkout", "--quiet", "--force", RELEASE], cwd=root, check=True)
    # With another list of packages, its set-up would replace the toolchain that the caller is running on.
    shutil.copy(ROOT / "environment.yml", root)
    subprocess.run([root / "scripts/build", "release", *targets], check=True)
    return Release(root)
