"""Find another pod that uses a Sandbox's volumes, whose writes an archive would miss."""

from api import Model, Resource, Sandbox
from api.sandboxes.sandbox import volume_key
from controller.runtime.context import Context

VOLUME_IN_USE = "VolumeInUse"


class _Claim(Model):
    claim_name: str = ""


class _Volume(Model):
    persistent_volume_claim: _Claim = _Claim()


class _Spec(Model):
    volumes: tuple[_Volume, ...] = ()


class _MountingPod(Resource, kind="Pod", group="", version="v1"):
    spec: _Spec = _Spec()


async def why_in_use(sandbox: Sandbox, ctx: Context) -> str:
    """Read live: the cache may hold only our own pods. One that has ended still holds its PVCs."""
    ours = {volume_key(sandbox, each).name for each in sandbox.spec.volume_claim_templates}
    for pod in await ctx.fetch_all(_MountingPod, sandbox.namespace) if ours else ():
        if all(owner.uid != sandbox.uid for owner in pod.metadata.owner_references):
            for name in ours & {v.persistent_volume_claim.claim_name for v in pod.spec.volumes}:
                return f'pod "{pod.name}" mounts PVC "{name}"'
    return ""
