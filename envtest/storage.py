"""A real S3 server, SeaweedFS: on loopback, or in a pod of the real node."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import aiohttp

from api import Client, Key, ObjectMeta, Pod, Secret
from api.client.apply import apply
from api.model import Json
from api.sandboxes.hibernation import ARCHIVE_SECRET
from envtest.cluster import Cluster
from envtest.control_plane import free_ports
from envtest.daemons import Daemons
from envtest.node.plan import PYTHON_IMAGE
from envtest.programs.conda import seaweedfs_program

BUCKET = "archives"

_SERVERS = ("s3", "filer", "master", "volume")
_POD = Key("object-storage", "seaweedfs")
_POD_PORTS = (8333, 18333, 8888, 18888, 9333, 19333, 8080, 18080)
# Writing this through the filer makes the bucket, and shows that writes work.
_FIRST_FILE = f"/buckets/{BUCKET}/.ready"


class Keys:
    """Fresh credentials, and the Secret that points a namespace at the server."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.settings = {
            "url": f"{endpoint}/{BUCKET}",
            **{
                name: secrets.token_hex(16)
                for name in ("accessKeyId", "secretAccessKey", "password")
            },
        }

    def secret(self, namespace: str = "", **changes: str) -> Secret:
        data = {name: value.encode() for name, value in (self.settings | changes).items()}
        return Secret(metadata=ObjectMeta(name=ARCHIVE_SECRET, namespace=namespace), data=data)

    def identities(self) -> str:
        pair = {
            "accessKey": self.settings["accessKeyId"],
            "secretKey": self.settings["secretAccessKey"],
        }
        actions = ["Admin", "Read", "Write", "List"]
        return json.dumps(
            {"identities": [{"name": "own", "credentials": [pair], "actions": actions}]}
        )


class LoopbackStorage:
    """`async with LoopbackStorage(cluster.new_daemons("storage")) as storage`."""

    def __init__(self, daemons: Daemons) -> None:
        self._daemons, self._ports = daemons, free_ports(len(_POD_PORTS))
        self.keys = Keys(f"http://127.0.0.1:{self._ports[0]}")

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()

    async def start(self) -> None:
        """Again after `kill`, with what it had stored. That takes it 15 s."""
        folder = self._daemons.logs
        (folder / "identities.json").write_text(self.keys.identities())
        arguments = _arguments(folder, self._ports, "127.0.0.1")
        self._daemons.start("seaweedfs", [await seaweedfs_program(), *arguments])
        await self._daemons.wait_for("SeaweedFS", self._accepts_writes)

    def kill(self) -> None:
        self._daemons.stop_all()
        for server, port in zip(_SERVERS, self._ports[1::2], strict=True):
            Path(f"/tmp/seaweedfs-{server}-grpc-{port}.sock").unlink(missing_ok=True)

    async def _accepts_writes(self) -> bool:
        url = f"http://127.0.0.1:{self._ports[2]}{_FIRST_FILE}"
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(1), aiohttp.ClientSession() as session:
                async with session.get(f"{self.keys.endpoint}/healthz"):
                    pass
                async with session.put(url, data=b"ready") as response:
                    return response.ok
        return False


async def start_storage_pod(cluster: Cluster) -> Keys:
    """Its data ends with the cluster."""
    keys = Keys(f"http://{_POD.name}.{_POD.namespace}.svc.cluster.local:{_POD_PORTS[0]}")
    metadata = {"name": _POD.name, "labels": {"app": _POD.name}}
    service = {"selector": metadata["labels"], "ports": [{"port": _POD_PORTS[0]}]}
    manifests: list[Json] = [
        {"kind": "Namespace", "metadata": {"name": _POD.namespace}},
        {"kind": "ServiceAccount", "metadata": {"name": "default"}},
        {"kind": "Secret", "metadata": metadata, "stringData": {"identities": keys.identities()}},
        {"kind": "Service", "metadata": metadata, "spec": service},
        {"kind": "Pod", "metadata": metadata, "spec": _pod(await seaweedfs_program())},
    ]
    async with Client(cluster.kubeconfig) as client:
        for manifest in manifests:
            await apply(client, {"apiVersion": "v1", **manifest}, _POD.namespace)

        async def is_ready() -> bool:
            return (await client.get(Pod, _POD)).ready

        await cluster.wait_for("SeaweedFS", is_ready)
    return keys


def _pod(program: Path) -> Json:
    write = (
        "import socket, urllib.request as web;"
        f"socket.create_connection(('127.0.0.1', {_POD_PORTS[0]}));"
        f"web.urlopen(web.Request('http://127.0.0.1:{_POD_PORTS[2]}{_FIRST_FILE}', b'ready',"
        " {'Content-Type': 'text/plain'}, method='PUT'))"
    )
    probe = {
        "exec": {"command": ["python", "-c", write]},
        "periodSeconds": 1,
        "timeoutSeconds": 15,  # a busy machine takes over the default second just to start Python
        "failureThreshold": 90,
    }
    container = {
        "name": "seaweedfs",
        "image": PYTHON_IMAGE,
        "command": ["/weed", *_arguments(Path("/data"), _POD_PORTS, "0.0.0.0")],
        "startupProbe": probe,
        "volumeMounts": [
            {"name": "program", "mountPath": "/weed", "readOnly": True},
            {"name": "data", "mountPath": "/data"},
            {"name": "keys", "mountPath": "/data/identities.json", "subPath": "identities"},
        ],
    }
    return {
        "containers": [container],
        "terminationGracePeriodSeconds": 0,
        "volumes": [
            {"name": "program", "hostPath": {"path": str(program), "type": "File"}},
            {"name": "data", "emptyDir": {}},
            {"name": "keys", "secret": {"secretName": _POD.name}},
        ],
    }


def _arguments(folder: Path, ports: Sequence[int], s3_address: str) -> list[str]:
    """Only the S3 port asks for keys, so the others stay on loopback."""
    names = [f"{server}.port{suffix}" for server in _SERVERS for suffix in ("", ".grpc")]
    options = {
        **dict(zip(names, ports, strict=True)),
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": s3_address,
        "s3.config": folder / "identities.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 4096,
        "volume.max": 64,
        "volume.minFreeSpace": 0,
    }
    return ["server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
