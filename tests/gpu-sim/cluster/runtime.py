"""Gives a container its simulated GPUs before runc creates it, as NVIDIA's container runtime does.

runtime.py NODE_FOLDER RUNC_ARGUMENT...
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import machine

INSIDE = "/gpu-sim"


def claimed(node: Path, config: Any) -> list[str]:
    names = ("sandbox-namespace", "sandbox-name", "container-name")
    container = "/".join(config["annotations"].get(f"io.kubernetes.cri.{name}", "") for name in names)
    gpus = []
    for path in (node / "claims").glob("*.json"):
        with contextlib.suppress(FileNotFoundError):  # another pod's, which has just ended
            claim = json.loads(path.read_text())
            gpus += claim["gpus"] if container in claim["containers"] else []
    return gpus


def named(wanted: str, gpus: list[machine.Gpu]) -> list[str]:
    """The UUIDs that a value of NVIDIA_VISIBLE_DEVICES stands for."""
    known = {name: [gpu.uuid] for gpu in gpus for name in (str(gpu.index), gpu.uuid)}
    known |= {"all": [gpu.uuid for gpu in gpus], "none": [], "void": [], "": []}
    for name in wanted.split(","):
        if name not in known:
            raise LookupError(f"device error: {name}: unknown device")
    return [uuid for name in wanted.split(",") for uuid in known[name]]


def give_gpus(node: Path, bundle: Path) -> None:
    config = json.loads((bundle / "config.json").read_text())
    env = dict(variable.split("=", 1) for variable in config["process"]["env"])
    wanted = env.get("NVIDIA_VISIBLE_DEVICES", "")
    gpus = claimed(node, config) + named(wanted, machine.read(node / "gpus"))
    if not gpus and wanted != "none":
        return
    privileged = not config["linux"].get("maskedPaths")
    env |= {
        "LD_LIBRARY_PATH": ":".join(filter(None, [f"{INSIDE}/lib", env.get("LD_LIBRARY_PATH")])),
        "GPU_SIM_DIR": f"{INSIDE}/machine",
        "GPU_SIM_FABRIC": f"{INSIDE}/fabric",
        "GPU_SIM_VISIBLE": "all" if privileged else ",".join(gpus) or "none",
    }
    config["process"]["env"] = [f"{name}={value}" for name, value in env.items()]
    config["mounts"] += [
        {"destination": f"{INSIDE}/{name}", "source": str(source), "type": "bind", "options": ["bind", mode]}
        for name, source, mode in [
            ("lib", node.parent / "gpu-sim/lib", "ro"),
            ("fabric", node.parent / "gpu-sim/fabric", "rw"),
            ("machine", node / "gpus", "rw"),
        ]
    ]
    (bundle / "config.json").write_text(json.dumps(config))


def main(node: Path, arguments: list[str]) -> None:
    def path_after(option: str) -> Path:
        return Path(arguments[arguments.index(option) + 1])

    try:
        give_gpus(node, path_after("--bundle"))
    except LookupError as error:
        # containerd reports the last error in runc's log.
        with path_after("--log").open("a") as log:
            print(json.dumps({"level": "error", "msg": str(error)}), file=log)
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
