"""What is recorded of the sandbox that a snapshot or a fork is made from. No I/O."""

from collections.abc import Mapping
from datetime import datetime

import msgspec

from api import (
    EMPTY,
    Key,
    Model,
    ObjectMeta,
    PersistentVolumeClaim,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxPolicySpec,
    ShortSandbox,
    ShortSandboxSpec,
    unpack,
)
from api.model import Json
from api.sandboxes import names
from api.sandboxes.command_env import is_env_for_commands
from api.sandboxes.deadline import requested_deadline
from api.sandboxes.hibernation import is_held
from api.sandboxes.policy import first_written, policy_named_by
from api.sandboxes.sandbox import is_unclaimed, volume_key
from api.sandboxes.workspace import (
    holding_volume,
    is_workspace_shared,
    workspace_of,
    workspace_volume,
)
from controller import Cache
from controller.podsecurity.sandbox_policy import fingerprint, policy_of
from controller.snapshot.progress import Failed


class Volume(Model):
    """The PVC that holds exactly the workspace."""

    name: str
    size: str
    storage_class: str | None = None


class Source(Model):
    """A snapshot keeps this in its status, as JSON. Later releases must be able to read it."""

    name: str
    uid: str
    confinement: str
    """Equal for two sandboxes that are under the same rules."""
    claim: SandboxClaimSpec | None = None
    short_form: ShortSandboxSpec | None = None
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    volume: Volume | None = None
    other_volumes: tuple[str, ...] = ()
    user: int | None = None
    """Whom its pod runs as, if its spec says."""
    accepted_network_policies: tuple[str, ...] = ()
    pull_secrets: tuple[str, ...] = ()

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()

    def new_fork(
        self, metadata: ObjectMeta, now: datetime, deletion: datetime | None = None
    ) -> SandboxClaim | ShortSandbox:
        """It has none of the source's own labels, by which others may know that, nor its Secret."""
        metadata = metadata.replace(
            labels={**self.labels, **metadata.labels},
            annotations={**self.annotations, **metadata.annotations},
        )
        chosen: Json = {"shutdown_time": deletion, "shutdown_policy": "Delete"} if deletion else {}
        if claim := self.claim:
            deadline = _if_ahead(claim.lifecycle.shutdown_time, now)
            lifecycle = claim.lifecycle.replace(shutdown_time=deadline).replace(**chosen)
            return SandboxClaim(metadata=metadata, spec=claim.replace(lifecycle=lifecycle))
        if short := self.short_form:
            deadline = _if_ahead(short.shutdown_time, now)
            spec = short.replace(operating_mode="Running", shutdown_time=deadline).replace(**chosen)
            return ShortSandbox(metadata=metadata, spec=spec)
        raise Failed(
            "NotForkable",
            f'Sandbox "{self.name}" is of no claim or short form, and may hold an identity',
        )


def decode_source(text: str) -> Source:
    return msgspec.json.decode(text, type=Source)


def source_of(sandbox: Sandbox, cache: Cache) -> Source:
    owner, policy = _owner_of(sandbox, cache), policy_of(sandbox, cache)
    pod = unpack(sandbox.spec.pod_template.spec)
    context = pod.get("securityContext", {}) | pod["containers"][0].get("securityContext", {})
    volumes = sandbox.spec.volume_claim_templates
    source = Source(
        name=sandbox.name,
        uid=sandbox.uid,
        confinement=confinement_of(sandbox, cache),
        volume=_volume_of(sandbox, cache),
        other_volumes=tuple(v.metadata.name for v in volumes if v is not holding_volume(sandbox)),
        user=(policy and policy.spec.process.run_as_user) or context.get("runAsUser"),
        accepted_network_policies=policy.spec.accept_network_policies if policy else (),
        pull_secrets=tuple(filter(None, (s.get("name") for s in pod.get("imagePullSecrets", ())))),
    )
    if isinstance(owner, SandboxClaim):
        marks = {names.ENV_FOR_COMMANDS: "true"} if is_env_for_commands(owner) else {}
        return source.replace(
            claim=_as_its_author_wrote(owner), labels=_policy_label(owner) | marks
        )
    if isinstance(owner, ShortSandbox):
        # Admission takes the controller's word for a copy, and may never have seen the original.
        age = {names.SOURCE_CREATED_AT: first_written(owner).isoformat()}
        return source.replace(short_form=owner.spec, labels=_policy_label(owner), annotations=age)
    return source


