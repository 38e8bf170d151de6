"""The sidecar image's lower layer: NCCL and libibverbs. It is large and seldom changes, so it is made once.

nccl_layer.py stage ROOTFS                 gather its files
nccl_layer.py pack ROOTFS LAYER            archive them, with the digest in LAYER.sha256
nccl_layer.py stack LAYER IMAGE OUT        put it under an image's layers
nccl_layer.py stack-thin LAYER IMAGE OUT   likewise but leave its bytes out, for a store that has them
"""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from stage import TOOLCHAIN, copy, copy_libraries, needed_by

PREFIX = "/opt/gradkeel"
# NVIDIA's runtime mounts the driver's libraries into the container, and they need these.
FOR_THE_DRIVER = ["libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]
OCI = "application/vnd.oci.image"


def relocate(library: Path) -> None:
    """The toolchain's folder is compiled in, as the place of libibverbs' providers and their list."""

    def moved(found: re.Match[bytes]) -> bytes:
        path = found[0].replace(bytes(TOOLCHAIN), PREFIX.encode())
        # Under lib/, which `install --with-sidecar` copies.
        path = path.replace(b"etc/libibverbs.d", b"lib/libibverbs/drivers")
        return path.rstrip(b"\0").ljust(len(found[0]), b"\0")

    library.write_bytes(re.sub(re.escape(bytes(TOOLCHAIN)) + rb"[^\0]*\0+", moved, library.read_bytes()))


def stage(rootfs: Path) -> None:
    shutil.rmtree(rootfs, ignore_errors=True)
    prefix = rootfs / PREFIX.lstrip("/")
    nccl = TOOLCHAIN / "lib/libnccl.so.2"
    copy_libraries(["libibverbs.so.1", *FOR_THE_DRIVER, *needed_by(nccl)], rootfs)
    (prefix / "lib/libibverbs").mkdir()
    for provider in (TOOLCHAIN / "lib/libibverbs").iterdir():
        target = prefix / "lib/libibverbs" / provider.name
        if provider.is_symlink():  # to a library that NCCL may also load by its own name, such as libmlx5.so.1
            name = ".".join(provider.resolve().name.split(".")[:3])
            copy_libraries([name], rootfs)
            target.symlink_to(f"../{name}")
        else:
            copy(provider, target)
            copy_libraries(needed_by(target), rootfs)
    shutil.copytree(TOOLCHAIN / "etc/libibverbs.d", prefix / "lib/libibverbs/drivers")
    for library in (prefix / "lib").glob("*.so*"):
        relocate(library)
    copy(nccl, prefix / "lib" / nccl.name)
    subprocess.run(["chmod", "-R", "a+rX,go-w", rootfs], check=True)


def pack(rootfs: Path, layer: Path) -> None:
    draft = layer.with_suffix(f".{os.getpid()}")
    same_everywhere = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner"]
    subprocess.run(["tar", *same_everywhere, "-cf", draft, "-C", rootfs, *sorted(os.listdir(rootfs))], check=True)
    with draft.open("rb") as file:
        Path(f"{layer}.sha256").write_text(hashlib.file_digest(file, "sha256").hexdigest())
    draft.replace(layer)


def blob_path(descriptor: dict[str, Any]) -> str:
    return f"blobs/{descriptor['digest'].replace(':', '/')}"


def stack(layer: Path, image: Path, out: Path, thin: bool) -> None:
    """Writes an archive that is both Docker's and an OCI layout, as `docker save` does."""
    files: dict[str, bytes] = {}

    def blob(kind: str, data: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(data).hexdigest()
        descriptor = {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}
        files[blob_path(descriptor)] = data
        return descriptor

    with tarfile.open(image) as archive:

        def read(name: str) -> bytes:
            file = archive.extractfile(name)
            assert file, f"{image} has no file {name}"
            return file.read()

        (source,) = json.loads(read("manifest.json"))
        config = json.loads(read(source["Config"]))
        upper = [blob("layer.v1.tar", read(name)) for name in source["Layers"]]
    digest = "sha256:" + Path(f"{layer}.sha256").read_text()
    lower = {"mediaType": f"{OCI}.layer.v1.tar", "digest": digest, "size": layer.stat().st_size}
    config["rootfs"]["diff_ids"].insert(0, digest)
    config["history"].insert(0, {"created": config["created"], "created_by": "COPY nccl/ /"})
    settings = blob("config.v1+json", json.dumps(config).encode())
    parts = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", "config": settings, "layers": [lower, *upper]}
    manifest = blob("manifest.v1+json", json.dumps(parts).encode())
    manifest["annotations"] = {"io.containerd.image.name": source["RepoTags"][0]}
    for_docker = {**source, "Config": blob_path(settings), "Layers": [blob_path(each) for each in [lower, *upper]]}
    files["manifest.json"] = json.dumps([for_docker]).encode()
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode()
    files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'

    draft = out.with_suffix(f".{os.getpid()}")
    with tarfile.open(draft, "w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        if not thin:
            archive.add(layer, blob_path(lower))
    draft.replace(out)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["stage", rootfs]:
            stage(Path(rootfs))
        case ["pack", rootfs, layer]:
            pack(Path(rootfs), Path(layer))
        case ["stack" | "stack-thin" as command, layer, image, out]:
            stack(Path(layer), Path(image), Path(out), thin=command == "stack-thin")
        case _:
            sys.exit(__doc__)
