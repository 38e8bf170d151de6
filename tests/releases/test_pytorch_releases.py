"""The oldest and the newest PyTorch, and a first build on a machine without the toolchain."""

import os
import shutil
import subprocess
import sys

import pytest

from gradkeel._torch_compat import NEWEST
from support import intercept
from support.jobs import ROOT
from support.packaging import assert_trains_the_example, call, outside, wheel_in

SUITES = ["torch_compat", "collectives", "training", "work", "kvstore", "optimizer", "split", "any_group"]
SUITES += ["like_gloo", "gradient_check"]
SUITES += [f"checkpoint_{name}" for name in ("values", "objects", "parallel", "errors", "gpu")]


def run_suites(python, without=""):
    paths = [ROOT / f"tests/trainer/python/test_{name}.py" for name in SUITES]
    chosen = " and not ".join(["not three-pods", *filter(None, [without])])
    subprocess.run([python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *paths], check=True)


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """A virtual environment with nothing but the wheel and what PyPI gives."""
    folder = tmp_path_factory.mktemp("newest")
    call(sys.executable, "-m", "venv", folder / "env")
    packages = [f"torch=={NEWEST[0]}.{NEWEST[1]}.*", "scikit-learn", "cloudpickle", "psutil", "pytest"]
    call(folder / "env/bin/pip", "install", wheel_in(folder), *packages)
    yield folder / "env"
    shutil.rmtree(folder)  # several gigabytes


def test_the_wheel_trains_the_example_on_the_newest(newest):
    assert_trains_the_example(newest)
    assert list(newest.glob("lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2")), "not where the sidecar looks"


def test_scripts_are_intercepted_on_the_newest(newest, tmp_path):
    intercept.check_groups(newest / "bin/python")
    intercept.check_fsdp_and_checkpoints(newest / "bin/python", tmp_path, ranks=(2,))


def test_the_suites_pass_on_the_newest(newest):
    run_suites(newest / "bin/python")


def test_the_suites_pass_on_the_oldest():
    # Its barrier has no timeout, and its pipelines want a gradient for all that crosses a cut.
    # Its 1F1B schedule hangs on Gloo.
    lacking = "(calls_own_timeout or (cut_may_fall_anywhere and (indices or tuple)) or (on_gloo_too and 1f1b))"
    run_suites(intercept.python_of("pytorch-oldest"), without=lacking)


def test_a_first_build_fetches_the_compiler_and_the_libraries(tmp_path):
    cache, build, cmake = tmp_path / "cache", tmp_path / "build", shutil.which("cmake")
    cache.mkdir()
    (cache / "mamba").symlink_to(f"{os.environ['GRADKEEL_CACHE']}/mamba")  # the downloads
    environment = outside(GRADKEEL_CACHE=str(cache))
    call(cmake, "-S", ROOT, "-B", build, "-DGRADKEEL_FETCH_TOOLCHAIN=ON", "-DBUILD_TESTING=OFF", env=environment)
    call(cmake, "--build", build, "--target", "common_crypto", env=environment)
    assert f"hwy_DIR:PATH={cache}/compiler/" in (build / "CMakeCache.txt").read_text()
    assert not (cache / "toolchain").exists()
    shutil.rmtree(cache)
