"""The product's version. The build reads it from here."""

import os

VERSION = "0.1.0"
KUBERNETES_MINORS = range(30, 35)  # the tested releases of Kubernetes 1


def revision() -> str:
    """The commit that an image was built from. The Dockerfile sets it."""
    return os.environ.get("AGENT_SANDBOX_REVISION") or "unknown"
