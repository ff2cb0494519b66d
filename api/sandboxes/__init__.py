"""The four kinds of the sandbox API, in v1beta1."""

from api.resource import Resource
from api.sandboxes.claim import SandboxClaim
from api.sandboxes.sandbox import Sandbox
from api.sandboxes.template import SandboxTemplate
from api.sandboxes.warmpool import SandboxWarmPool

KINDS: tuple[type[Resource], ...] = (Sandbox, SandboxClaim, SandboxTemplate, SandboxWarmPool)
