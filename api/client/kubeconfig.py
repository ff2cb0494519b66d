"""Find the cluster and our identity in it, through the official client's loaders."""

import base64
import os
import ssl
import tempfile
import threading
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from api.errors import SetupError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

# The official loader keeps its temporary files in a global table.
_loader_lock = threading.Lock()


@dataclass(frozen=True)
class Login:
    """Everything needed to send a request, until `expires`."""

    server: str
    context: str | None
    namespace: str
    tls: ssl.SSLContext
    tls_material: bytes = field(repr=False)
    authorization: str | None = field(repr=False)
    tls_server_name: str | None = None
    proxy: str | None = None
    from_plugin: bool = False
    expires: datetime | None = None


def own_namespace() -> str | None:
    """The namespace of the pod that this process runs in, if it runs in one."""
    try:
        return (_SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        return None


def load_login(kubeconfig: str | None, context: str | None) -> Login:
    """Use the given file, else $KUBECONFIG, else the pod's account, else ~/.kube/config."""
    # Imported here: it takes 0.4 s, which a command that talks to no cluster should not pay.
    from kubernetes.config.config_exception import ConfigException

    paths = kubeconfig or os.environ.get("KUBECONFIG")
    in_cluster = not paths and "KUBERNETES_SERVICE_HOST" in os.environ
    paths = paths or "~/.kube/config"
    try:
        with _loader_lock:
            return _from_service_account() if in_cluster else _from_kubeconfig(paths, context)
    except (ConfigException, yaml.YAMLError, OSError, ValueError) as error:
        cause = str(error).removeprefix("Invalid kube-config file. ")
    except (AttributeError, KeyError, TypeError):
        cause = "it does not have the layout of a kubeconfig"
    if in_cluster:
        raise SetupError(
            f"cannot use the pod's service account: {cause}",
            "Mount its token, or pass --kubeconfig.",
        )
    raise SetupError(
        f"cannot use kubeconfig {paths}: {cause}",
        "Pass a working one with --kubeconfig; `sandboxctl up` writes one for a local cluster.",
    )


def _from_service_account() -> Login:
    from kubernetes.client.configuration import Configuration
    from kubernetes.config import incluster_config

    loaders: Any = incluster_config
    settings = Configuration()
    loaders.load_incluster_config(settings, try_refresh_token=False)
    return _login(settings, None, own_namespace() or "default")


def _from_kubeconfig(paths: str, context_name: str | None) -> Login:
    from kubernetes.client.configuration import Configuration
    from kubernetes.config import kube_config

    loaders: Any = kube_config
    config = loaders.KubeConfigMerger(paths).config
    if config is None:
        raise FileNotFoundError("no such file")
    if not (context_name := context_name or config.safe_get("current-context")):
        raise ValueError("it sets no current-context")
    context = config["contexts"].get_with_name(context_name)["context"]
    issued = _run_plugin(config, context)
    settings = Configuration()
    settings.host = ""
    # The loader puts inline keys in files. They are gone once the TLS context has read them.
    with tempfile.TemporaryDirectory() as scratch:
        loaders.KubeConfigLoader(
            config, context_name, config_base_path=None, temp_file_path=scratch
        ).load_and_set(settings)
        return _login(settings, context_name, context.safe_get("namespace") or "default", issued)


def _run_plugin(config: Any, context: Any) -> dict[str, str] | None:
    """Swap the user's exec plugin for what it prints. The loader would swallow its errors."""
    from kubernetes.config import exec_provider

    entry = config["users"].get_with_name(context.safe_get("user"), safe=True)
    if entry is None or not (entry.safe_get("user") or {}).get("exec"):
        return None
    user, cluster = entry["user"], config["clusters"].get_with_name(context["cluster"])["cluster"]
    providers: Any = exec_provider
    issued: dict[str, str] = providers.ExecProvider(
        user["exec"], Path(user.path).resolve().parent, cluster
    ).run()
    del user.value["exec"]
    if "token" in issued:
        user.value["token"] = issued["token"]
    elif "clientCertificateData" not in issued or "clientKeyData" not in issued:
        raise ValueError("its exec plugin printed neither a token nor a certificate and key")
    for ours, theirs in (("certificate", "clientCertificateData"), ("key", "clientKeyData")):
        if theirs in issued:
            user.value[f"client-{ours}-data"] = base64.b64encode(issued[theirs].encode())
    return issued


def _login(
    settings: Any, context: str | None, namespace: str, issued: dict[str, str] | None = None
) -> Login:
    address = urlsplit(settings.host)
    if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
        raise ValueError(f"the server {settings.host!r} is not an http or https URL")
    files = [settings.ssl_ca_cert, settings.cert_file, settings.key_file]
    expiry = (issued or {}).get("expirationTimestamp")
    return Login(
        server=settings.host,
        context=context,
        namespace=namespace,
        tls=_tls_context(settings),
        tls_material=b"%d" % settings.verify_ssl
        + b"".join(Path(f).read_bytes() for f in files if f),
        # Token files usually end in a newline, which no header may hold.
        authorization=settings.api_key.get("BearerToken", "").strip() or None,
        tls_server_name=settings.tls_server_name,
        proxy=settings.proxy,
        from_plugin=issued is not None,
        expires=datetime.fromisoformat(expiry) if expiry else None,
    )


def _tls_context(settings: Any) -> ssl.SSLContext:
    # Not create_default_context: from Python 3.13 it refuses many clusters' older CAs.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if not settings.verify_ssl:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        elif settings.ssl_ca_cert:
            tls.load_verify_locations(settings.ssl_ca_cert)
        else:
            tls.load_default_certs()
        if settings.cert_file:
            tls.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except ssl.SSLError as error:
        raise ValueError(f"a certificate or key in it is not valid ({error.reason})") from None
    return tls
