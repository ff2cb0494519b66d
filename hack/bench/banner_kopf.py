"""examples/banner on kopf, set up as well as we know how: `kopf run --standalone -A` this file."""

import os
from typing import Any

import kopf

from api import AlreadyExists, Client, ConfigMap, Key, ObjectMeta, OwnerReference
from api.clock import utc_now

_BANNERS = ("demo.example.com", "v1", "banners")


@kopf.on.login()
def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
    return kopf.login_with_kubeconfig(**arguments)


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    if "UNTUNED" not in os.environ:
        settings.posting.enabled = False
        # By default it works on every object at once.
        settings.queueing.worker_limit, settings.queueing.idle_timeout = 50, 0.1
    # kopf has no client. With ours, the two differ only in the framework.
    memo.client = Client(os.environ["KUBECONFIG"])


@kopf.on.create(*_BANNERS)
@kopf.on.update(*_BANNERS)
async def publish(body: kopf.Body, patch: kopf.Patch, memo: kopf.Memo, **_: Any) -> None:
    name, namespace = body.meta["name"], body.meta["namespace"]
    owner = OwnerReference(
        api_version=body["apiVersion"],
        kind="Banner",
        name=name,
        uid=body.meta["uid"],
        controller=True,
        block_owner_deletion=True,
    )
    metadata = ObjectMeta(name=name, namespace=namespace, owner_references=(owner,))
    data = {"text": body.spec["text"]}
    try:
        await memo.client.create(ConfigMap(metadata=metadata, data=data))
    except AlreadyExists:
        await memo.client.patch(ConfigMap, Key(namespace, name), {"data": data})
    ready = {"type": "Ready", "status": "True", "reason": "Published", "message": ""}
    stamps = {
        "lastTransitionTime": utc_now().isoformat(),
        "observedGeneration": body.meta["generation"],
    }
    patch.status["conditions"] = [ready | stamps]
