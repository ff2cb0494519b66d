"""What the controller and the install know of our two images."""

from api.version import VERSION

CONTROL_IMAGE = f"localhost/agent-sandbox-py:{VERSION}"
RUNTIME_IMAGE = f"localhost/agent-sandbox-py-runtime:{VERSION}"
RUNTIME_USER = 1000
WORKSPACE = "/workspace"
SANDBOXD = "/usr/local/bin/sandboxd"
SANDBOXD_PORTS = (8080, 8888, 9090)
SANDBOXD_LAST_PORT = 8888  # it opens once the others have
FILESYSTEM_VARIABLE = "SANDBOX_FILESYSTEM"
NO_LANDLOCK = "sandboxd: cannot enforce the filesystem rules: "
