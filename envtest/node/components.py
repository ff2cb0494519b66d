"""Configure and start the programs that make a node."""

import functools
import json
from pathlib import Path

from envtest.control_plane import ControlPlane
from envtest.node import gvisor
from envtest.node.plan import (
    CONTAINERD_SOCKET,
    NODE_ADDRESS,
    NODE_NAME,
    PAUSE_IMAGE,
    POD_RANGE,
    Plan,
)
from envtest.pki import CONTEXT

_CONTAINERD_CONFIG = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {plugins}, conf_dir = {networks} }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"""

# No `forward`: every name outside the cluster is refused.
_COREFILE = """\
cluster.local in-addr.arpa {{
    bind {address}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {kubeconfig} {context}
    }}
}}
"""

_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",  # routed, because a bridge is filtered only if the host has br_netfilter
            "ipam": {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}


class Components:
    """Starts containerd, kubelet, kube-scheduler, kube-proxy and CoreDNS on the real node."""

    def __init__(self, plan: Plan, control_plane: ControlPlane) -> None:
        self._plan = plan
        self._control_plane = control_plane
        self._admin = {"kubeconfig": control_plane.kubeconfig}
        # They call one another by name: containerd runs runc, and kube-proxy runs nft.
        links = plan.state / "bin"
        links.mkdir()
        for name, path in plan.programs.items():
            (links / name).symlink_to(path)
        search_path = f"{links}:/usr/sbin:/usr/bin:/sbin:/bin"
        self._start = functools.partial(control_plane.start_program, PATH=search_path)

    def start_containerd(self) -> None:
        networks = self._write("cni/pods.conflist", json.dumps(_NETWORK)).parent
        config = _CONTAINERD_CONFIG.format(
            pause=PAUSE_IMAGE,
            plugins=_quoted(self._plan.cni_plugins),
            networks=_quoted(networks),
        )
        if runsc := self._plan.programs.get("runsc"):
            adapter = self._write("runsc-as-runc", gvisor.adapter(runsc))
            adapter.chmod(0o755)
            config += gvisor.CONTAINERD_CONFIG.format(adapter=_quoted(adapter))
        self._start("containerd", {"config": self._write("containerd.toml", config)})

    def start_the_rest(self) -> None:
        """Once the API server is up."""
        self._start_kubelet()
        self._start("kube-scheduler", self._admin | {"leader-elect": "false", "secure-port": 0})
        proxy = {
            "proxy-mode": "nftables",
            "cluster-cidr": POD_RANGE,
            "conntrack-max-per-core": 0,  # a setting of the whole host
            "oom-score-adj": 0,
        }
        if self._plan.kubernetes == "1.30":
            proxy["feature-gates"] = "NFTablesProxyMode=true"
        self._start("kube-proxy", self._admin | proxy)
        corefile = _COREFILE.format(
            address=NODE_ADDRESS,
            kubeconfig=_quoted(self._control_plane.kubeconfig),
            context=CONTEXT,
        )
        self._start("coredns", {"conf": self._write("Corefile", corefile)})

    def _start_kubelet(self) -> None:
        pki, kubeconfig = self._control_plane.authority, self._plan.state / "node.kubeconfig"
        pki.issue("node", f"system:node:{NODE_NAME}", "system:nodes")
        pki.write_kubeconfig(kubeconfig, self._control_plane.server, "node")
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
            "address": NODE_ADDRESS,
            "tlsCertFile": str(pki.certificate("server")),
            "tlsPrivateKeyFile": str(pki.key("server")),
            "authentication": {"x509": {"clientCAFile": str(pki.certificate("ca"))}},
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "volumePluginDir": str(self._plan.state / "volume-plugins"),
            "imageGCHighThresholdPercent": 100,  # an image that is removed cannot be pulled again
            "evictionHard": {"memory.available": "100Mi"},
        }
        path = self._write("kubelet.json", json.dumps(config))
        self._start("kubelet", {"config": path, "kubeconfig": kubeconfig, "node-ip": NODE_ADDRESS})

    def _write(self, name: str, content: str) -> Path:
        path = self._plan.state / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
        return path


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)