def _as_its_author_wrote(claim: SandboxClaim) -> SandboxClaimSpec:
    """Without what its pool did to its deadline. A fork starts its own count."""
    if (requested := requested_deadline(claim)) == claim.spec.lifecycle.shutdown_time:
        return claim.spec
    return claim.spec.replace(lifecycle=claim.spec.lifecycle.replace(shutdown_time=requested))


def confinement_of(sandbox: Sandbox, cache: Cache) -> str:
    owner, name = _owner_of(sandbox, cache), policy_named_by(sandbox)
    if isinstance(owner, ShortSandbox) and not (owner.spec.policy_ref or _policy_label(owner)):
        own = (owner.spec.policy or SandboxPolicySpec()).replace(idle=None)
        return f"a short form's own policy with the digest {fingerprint(own)}"
    if name is not None:
        return f'SandboxPolicy "{name}"'
    if sandbox.template_name:
        return f'the network rules of template "{sandbox.template_name}"'
    return f'whatever confines Sandbox "{sandbox.name}" ({sandbox.uid})'


def require_usable(sandbox: Sandbox | None, key: Key, request: Resource, now: datetime) -> Sandbox:
    """For one that a user names, to copy from or to."""
    if (
        sandbox is None
        or sandbox.deleting
        or is_unclaimed(sandbox)
        or names.SNAPSHOT_STORE in sandbox.labels
    ):
        cause = f'there is no Sandbox "{key.name}"; for a claim, give its status.sandbox.name'
        raise Failed("SandboxNotFound", cause)
    if sandbox.created > request.created:  # the author was checked against its predecessor
        raise Failed("SandboxNotFound", f'Sandbox "{key.name}" is newer than the request')
    if names.RUNS_IN in sandbox.annotations or names.SHORT_FORM in sandbox.annotations:
        raise Failed("NotSupported", f'Sandbox "{key.name}" has a dedicated namespace')
    if is_held(sandbox, now):
        cause = f'Sandbox "{key.name}" is suspended, or has ended; resume it first'
        raise Failed("SandboxSuspended", cause)
    return sandbox


def require_own_workspace(sandbox: Sandbox) -> None:
    """For one whose files are to be replaced."""
    if is_workspace_shared(sandbox):
        raise Failed(
            "WorkspaceShared",
            f'{workspace_of(sandbox)} of Sandbox "{sandbox.name}" is on a shared volume',
        )


def _owner_of(sandbox: Sandbox, cache: Cache) -> SandboxClaim | ShortSandbox | None:
    owner: SandboxClaim | ShortSandbox | None = None
    if key := sandbox.controller_key(ShortSandbox):
        owner = cache.get(ShortSandbox, key)
    elif (key := sandbox.controller_key(SandboxClaim)) and cache.tracked(SandboxClaim):
        owner = cache.get(SandboxClaim, key)
    return owner if owner and sandbox.controlled_by(owner) else None


def _volume_of(sandbox: Sandbox, cache: Cache) -> Volume | None:
    if (template := workspace_volume(sandbox)) is None:
        return None
    found = cache.get(PersistentVolumeClaim, volume_key(sandbox, template))
    spec: Json = unpack((found or template).spec)
    size = str(spec.get("resources", {}).get("requests", {}).get("storage", ""))
    name = volume_key(sandbox, template).name
    return Volume(name=name, size=size, storage_class=spec.get("storageClassName"))


def _policy_label(obj: SandboxClaim | ShortSandbox) -> dict[str, str]:
    name = policy_named_by(obj)
    return {} if name is None else {names.POLICY: name}


def _if_ahead(deadline: datetime | None, now: datetime) -> datetime | None:
    return deadline if deadline and deadline > now else None
