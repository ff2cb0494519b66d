"""What pods mount, which the cache does not hold."""

from api import Model, Pod, Resource, Sandbox, unpack
from api.core import WholePod
from api.sandboxes.sandbox import volume_key
from api.sandboxes.workspace import workspace_outlives_pod
from controller import Context

VOLUME_IN_USE = "VolumeInUse"


class _Claim(Model):
    claim_name: str = ""


class _Volume(Model):
    persistent_volume_claim: _Claim = _Claim()


class _Spec(Model):
    volumes: tuple[_Volume, ...] = ()


class _MountingPod(Resource, kind="Pod", group="", version="v1"):
    spec: _Spec = _Spec()


async def keeps_workspace(pod: Pod, sandbox: Sandbox, ctx: Context) -> bool:
    """A mount that was added to the template after this pod started does not hold its files."""
    whole = await ctx.fetch(WholePod, pod.key)
    return whole is None or workspace_outlives_pod(sandbox, unpack(whole.spec))


async def why_in_use(sandbox: Sandbox, ctx: Context) -> str:
    """Names another pod, whose writes an archive would miss. One that has ended holds PVCs too."""
    ours = {volume_key(sandbox, each).name for each in sandbox.spec.volume_claim_templates}
    for pod in await ctx.fetch_all(_MountingPod, sandbox.namespace) if ours else ():
        if all(owner.uid != sandbox.uid for owner in pod.metadata.owner_references):
            for name in ours & {v.persistent_volume_claim.claim_name for v in pod.spec.volumes}:
                return f'pod "{pod.name}" mounts PVC "{name}"'
    return ""
