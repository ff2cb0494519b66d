"""What the controller and the install know of our images."""

from collections.abc import Iterable

from api.version import VERSION

REGISTRY = "localhost"  # `make dist` rewrites this line
CONTROL_IMAGE = f"{REGISTRY}/agent-sandbox-py:{VERSION}"
CONTROL_USER = 65532
RUNTIME_IMAGE = f"{REGISTRY}/agent-sandbox-py-runtime:{VERSION}"
INTERPRETER_IMAGE = f"{REGISTRY}/agent-sandbox-py-interpreter:{VERSION}"
RUNTIME_USER = 1000
WORKSPACE = "/workspace"
SANDBOXD = "/usr/local/bin/sandboxd"
SANDBOXD_PORTS = (8080, 8888, 9090)
SANDBOXD_LAST_PORT = 8888  # it opens once the others have
FILESYSTEM_VARIABLE = "SANDBOX_FILESYSTEM"
# In the runtime image: sandboxd with its own Python and C library, which runs in any image.
PORTABLE_RUNTIME = "/opt/sandboxd-portable"
NO_LANDLOCK = "sandboxd: cannot enforce the filesystem rules: "


def pull_secret_field(names: Iterable[str]) -> dict[str, list[dict[str, str]]]:
    """For a pod spec. A pod that names none gets those of its ServiceAccount."""
    references = [{"name": name} for name in dict.fromkeys(names)]
    return {"imagePullSecrets": references} if references else {}
