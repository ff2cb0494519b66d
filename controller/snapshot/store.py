"""A snapshot's store: a Sandbox that runs only sandboxd, on a volume with the snapshot's files.

As any Sandbox, it has a policy, loses its pod when it is idle, and is woken by the router. No
user's request reaches it.
"""

from api import (
    IdleRules,
    Key,
    PodTemplate,
    Sandbox,
    SandboxPolicy,
    SandboxPolicySpec,
    SandboxSpec,
    VolumeClaimTemplate,
    VolumeMetadata,
)
from api.model import Json
from api.sandboxes import names
from api.sandboxes.images import RUNTIME_USER, SANDBOXD, WORKSPACE, pull_secret_field
from api.sandboxes.snapshot import SandboxSnapshot
from api.sandboxes.volume_snapshots import data_source
from controller import Context, child_of
from controller.settings import Settings
from controller.snapshot.progress import create_or_fail
from controller.snapshot.source import Source, decode_source

_VOLUME = "files"
_SIZE_WITHOUT_A_VOLUME = "10Gi"
_IDLE = IdleRules(suspend_after="1m", wait_for_jobs=False)
_RESOURCES = {
    "requests": {"cpu": "10m", "memory": "64Mi"},
    "limits": {"cpu": "1", "memory": "256Mi"},
}


def store_key(snapshot: SandboxSnapshot) -> Key:
    """With its UID, so that it never meets the volume of an earlier snapshot of that name."""
    return Key(snapshot.namespace, f"{snapshot.name[:44].rstrip('-')}-store-{snapshot.uid[:8]}")


async def ensure_store(snapshot: SandboxSnapshot, settings: Settings, ctx: Context) -> Sandbox:
    key, source = store_key(snapshot), decode_source(snapshot.status.source)
    if ctx.cache.get(SandboxPolicy, key) is None:
        accepted = source.accepted_network_policies
        rules = SandboxPolicySpec(idle=_IDLE, accept_network_policies=accepted)
        await create_or_fail(SandboxPolicy(metadata=child_of(snapshot, key.name), spec=rules), ctx)
    if (store := ctx.cache.get(Sandbox, key)) is None:
        labels = {names.POLICY: key.name, names.SNAPSHOT_STORE: snapshot.name}
        spec = SandboxSpec(
            pod_template=PodTemplate(spec=_pod(snapshot, source, settings)),
            volume_claim_templates=(_volume(snapshot, source),),
            failed_pod_policy="Recreate",
        )
        metadata = child_of(snapshot, key.name, labels=labels)
        store = await create_or_fail(Sandbox(metadata=metadata, spec=spec), ctx)
    return store


def _pod(snapshot: SandboxSnapshot, source: Source, settings: Settings) -> Json:
    container = {
        "name": "store",
        "image": settings.runtime_image,
        "command": [SANDBOXD, "--snapshot-store"],
        "resources": _RESOURCES,
        "volumeMounts": [{"name": _VOLUME, "mountPath": WORKSPACE}],
    }
    identity: Json = {"runAsUser": RUNTIME_USER, "fsGroup": RUNTIME_USER}
    if snapshot.status.method == "CSI":  # an fsGroup would change the files' modes
        identity = {"runAsUser": source.user}
    return {
        "containers": [container],
        "enableServiceLinks": False,
        "securityContext": {
            **({} if settings.platform.openshift else identity),
            "fsGroupChangePolicy": "OnRootMismatch",
        },
        **pull_secret_field([*settings.image_pull_secrets, *source.pull_secrets]),
    }


def _volume(snapshot: SandboxSnapshot, source: Source) -> VolumeClaimTemplate:
    size = source.volume.size if source.volume else _SIZE_WITHOUT_A_VOLUME
    spec: Json = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    if source.volume and source.volume.storage_class:
        spec["storageClassName"] = source.volume.storage_class
    if snapshot.status.method == "CSI":
        spec |= data_source(snapshot.status.volume_snapshot)
    return VolumeClaimTemplate(metadata=VolumeMetadata(name=_VOLUME), spec=spec)
