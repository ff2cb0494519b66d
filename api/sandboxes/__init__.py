"""The four kinds of the sandbox API, in v1beta1, and those that we add."""

from api.resource import Resource
from api.sandboxes.activity import SandboxActivity
from api.sandboxes.claim import SandboxClaim
from api.sandboxes.copy import SandboxCopy
from api.sandboxes.key import SandboxKey
from api.sandboxes.policy import SandboxPolicy
from api.sandboxes.sandbox import Sandbox
from api.sandboxes.short_form import ShortSandbox
from api.sandboxes.snapshot import SandboxFork, SandboxRollback, SandboxSnapshot
from api.sandboxes.template import SandboxTemplate
from api.sandboxes.warmpool import SandboxWarmPool

KINDS: tuple[type[Resource], ...] = (Sandbox, SandboxClaim, SandboxTemplate, SandboxWarmPool)
ADDED_KINDS: tuple[type[Resource], ...] = (ShortSandbox, SandboxPolicy)
SNAPSHOT_KINDS: tuple[type[Resource], ...] = (
    SandboxSnapshot,
    SandboxFork,
    SandboxRollback,
    SandboxCopy,
)
ALL_KINDS: tuple[type[Resource], ...] = (
    *KINDS,
    *ADDED_KINDS,
    SandboxActivity,
    *SNAPSHOT_KINDS,
    SandboxKey,
)
