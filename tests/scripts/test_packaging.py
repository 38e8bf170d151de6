"""The wheel, and `cmake --install`."""

import re
import shutil
import signal
import subprocess

import pytest

from support import gpus, jobs
from support.jobs import ROOT
from support.packaging import assert_self_contained, assert_trains_the_example, call, install, wheel_in


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return folder / "env", install(folder / "env", wheel_in(folder))


def test_the_wheel_trains_the_example(from_wheel):
    environment, package = from_wheel
    assert_self_contained(package / "_dist")
    assert_trains_the_example(environment)


def test_the_wheel_has_the_commands_version_and_its_types(from_wheel):
    environment, package = from_wheel
    version = call(environment / "bin/gradkeel", "--version").split()[1]
    assert (package.parent / f"gradkeel-{version}.dist-info").is_dir()
    assert (package / "py.typed").exists()
    call(environment / "bin/python", "-c", "from gradkeel import _abi; _abi.library()")


def test_ranks_inherit_neither_the_commands_packages_nor_its_ignored_signals(from_wheel):
    environment, package = from_wheel
    script = "echo $PYTHONPATH; grep SigIgn /proc/self/status"
    output = call(environment / "bin/gradkeel", "run", "--cpu-ranks", "1", "--", *jobs.shell(script))
    assert f"[rank 0] {package}/_dist/python/gradkeel/_startup:{package}/_dist/python\n" in output
    assert not int(re.search(r"SigIgn:\s*(\w+)", output)[1], 16) & 1 << signal.SIGXFSZ - 1


def test_the_wheels_sidecar_finds_the_nccl_that_pytorch_brings(from_wheel, tmp_path):
    environment, package = from_wheel
    shutil.copytree(gpus.SIMULATOR, tmp_path / "driver", ignore=shutil.ignore_patterns("libnccl*"))
    (package.parent / "nvidia/nccl/lib").mkdir(parents=True)
    shutil.copy(gpus.SIMULATOR / "libnccl.so.2", package.parent / "nvidia/nccl/lib")
    variables = gpus.Machine(tmp_path, 2).env(LD_LIBRARY_PATH=str(tmp_path / "driver"), PYTHONPATH="")
    output = call(environment / "bin/gradkeel", "run", "--gpus", "0,1", "--", gpus.GPU_RANK, env=variables)
    assert output.count("sum 2 4 on GPU-") == 2


def test_an_installed_tree_can_be_moved_and_is_found_by_cmake(tmp_path):
    cmake, prefix, build = shutil.which("cmake"), tmp_path / "moved", tmp_path / "build"
    call(cmake, "--install", ROOT / "build/release", "--prefix", tmp_path / "installed")
    (tmp_path / "installed").rename(prefix)
    assert_self_contained(prefix)
    subprocess.run(
        [cmake, "-GNinja", "-S", ROOT / "examples/cmake", "-B", build, f"-Dgradkeel_ROOT={prefix}"], check=True
    )
    subprocess.run([cmake, "--build", build], check=True)
    assert f"{prefix}/lib/libgradkeel.so" in call("ldd", build / "mean")
    output = call(prefix / "bin/gradkeel", "run", "--cpu-ranks", "3", "--", build / "mean")
    assert sorted(output.splitlines()) == [f"[rank {rank}] mean 1 10" for rank in range(3)]


def test_missing_libraries_are_named_with_the_command_that_fetches_them(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ["hwy", "spdlog"]]
    result = subprocess.run(["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, *hidden], capture_output=True, text=True)
    assert result.returncode == 1
    assert "These are missing: hwy, spdlog." in result.stderr
    advice = re.search(r"cmake (--fresh .*)", result.stderr)[1].split()
    call(shutil.which("cmake"), *advice)
