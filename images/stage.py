"""Gathers an image's files from the build and the toolchain, so that no base image has to be pulled.

stage.py operator|sidecar DIST ROOTFS
stage.py example BUSYBOX ROOTFS
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TOOLCHAIN = Path(sys.prefix)
GLIBC = TOOLCHAIN / "x86_64-conda-linux-gnu/sysroot/lib64"
EXAMPLES = Path(__file__).parent.parent / "examples"
# glibc loads these by name when it looks up a host.
RESOLVERS = ["libnss_files.so.2", "libnss_dns.so.2"]
NOT_FOR_RUNNING = re.compile(
    r"^(include|share|man)/|^lib/(cmake|pkgconfig)/|/torch/(include|share)/|/tests/|\.(a|h|hpp|pyi)$"
)


def binutil(name: str, *arguments: str | Path) -> str:
    return subprocess.check_output([TOOLCHAIN / f"bin/x86_64-conda-linux-gnu-{name}", *arguments], text=True)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def copy_libraries(names: list[str], rootfs: Path) -> None:
    """Copies shared libraries and all that they need: glibc's to /lib64, the rest beside the programs."""
    for name in names:
        is_glibc = (GLIBC / name).exists()
        target = rootfs / ("lib64" if is_glibc else "opt/gradkeel/lib") / name
        if not target.exists():
            copy((GLIBC if is_glibc else TOOLCHAIN / "lib") / name, target)
            binutil("strip", "--strip-debug", target)
            copy_libraries(needed_by(target), rootfs)


def needed_by(binary: Path) -> list[str]:
    return re.findall(r"\(NEEDED\).*\[(.+)\]", binutil("readelf", "--dynamic", binary))


def stage_system(rootfs: Path) -> None:
    copy_libraries(RESOLVERS, rootfs)
    (rootfs / "etc").mkdir()
    (rootfs / "etc/nsswitch.conf").write_text("hosts: files dns\n")


def stage_programs(dist: Path, rootfs: Path, binaries: list[str], folders: list[str]) -> None:
    prefix = rootfs / "opt/gradkeel"
    for binary in binaries:
        copy(dist / binary, prefix / binary)
        copy_libraries(needed_by(dist / binary), rootfs)
    for folder in folders:
        shutil.copytree(dist / folder, prefix / folder, ignore=shutil.ignore_patterns("__pycache__"))
    copy(EXAMPLES.parent / "LICENSE", prefix / "LICENSE")


def package_files(wanted: list[str]) -> Iterator[str]:
    """The files of some of the toolchain's packages, and of those they depend on."""
    records = (json.loads(path.read_text()) for path in (TOOLCHAIN / "conda-meta").glob("*.json"))
    unvisited = {record["name"]: record for record in records}
    while wanted:
        if record := unvisited.pop(wanted.pop(), None):
            wanted += [re.split(r"[ <>=\[]", dependency)[0] for dependency in record["depends"]]
            yield from record["files"]


def stage_example(busybox: Path, rootfs: Path) -> None:
    prefix = rootfs / "opt/python"
    for name in package_files(["pytorch", "scikit-learn"]):
        source, target = TOOLCHAIN / name, prefix / name
        if NOT_FOR_RUNNING.search(name) or not source.exists() or os.path.lexists(target):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)
        # Cached bytecode holds its source's time rounded down. An image's layer would round it to the nearest second.
        seconds = int(source.lstat().st_mtime)
        os.utime(target, (seconds, seconds), follow_symlinks=False)
    (prefix / "bin/torchrun").write_text("#!/opt/python/bin/python\nfrom torch.distributed.run import main\nmain()\n")
    copy_libraries(["libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1"], rootfs)
    copy(busybox, rootfs / "bin/busybox")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (rootfs / "bin" / applet).symlink_to("busybox")
    (rootfs / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
    (rootfs / "tmp").mkdir()
    shutil.copytree(EXAMPLES, rootfs / "workspace/examples", ignore=shutil.ignore_patterns("__pycache__"))


def main(image: str, source: Path, rootfs: Path) -> None:
    shutil.rmtree(rootfs, ignore_errors=True)
    stage_system(rootfs)
    if image == "operator":
        stage_programs(source, rootfs, ["bin/gradkeel-operator"], [])
    elif image == "sidecar":
        programs = ["bin/gradkeel-sidecar", "bin/gradkeel-launcher"]
        libraries = ["lib/libgradkeel.so", "lib/libnccl-profiler-gradkeel.so"]
        stage_programs(source, rootfs, programs + libraries, ["include", "python"])
        # NVIDIA's runtime lists the driver's libraries in the loader's cache only if the image has one.
        (rootfs / "etc/ld.so.cache").touch()
        (rootfs / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
        (rootfs / "etc/ld.so.conf.d").mkdir()
    else:
        stage_example(source, rootfs)
    # Whatever the builder's umask was, any user must be able to run the image.
    subprocess.run(["chmod", "-R", "a+rX,go-w", rootfs], check=True)
    if image == "example":
        (rootfs / "tmp").chmod(0o1777)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
