"""The names that sandboxd shares with our other programs. It loads no sandbox kind."""

import base64

import msgspec

TRANSPARENT_PROXY_VARIABLE = "SANDBOX_TRANSPARENT_PROXY"
LOCAL_NAME_SERVER = "127.0.0.53"  # where that serves names
JAVA_TRUST_STORE = "/etc/sandbox-egress/truststore.p12"
# On a request, percent-encoded: how the sandbox last lost its processes.
RESTART_HEADER = "x-sandbox-restart"
TIMEOUT_HEADER = "x-sandbox-timeout"  # the seconds for which the caller waits
OLDEST_LANDLOCK = 3  # before that version, a read-only file could still be truncated
PASSIVE_HEADER = "x-sandbox-passive"  # on a request that does not count as use
COMMAND_ENV_HEADER = "x-sandbox-command-env"  # a claim's variables, as JSON in base64
MOST_COMMAND_ENV_BYTES = 32 * 1024
# Only the router's E2B API sends it. The paths under the prefix reach files outside the root.
E2B_HEADER, E2B_PREFIX = "x-sandbox-e2b", "/e2b"
INTERPRETER_PREFIX = "/v1/interpreter"
KERNEL_IMPORTS_VARIABLE = "SANDBOX_KERNEL_IMPORTS"

SERVICES_VARIABLE = "SANDBOX_SERVICES"
SERVICE_NAME = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
MOST_SERVICES = 32

PACKED_FILE = "workspace.tar"  # in a snapshot's volume
LONGEST_HOLD_SECONDS = 30  # for which a sandbox stays paused for a CSI driver


def command_env_header(as_json: str) -> str:
    return base64.b64encode(as_json.encode()).decode()


class FreezeRules(msgspec.Struct, rename="camel", frozen=True):
    after_seconds: int
    with_jobs: bool = False


class FreezeState(msgspec.Struct, frozen=True):
    frozen: bool
    jobs: bool = False
    """Background jobs are among what is frozen."""
    use: str = ""
    """The kind of use that keeps it from freezing."""


class CopyOutcome(msgspec.Struct, rename="camel"):
    paused_seconds: float
