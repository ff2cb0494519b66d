"""Asks a node's kubelet what its pods use. That is the kernel's count, which no pod can alter.

It asks as an account that may do nothing else, since whoever controls the node gets that token.
"""

import time
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from api import Client, Key
from dataplane.router.settings import Settings

_TOKEN_SECONDS = 3600
_TIMEOUT_SECONDS = 10
_LARGEST_RESPONSE_BYTES = 8 * 2**20
_CPU, _MEMORY = "pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes"


class Reading(NamedTuple):
    at: float
    cpu_seconds: float
    """Since the pod started."""
    memory_bytes: float


class Kubelets:
    def __init__(self, client: Client, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._client, self._settings, self._session = client, settings, session
        self._token, self._renew_at = "", 0.0
        self._urls: dict[str, URL] = {}

    async def renew_token(self) -> None:
        if time.monotonic() >= self._renew_at:
            namespace = (
                self._settings.namespace or (await self._client.credentials.current()).namespace
            )
            name = self._settings.kubelet_account
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
            asked = {"spec": {"expirationSeconds": _TOKEN_SECONDS}}
            self._token = (await self._client.request("POST", path, asked))["status"]["token"]
            self._renew_at = time.monotonic() + _TOKEN_SECONDS / 10

    def forget_all_but(self, nodes: set[str]) -> None:
        self._urls = {node: url for node, url in self._urls.items() if node in nodes}

    async def read(self, node: str) -> dict[Key, Reading]:
        url = self._urls.pop(node, None) or await self._find(node)
        verified = (await self._client.credentials.current()).tls
        async with self._session.get(
            url,
            headers={"Authorization": f"Bearer {self._token}"},
            ssl=False if self._settings.kubelet_insecure_tls else verified,
            timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS),
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            body = bytearray()
            while chunk := await response.content.read(_LARGEST_RESPONSE_BYTES - len(body)):
                body += chunk
        self._urls[node] = url
        return readings_in(body.decode())

    async def _find(self, node: str) -> URL:
        status = (await self._client.request("GET", f"/api/v1/nodes/{node}"))["status"]
        addresses = {each["type"]: each["address"] for each in reversed(status["addresses"])}
        port = status["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        host = addresses["InternalIP"]
        return URL.build(scheme="https", host=host, port=port, path="/metrics/resource")


def readings_in(text: str) -> dict[Key, Reading]:
    of_pods = "\n".join(line for line in text.splitlines() if line.startswith((_CPU, _MEMORY)))
    families = text_string_to_metric_families(of_pods)
    samples = {
        (each.name, Key(each.labels["namespace"], each.labels["pod"])): each
        for family in families
        for each in family.samples
    }
    return {
        pod: Reading(float(cpu.timestamp or time.time()), cpu.value, memory.value)
        for (name, pod), cpu in samples.items()
        if name == _CPU and (memory := samples.get((_MEMORY, pod)))
    }
