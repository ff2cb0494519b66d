"""Find the cluster and our identity in it, as kubectl would.

The official client runs exec plugins. Importing any of it takes 18 MiB and 0.4 s, so a login that
only reads files does without. What kubectl would not accept is refused, with the reason.
"""

import base64
import contextlib
import json
import os
import ssl
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import yaml

from api.errors import SetupError
from api.model import Json
from api.proxies import is_loopback, proxy_to, proxy_url

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_DEFAULT_PATH = "~/.kube/config"
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_STATIC_CREDENTIALS = ("token", "tokenFile", "username", "client-key", "client-key-data")
_PROXY_SCHEMES = ("http", "https", "socks5")


@dataclass(frozen=True)
class Login:
    """Everything needed to send a request, until `expires`."""

    server: str
    context: str | None
    namespace: str
    tls: ssl.SSLContext
    tls_material: "TlsMaterial" = field(repr=False)
    authorization: str | None = field(repr=False)
    impersonation: tuple[tuple[str, str], ...] = ()
    """Headers, of which some repeat."""
    tls_server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    from_plugin: bool = False
    expires: datetime | None = None


class TlsMaterial(NamedTuple):
    """In PEM."""

    verify: bool = True
    authority: bytes = b""
    certificate: bytes = b""
    key: bytes = b""


