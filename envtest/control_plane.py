"""A real etcd and kube-apiserver and, on request, kube-controller-manager."""

import contextlib
import os
import random
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from api.client.apply import apply, discover
from api.client.client import Client
from api.core import Namespace
from api.model import Json
from api.resource import Key
from envtest.daemons import Daemons
from envtest.pki import Authority

PROGRAMS = ("etcd", "kube-apiserver")
CONTROLLER_MANAGER = "kube-controller-manager"
SERVICE_RANGE = "10.96.0.0/16"

_IN_CLUSTER_NAMES = ("10.96.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc")


def go_tuning() -> dict[str, str]:
    """All of our environment that the cluster's programs see."""
    return {name: os.environ[name] for name in ("GOGC",) if name in os.environ}


def free_ports(count: int) -> list[int]:
    """From below the ephemeral range, so that no outgoing connection takes one before we do."""
    ports = []
    for port in random.sample(range(20000, 30000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("found no free port on loopback")


@dataclass
class ControlPlane:
    """The flags, certificates and start-up order of a control plane whose files are in `state`."""

    state: Path
    programs: Mapping[str, Path]
    daemons: Daemons
    node_address: str | None = None
    """With a real node, its address; the API server is then reachable from pods."""

    def __post_init__(self) -> None:
        self._etcd_port, self._peer_port, self.port = free_ports(3)
        self.authority = authority = Authority(self.state / "pki")
        hosts = ["127.0.0.1", "localhost", *_IN_CLUSTER_NAMES, *filter(None, [self.node_address])]
        authority.issue("server", "kube-apiserver", hosts=hosts)
        authority.issue("admin", "admin", "system:masters")
        authority.new_key("service-accounts")
        self.kubeconfig = self.state / "admin.kubeconfig"
        authority.write_kubeconfig(self.kubeconfig, self.server, "admin")

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    @property
    def etcd_url(self) -> str:
        return f"http://127.0.0.1:{self._etcd_port}"

    async def start(self, crds: Sequence[Json]) -> None:
        self.start_etcd()
        await self.start_api_server()
        async with Client(self.kubeconfig) as client:
            await install_crds(client, crds, self.daemons)
        # Its garbage collector looks for new kinds only every 30 s, so the CRDs go first.
        if CONTROLLER_MANAGER in self.programs:
            self.start_program(CONTROLLER_MANAGER, self._controller_manager_flags())

    async def start_api_server(self) -> None:
        self.start_program("kube-apiserver", self._api_server_flags())
        async with Client(self.kubeconfig, timeout=5) as client:

            async def serving() -> object:
                await client.request("GET", "/readyz", raw=True)
                return await client.find(Namespace, Key("", "default"))

            await self.daemons.wait_for("the API server", serving)

    def start_etcd(self) -> None:
        clients, peers = self.etcd_url, f"http://127.0.0.1:{self._peer_port}"
        flags = {
            "data-dir": self.state / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        self.start_program("etcd", flags)

    def start_program(self, name: str, flags: Mapping[str, object], **env: str) -> None:
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        # A bare environment: ETCD_* and proxy variables would change how they behave.
        self.daemons.start(name, [self.programs[name], *arguments], env=env | go_tuning())

    def _api_server_flags(self) -> dict[str, object]:
        pki = self.authority
        common = {
            "etcd-servers": self.etcd_url,
            "secure-port": self.port,
            "service-cluster-ip-range": SERVICE_RANGE,
            "authorization-mode": "Node,RBAC",
            "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
            # With it, a watch that names no version needs a newer etcd, or it fails with 504.
            "feature-gates": "WatchList=false",
            "client-ca-file": pki.certificate("ca"),
            "tls-cert-file": pki.certificate("server"),
            "tls-private-key-file": pki.key("server"),
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": pki.key("service-accounts"),
            "service-account-signing-key-file": pki.key("service-accounts"),
        }
        if self.node_address:
            return common | {
                "advertise-address": self.node_address,
                "kubelet-preferred-address-types": "InternalIP",
                "kubelet-certificate-authority": pki.certificate("ca"),
                "kubelet-client-certificate": pki.certificate("admin"),
                "kubelet-client-key": pki.key("admin"),
            }
        # These two wait for work of kube-controller-manager, which may not be running.
        unaided = ["ServiceAccount"]
        if CONTROLLER_MANAGER not in self.programs:
            unaided.append("StorageObjectInUseProtection")
        return common | {
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "disable-admission-plugins": ",".join(unaided),
        }

    def _controller_manager_flags(self) -> dict[str, object]:
        return {
            "kubeconfig": self.kubeconfig,
            "leader-elect": "false",
            "secure-port": 0,
            # The simulated node sends no heartbeats, and must not be declared dead for it.
            "controllers": "*" if self.node_address else "*,-node-lifecycle-controller",
            "service-account-private-key-file": self.authority.key("service-accounts"),
            "root-ca-file": self.authority.certificate("ca"),
            "flex-volume-plugin-dir": self.state / "volume-plugins",
            "horizontal-pod-autoscaler-sync-period": "1s",  # or a test waits 15 s for each step
            "kube-api-qps": 200,
            "kube-api-burst": 400,
        }


async def install_crds(client: Client, crds: Iterable[Json], daemons: Daemons) -> None:
    """Apply CRDs, and wait until their kinds are served."""
    specs = [(await apply(client, crd))["spec"] for crd in crds]

    async def served() -> bool:
        for spec in specs:
            version = next(version["name"] for version in spec["versions"] if version["served"])
            kinds = await discover(client, f"{spec['group']}/{version}")
            if spec["names"]["kind"] not in {info.kind for info in kinds}:
                return False
        return True

    await daemons.wait_for("the CRDs to be served", served)
