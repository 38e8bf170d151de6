"""Stand-ins for NVIDIA's DRA driver and device plugin, for the simulated machine in NODE_FOLDER/gpus.

kubelet_plugins.py serve NODE_FOLDER       both plugins, in that node's namespaces
kubelet_plugins.py objects NODE_FOLDER...  the DeviceClass and ResourceSlices that the driver would publish

Both offer every GPU, and neither knows of the other: use one at a time.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wire import Call, Method, field, fields, serve, unary

import machine

DRIVER = "gpu.nvidia.com"
REGISTRY = Path("/var/lib/kubelet/plugins_registry")


def device_name(gpu: machine.Gpu) -> str:
    return f"gpu-{gpu.minor}"


def device_class() -> dict[str, Any]:
    whole_gpus = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
    return {
        "kind": "DeviceClass",
        "metadata": {"name": DRIVER},
        "spec": {"selectors": [{"cel": {"expression": whole_gpus}}]},
    }


def resource_slice(node: Path) -> dict[str, Any]:
    devices = [
        {
            "name": device_name(gpu),
            "attributes": {
                "type": {"string": "gpu"},
                "uuid": {"string": gpu.uuid},
                "productName": {"string": "Simulated GPU"},
                "resource.kubernetes.io/pciBusID": {"string": gpu.pci},
            },
            "capacity": {"memory": {"value": f"{gpu.memory_mib}Mi"}},
        }
        for gpu in sorted(machine.read(node / "gpus"), key=lambda gpu: gpu.minor)
    ]
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    return {
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node.name}-{DRIVER}"},
        "spec": {"driver": DRIVER, "nodeName": node.name, "pool": pool, "devices": devices},
    }


def get(namespace: str, kind: str, name: str) -> Any:
    return json.loads(subprocess.check_output(["kubectl", "get", "-n", namespace, kind, name, "-o", "json"]))


def prepare(node: Path, namespace: str, uid: str, name: str) -> None:
    """Leaves runtime.py what a CDI specification would say: which containers get which GPUs."""
    status = get(namespace, "resourceclaim", name)["status"]
    uuids = {device_name(gpu): gpu.uuid for gpu in machine.read(node / "gpus")}
    containers = []
    for user in status["reservedFor"]:
        pod = get(namespace, "pod", user["name"])
        claims = pod["spec"]["resourceClaims"] + pod["status"].get("resourceClaimStatuses", [])
        aliases = {claim["name"] for claim in claims if claim.get("resourceClaimName") == name}
        containers += [
            f"{namespace}/{user['name']}/{container['name']}"
            for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
            if any(claim["name"] in aliases for claim in container["resources"].get("claims", []))
        ]
    gpus = [uuids[result["device"]] for result in status["allocation"]["devices"]["results"]]
    draft = node / "claims" / f"{uid}.draft"
    draft.write_text(json.dumps({"containers": containers, "gpus": gpus}))
    draft.replace(draft.with_suffix(".json"))


def dra_methods(node: Path) -> dict[str, Method]:
    def unprepare(node: Path, _namespace: str, uid: str, _name: str) -> None:
        (node / "claims" / f"{uid}.json").unlink(missing_ok=True)

    def for_each_claim(action: Callable[[Path, str, str, str], None]) -> Method:
        def answer(request: bytes) -> bytes:
            reply = b""
            for claim in map(fields, fields(request)[1]):
                namespace, uid, name = (claim[number][0].decode() for number in (1, 2, 3))
                action(node, namespace, uid, name)
                reply += field(1, field(1, uid) + field(2, b""))
            return reply

        return unary(answer)

    service = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
    return {
        f"{service}/NodePrepareResources": for_each_claim(prepare),
        f"{service}/NodeUnprepareResources": for_each_claim(unprepare),
    }


def device_plugin_methods(node: Path) -> dict[str, Method]:
    async def list_and_watch(call: Call) -> None:
        await call.recv_message()
        gpus = machine.read(node / "gpus")
        await call.send_message(b"".join(field(1, field(1, gpu.uuid) + field(2, "Healthy")) for gpu in gpus))
        await asyncio.Event().wait()

    def allocate(request: bytes) -> bytes:
        lists = (b",".join(fields(container)[1]) for container in fields(request)[1])
        return b"".join(field(1, field(1, field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, uuids))) for uuids in lists)

    return {
        "/v1beta1.DevicePlugin/GetDevicePluginOptions": unary(lambda _: b""),
        "/v1beta1.DevicePlugin/ListAndWatch": list_and_watch,
        "/v1beta1.DevicePlugin/Allocate": unary(allocate),
    }


async def serve_plugin(kind: str, name: str, version: str, methods: dict[str, Method]) -> None:
    socket = REGISTRY / f"{kind}.sock"
    info = field(1, kind) + field(2, name) + field(3, str(socket)) + field(4, version)
    registration = {
        "/pluginregistration.Registration/GetInfo": unary(lambda _: info),
        "/pluginregistration.Registration/NotifyRegistrationStatus": unary(lambda _: b""),
    }
    await serve(socket, methods | registration)


async def serve_plugins(node: Path) -> None:
    REGISTRY.mkdir(parents=True, exist_ok=True)
    (node / "claims").mkdir()
    await asyncio.gather(
        serve_plugin("DRAPlugin", DRIVER, "v1.DRAPlugin", dra_methods(node)),
        serve_plugin("DevicePlugin", "nvidia.com/gpu", "v1beta1", device_plugin_methods(node)),
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", folder]:
            asyncio.run(serve_plugins(Path(folder)))
        case ["objects", *folders]:
            for each in [device_class(), *(resource_slice(Path(folder)) for folder in folders)]:
                print(json.dumps({"apiVersion": "resource.k8s.io/v1", **each}))
        case _:
            sys.exit(__doc__)