def own_namespace() -> str | None:
    """The namespace of the pod that this process runs in, if it runs in one."""
    try:
        return (_SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError:
        return None


def load_login(kubeconfig: str | None, context: str | None) -> Login:
    """Use the given file, else $KUBECONFIG, else ~/.kube/config, else the pod's account."""
    paths = kubeconfig or os.environ.get("KUBECONFIG")
    chosen = paths or context or os.path.exists(_expanded(_DEFAULT_PATH))  # noqa: PTH110
    in_cluster = not chosen and "KUBERNETES_SERVICE_HOST" in os.environ
    paths = paths or _DEFAULT_PATH
    try:
        return _from_service_account() if in_cluster else _from_kubeconfig(paths, context)
    except (yaml.YAMLError, OSError, ValueError) as error:
        cause = str(error)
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
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise ValueError("KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is empty")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    authorization = _bearer((_SERVICE_ACCOUNT / "token").read_text())
    material = TlsMaterial(authority=(_SERVICE_ACCOUNT / "ca.crt").read_bytes())
    if not (authorization and material.authority):
        raise ValueError("its token or its ca.crt is empty")
    return Login(
        server=server,
        context=None,
        namespace=own_namespace() or "default",
        tls=_tls_context(material),
        tls_material=material,
        authorization=authorization,
        proxy=_proxy_to(server, {}),
    )


def _from_kubeconfig(paths: str, context_name: str | None) -> Login:
    current, entries = _merged(paths)
    if not (context_name := context_name or current):
        raise ValueError("it sets no current-context")
    context = _entry(entries, "context", context_name)
    cluster = _entry(entries, "cluster", context.get("cluster", ""))
    user = entries.get(("user", context.get("user", "")), {})
    server, impersonation = _server_of(cluster), _impersonation_of(user)
    if server.startswith("http:") and not is_loopback(urlsplit(server).hostname or ""):
        user = {}  # kubectl sends no credential in the clear
    if cluster.get("insecure-skip-tls-verify", True) is not True:  # as "false" in quotes is
        raise ValueError("insecure-skip-tls-verify must be true or false, without quotes")
    issued = _run_plugin(user, cluster)
    material = TlsMaterial(
        verify=not cluster.get("insecure-skip-tls-verify"),
        authority=_content(cluster, "certificate-authority"),
        certificate=issued.get("clientCertificateData", "").encode()
        or _content(user, "client-certificate"),
        key=issued.get("clientKeyData", "").encode() or _content(user, "client-key"),
    )
    expiry = issued.get("expirationTimestamp")
    return Login(
        server=server,
        context=context_name,
        namespace=context.get("namespace") or "default",
        tls=_tls_context(material),
        tls_material=material,
        authorization=_authorization_of({"token": issued["token"]} if "token" in issued else user),
        impersonation=impersonation,
        tls_server_name=cluster.get("tls-server-name"),
        proxy=_proxy_to(server, cluster),
        from_plugin=bool(issued),
        expires=datetime.fromisoformat(expiry) if expiry else None,
    )


def _merged(paths: str) -> tuple[str, dict[tuple[str, str], Json]]:
    """The current context, and each entry by its sort and name. The first file to set one wins.

    The official merger lets the last file choose the context, and refuses an empty file.
    """
    listed = [paths] if Path(paths).is_file() else filter(None, paths.split(os.pathsep))
    if not (files := [path for text in listed if (path := _expanded(text)).exists()]):
        raise FileNotFoundError("no such file")
    current: str = ""
    entries: dict[tuple[str, str], Json] = {}
    for path in files:
        # libyaml, of which Go's parser is a port, also reads UTF-16, and JSON with tabs.
        config = yaml.load(path.read_bytes(), yaml.CSafeLoader) or {}
        current = current or config.get("current-context") or ""
        for sort in ("cluster", "context", "user"):
            for item in config.get(f"{sort}s") or ():
                fields = _anchored(item.get(sort) or {}, path.absolute().parent)
                entries.setdefault((sort, item["name"]), fields)
    return current, entries


def _expanded(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises for a user with no home


def _anchored(fields: Json, folder: Path) -> Json:
    """Without its empty fields, and with paths that start at the kubeconfig's folder."""
    kept = {name: value for name, value in fields.items() if value}
    if "/" in kept.get("exec", {}).get("command", ""):
        kept["exec"] = kept["exec"] | {"command": str(folder / kept["exec"]["command"])}
    return kept | {name: str(folder / kept[name]) for name in _PATH_FIELDS if name in kept}


def _entry(entries: dict[tuple[str, str], Json], sort: str, name: str) -> Json:
    if (sort, name) not in entries:
        others = ", ".join(str(other) for each, other in entries if each == sort) or "none"
        raise ValueError(f"it has no {sort} with name {name} (it has {others[:300]})")
    return entries[sort, name]


def _server_of(cluster: Json) -> str:
    written = cluster.get("server", "")
    server = (written if "://" in written else f"http://{written}").rstrip("/")
    address = urlsplit(server)
    if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
        raise ValueError(f"the server {written!r} is not an http or https URL")
    return server


def _proxy_to(server: str, cluster: Json) -> str | None:
    if not (chosen := cluster.get("proxy-url") or proxy_to(server)):
        return None
    proxy = proxy_url(chosen, _PROXY_SCHEMES)
    if proxy.startswith("socks5:") and "tls-server-name" in cluster:
        raise ValueError("tls-server-name cannot be used through a socks5 proxy")
    return proxy


def _impersonation_of(user: Json) -> tuple[tuple[str, str], ...]:
    headers = [
        *([("Impersonate-Uid", str(user["as-uid"]))] if "as-uid" in user else []),
        *(("Impersonate-Group", group) for group in user.get("as-groups", ())),
        *(
            (f"Impersonate-Extra-{quote(key, safe='')}", value)
            for key, values in user.get("as-user-extra", {}).items()
            for value in values
        ),
    ]
    if "as" in user:
        return (("Impersonate-User", user["as"]), *headers)
    if headers:
        raise ValueError("as-uid, as-groups and as-user-extra need a user in `as`")
    return ()


def _run_plugin(user: Json, cluster: Json) -> dict[str, str]:
    """What the user's exec plugin prints. kubectl runs none beside another credential."""
    if "exec" not in user or any(name in user for name in _STATIC_CREDENTIALS):
        return {}
    from kubernetes.config import config_exception, exec_provider, kube_config

    providers: Any = exec_provider
    node: Any = kube_config.ConfigNode
    plugin, described = user["exec"], dict(cluster)
    if described.pop("certificate-authority", None):
        authority = _content(cluster, "certificate-authority")
        described["certificate-authority-data"] = base64.b64encode(authority).decode()
    try:
        provider = providers.ExecProvider(node("exec", plugin), None, node("cluster", described))
        issued: dict[str, str] = provider.run()
    except config_exception.ConfigException as error:
        raise ValueError(str(error).removeprefix("Invalid kube-config file. ")) from None
    except FileNotFoundError:
        hint = f". {' '.join(plugin['installHint'].split())}" if plugin.get("installHint") else ""
        raise ValueError(f"its exec plugin {plugin['command']} was not found{hint}") from None
    if "token" not in issued and not {"clientCertificateData", "clientKeyData"} <= issued.keys():
        raise ValueError("its exec plugin printed neither a token nor a certificate and key")
    return issued


def _authorization_of(user: Json) -> str | None:
    """In kubectl's order."""
    if "tokenFile" in user:
        return _bearer(Path(user["tokenFile"]).read_text())
    if "token" in user:
        return _bearer(user["token"])
    if "username" in user:
        pair = f"{user['username']}:{user.get('password', '')}"
        return f"Basic {base64.b64encode(pair.encode()).decode()}"
    return _bearer(_id_token(user["auth-provider"])) if "auth-provider" in user else None


def _bearer(token: str) -> str | None:
    """Token files usually end in a newline, which no header may hold."""
    return f"Bearer {token.strip()}" if token.strip() else None


def _id_token(provider: Json) -> str:
    """We do not refresh it: that would spend the refresh token that kubectl has stored."""
    if provider["name"] != "oidc":
        raise ValueError(f"the auth-provider {provider['name']} is obsolete; use an exec plugin")
    token: str = provider["config"].get("id-token", "")
    with contextlib.suppress(IndexError, KeyError, ValueError):
        if json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] > time.time():
            return token
    raise ValueError("its OIDC id-token has expired; any kubectl command will refresh it")


def _content(entry: Json, name: str) -> bytes:
    if f"{name}-data" in entry:
        return base64.b64decode(entry[f"{name}-data"])
    return Path(entry[name]).read_bytes() if name in entry else b""


def _tls_context(material: TlsMaterial) -> ssl.SSLContext:
    if material.authority and not material.verify:
        raise ValueError("it has both a certificate-authority and insecure-skip-tls-verify")
    # Not create_default_context: from Python 3.13 it refuses many clusters' older CAs.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a cluster's CA may be an intermediate
    try:
        if not material.verify:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        elif material.authority:
            with as_file(material.authority) as path:
                tls.load_verify_locations(path)
        else:
            tls.load_default_certs()
        if material.certificate:
            with as_file(material.certificate + b"\n" + material.key) as path:
                tls.load_cert_chain(path, password="")
    except ssl.SSLError as error:
        raise ValueError(f"a certificate or key in it is not valid ({error.reason})") from None
    return tls


@contextlib.contextmanager
def as_file(content: bytes) -> Iterator[str]:
    """OpenSSL reads keys only from files, and our pods have no folder that they may write to."""
    in_memory = hasattr(os, "memfd_create")
    with (
        os.fdopen(os.memfd_create("pem"), "w+b") if in_memory else tempfile.TemporaryFile() as file
    ):
        file.write(content)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
