"""The bodies of E2B's control calls, and what of them we cannot honour. No I/O."""

import re
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from api.sandboxes.command_env import encode_command_env
from dataplane.proxy.http import bad_request
from dataplane.router.e2b.errors import refused

S = TypeVar("S", bound=Struct)
Seconds: TypeAlias = Annotated[int, Meta(ge=0, le=100 * 366 * 86400)]
Retention: TypeAlias = Annotated[int, Meta(ge=1, le=100 * 366 * 86400)]

DEFAULT_TIMEOUT = 300
BY_POLICY = "a sandbox's network is set by its pool's policy, so use a pool with the one you need"

_LARGEST_METADATA_BYTES = 32 * 1024
_NOT_SERVED = {
    "mcp": "E2B's MCP gateway is not served here",
    "iam": "a sandbox gets credentials from its pool's policy",
    "volumeMounts": "a sandbox gets volumes from its pool's template",
}


class _Enabled(Struct):
    enabled: bool = False


class Create(Struct, rename="camel"):
    template_id: str = field(name="templateID")
    timeout: Seconds | None = None
    cpu_count: int | None = None
    memory_mb: int | None = field(name="memoryMB", default=None)
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _Enabled | None = None
    paused_retention_seconds: Retention | None = None
    allow_internet_access: bool | None = field(name="allow_internet_access", default=None)
    network: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    secure: bool | None = None
    """Every sandbox is. The SDKs send the tokens that they are given."""

    def __post_init__(self) -> None:
        encode_command_env(self.env_vars or {})
        if len(msgspec.json.encode(self.metadata)) > _LARGEST_METADATA_BYTES:
            raise ValueError(f"metadata has {_LARGEST_METADATA_BYTES >> 10} KiB at most")
        if self.resumes_by_itself and not (self.auto_pause and self.auto_pause_memory):
            raise ValueError("autoResume needs autoPause, with memory")
        for name, value in (self.network or {}).items():
            if name == "allowPublicTraffic" and isinstance(value, bool):
                continue
            if value is False if name == "exposeLocalhostPorts" else value not in (None, {}):
                raise refused(f"network.{name[:50]} cannot be honoured: {BY_POLICY}.")

    @property
    def resumes_by_itself(self) -> bool:
        return bool(self.auto_resume and self.auto_resume.enabled)

    @property
    def is_public(self) -> bool:
        return bool((self.network or {}).get("allowPublicTraffic"))


class Connect(Struct, rename="camel"):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool = True


class Timeout(Struct):
    timeout: Seconds


class PausedRetention(Struct, rename="camel"):
    paused_retention_seconds: Retention | None


class Pause(Struct, rename="camel"):
    memory: bool = True
    require_healthy_guest: bool = False
    """It always is."""


class Fork(Struct):
    timeout: Seconds | None = None
    count: Annotated[int, Meta(ge=1, le=100)] = 1


class Snapshot(Struct):
    name: str = ""
    memory: bool = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{0,100}", self.name):
            raise ValueError("a snapshot's name has up to 100 letters, digits, '.', '_' and '-'")


class Link(Struct, rename="camel"):
    port: Annotated[int, Meta(ge=1, le=65535)]
    seconds: int = 3600

    def __post_init__(self) -> None:
        if not 0 < self.seconds <= 30 * 86400:
            raise ValueError("a link lasts from a second to 30 days")


def decode(body: bytes, shape: type[S]) -> S:
    """A field that we do not know is refused, unless it asks for nothing."""
    try:
        given = msgspec.json.decode(body.strip() or b"{}", type=dict[str, Any] | None) or {}
        for name in given.keys() - shape.__struct_encode_fields__:
            if given[name]:
                cause = _NOT_SERVED.get(name, "this server does not know it for this call")
                raise refused(f"{name[:50]} cannot be honoured: {cause}.")
        return msgspec.convert(given, shape)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"Cannot read the request: {error}") from None
