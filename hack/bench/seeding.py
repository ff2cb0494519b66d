"""Copy one bound sandbox thousands of times, straight into etcd: the API server would take long."""

import base64
import json
import uuid
from collections.abc import Iterator

import aiohttp

from api import Client, Pod, Resource, Sandbox, SandboxClaim
from api.client.client import object_path
from api.model import Json
from api.sandboxes import names

_COPIES_PER_TRANSACTION = 40  # of three objects each; etcd allows 128 operations


class Prototype:
    """A settled claim with its Sandbox and Pod, as the controller under test left them."""

    def __init__(self, claim: Resource, sandbox: Resource, pod: Resource, texts: list[str]) -> None:
        self._objects = claim, sandbox, pod
        self._texts = texts

    @classmethod
    async def of(cls, client: Client, claim: SandboxClaim) -> "Prototype":
        assert claim.sandbox_key
        sandbox, pod = [await client.get(kind, claim.sandbox_key) for kind in (Sandbox, Pod)]
        texts = []
        for obj in (claim, sandbox, pod):
            whole = await client.request("GET", object_path(obj.info, obj.key))
            del whole["metadata"]["resourceVersion"]  # etcd's revision stands for it
            texts.append(json.dumps(whole))
        return cls(claim, sandbox, pod, texts)

    def copy(self, number: int, namespace: str) -> Iterator[tuple[str, str]]:
        """Each object's key in etcd, and its JSON."""
        claim, sandbox, _ = self._objects
        renamed = {claim.name: f"settled-{number}", sandbox.name: f"python-{number:05}"}
        changes = {
            **{f'"{old}"': f'"{new}"' for old, new in renamed.items()},
            **{obj.uid: str(uuid.uuid4()) for obj in self._objects},
            names.name_hash(sandbox.name): names.name_hash(renamed[sandbox.name]),
            f'"namespace": "{claim.namespace}"': f'"namespace": "{namespace}"',
        }
        for obj, text in zip(self._objects, self._texts, strict=True):
            for old, new in changes.items():
                text = text.replace(old, new)
            kind = "/".join(filter(None, [obj.info.group, obj.info.plural]))
            yield f"/registry/{kind}/{namespace}/{renamed[obj.name]}", text


async def seed(etcd: str, prototype: Prototype, numbers: range, namespace: str) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for start in range(0, len(numbers), _COPIES_PER_TRANSACTION):
            batch = numbers[start : start + _COPIES_PER_TRANSACTION]
            puts = [_put(*entry) for number in batch for entry in prototype.copy(number, namespace)]
            async with session.post(f"{etcd}/v3/kv/txn", json={"success": puts}) as response:
                await response.read()


def _put(key: str, text: str) -> Json:
    key, value = (base64.b64encode(part.encode()).decode() for part in (key, text))
    return {"requestPut": {"key": key, "value": value}}
