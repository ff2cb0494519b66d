"""A tenant's storage: the Secret that names it, mounted as one file for each key, and its bucket.

`Bucket` does what restic does not: list, remove, and fail fast.
"""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from api.proxies import proxy_to, proxy_url
from dataplane.archiver import Failure

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config

_SECRET = 'the Secret "sandbox-archive"'
_KEYS = ("accessKeyId", "secretAccessKey")
# EKS sets one of these for IRSA or Pod Identity. With neither, S3 libraries take the node's role.
_WORKLOAD_IDENTITY = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
_AWS_ENDPOINT = re.compile(
    r"https://s3(?:[.-](?!fips)([-a-z0-9]+))?(\.amazonaws\.com(?:\.cn)?)(:443)?"
)
_QUICK_TIMEOUT = timedelta(seconds=3)
_SEGMENT = r"\w[-\w.]*"
_TIMEOUT = timedelta(seconds=10)
_MOST_ROUNDS = 5
_CONNECTION_ATTEMPTS, _CONNECTION_INTERVAL_SECONDS = 30, 0.1
_PAUSE = timedelta(seconds=0.2)


@dataclass(frozen=True)
class Storage:
    endpoint: str
    bucket: str
    prefix: str
    """It ends with the tenant, so no ID can name another tenant's archive."""
    region: str
    certificate: Path | None
    key_id: str = field(repr=False)
    """Empty with workload identity."""
    key: str = field(repr=False)
    session_token: str = field(repr=False)
    proxy: str = field(repr=False)
    password: str = field(repr=False)


def read_storage(folder: Path, namespace: str) -> Storage:
    given = {name: _read(folder / name) for name in ("url", *_KEYS, "password")}
    if not any(given.values()):
        raise _unusable(f"{_SECRET} does not exist in namespace {namespace}")
    keyless = not any(given[name] for name in _KEYS)
    optional = _KEYS if keyless and any(map(os.environ.get, _WORKLOAD_IDENTITY)) else ()
    if missing := [name for name, value in given.items() if not (value or name in optional)]:
        hint = ", and the ServiceAccount sandbox-archiver gives no workload identity"
        raise _unusable(f"{_SECRET} lacks {', '.join(missing)}{hint * (keyless and not optional)}")
    try:
        proxy = (written := _read(folder / "proxy")) and proxy_url(written, ("http", "https"))
    except ValueError as error:
        raise _unusable(f"in {_SECRET}, {error}") from None
    endpoint, bucket, prefix = _split(given["url"])
    tenant = _read(folder / "tenant") or namespace
    if not re.fullmatch(_SEGMENT, tenant, re.ASCII):
        raise _unusable(f"the tenant in {_SECRET} must be one word, such as a namespace's name")
    on_aws = _AWS_ENDPOINT.fullmatch(endpoint)
    return Storage(
        endpoint=endpoint,
        bucket=bucket,
        prefix="/".join([*prefix, tenant]),
        region=_read(folder / "region") or (on_aws and on_aws[1]) or "us-east-1",
        certificate=folder / "ca.crt" if _read(folder / "ca.crt") else None,
        key_id=given["accessKeyId"],
        key=given["secretAccessKey"],
        session_token=_read(folder / "sessionToken"),
        proxy=proxy,
        password=given["password"],
    )


def _split(url: str) -> tuple[str, str, list[str]]:
    """The URL is never quoted back, because people put keys in URLs."""
    try:
        parts = urlsplit(url)
        segments = parts.path.strip("/").split("/")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        plain = not (parts.query or parts.fragment or "@" in parts.netloc)
        if sound and plain and all(re.fullmatch(_SEGMENT, s, re.ASCII) for s in segments):
            return f"{parts.scheme}://{parts.netloc}", segments[0], segments[1:]
    except ValueError:
        pass
    raise _unusable(f"the url in {_SECRET} must look like https://HOST/BUCKET or .../BUCKET/PREFIX")


def _read(path: Path) -> str:
    """Without what editors and `echo` add."""
    try:
        data = path.read_bytes()
        wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = data.decode("utf-16" if wide else "utf-8-sig").strip()
    except FileNotFoundError:
        return ""
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise _unusable(f"{path.name} in {_SECRET} is not text")
    return text


def _unusable(message: str) -> Failure:
    return Failure("StorageNotConfigured", message)


def as_restic_reaches_it(storage: Storage) -> Storage:
    """restic swaps an AWS host for its dual-stack twin, which some networks do not lead to.

    There we write the host with a capital, which keeps restic from knowing it for AWS's.
    """
    if not (on_aws := _AWS_ENDPOINT.fullmatch(storage.endpoint)):
        return storage
    twin = replace(storage, endpoint=f"https://s3.dualstack.{storage.region}{on_aws[2]}")
    try:
        Bucket(twin, _QUICK_TIMEOUT, retries=0).read("reachable")
    except Failure:
        return replace(storage, endpoint=storage.endpoint.replace("//s3", "//S3"))
    return storage


class Bucket:
    def __init__(self, storage: Storage, timeout: timedelta = _TIMEOUT, retries: int = 3) -> None:
        self._endpoint = storage.endpoint
        options: ClientConfig = {"allow_http": True, "timeout": timeout}
        if storage.certificate:
            options["root_certificate"] = storage.certificate.read_bytes()
        config: S3Config = {
            "endpoint": storage.endpoint,
            "region": storage.region,
            "disable_bulk_delete": True,  # some stores lack it, and an archive has few objects
        }
        if storage.key_id:
            config["access_key_id"], config["secret_access_key"] = storage.key_id, storage.key
        if storage.session_token:
            config["session_token"] = storage.session_token
        with self._translating_errors():
            self._store = S3Store(
                storage.bucket,
                prefix=storage.prefix,
                config=config,
                client_options=options,
                retry_config={
                    "max_retries": retries,
                    "retry_timeout": timeout,
                    "backoff": {"init_backoff": _PAUSE, "max_backoff": 5 * _PAUSE, "base": 2},
                },
            )

    def folders(self, path: str) -> list[str]:
        with self._translating_errors():
            found = self._store.list_with_delimiter(path)["common_prefixes"]
        return [folder.rpartition("/")[2] for folder in found]

    def read(self, path: str) -> bytes | None:
        with self._translating_errors(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.get(path).bytes())
        return None

    def write(self, path: str, content: bytes) -> None:
        with self._translating_errors():
            self._store.put(path, content)

    def remove(self, path: str) -> None:
        with self._translating_errors(), contextlib.suppress(FileNotFoundError):
            self._store.delete(path)

    def remove_folder(self, path: str) -> bool:
        """Whether it held anything."""
        with self._translating_errors():
            for rounds in range(_MOST_ROUNDS):
                if not (paths := [e["path"] for page in self._store.list(path) for e in page]):
                    return rounds > 0
                self._store.delete(paths)
        raise Failure("StorageRefused", f"{self._endpoint} still lists {paths[0]}, once deleted")

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            if code := re.search(r"<Code>(\w+)</Code>", str(error)):
                raise Failure("StorageRefused", f"{self._endpoint} answered {code[1]}") from None
            details = re.findall(r'message: "(.+?)"|(InvalidCertificate|TimedOut)', str(error))
            cause = "".join(details[-1]) if details else str(error).partition("\n")[0][-200:]
            raise Failure("StorageUnavailable", f"cannot reach {self._endpoint}: {cause}") from None


def wait_for_network(endpoint: str) -> None:
    """Wait until one of several overlapping attempts to connect succeeds or fails; 3 s at most.

    A new pod's first packets are often dropped, and a resolver would wait 5 s to ask again.
    """
    parts, answered = urlsplit(proxy_to(endpoint) or endpoint), threading.Event()
    address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))

    def attempt() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            socket.create_connection(address).close()
        answered.set()

    for _ in range(_CONNECTION_ATTEMPTS):
        threading.Thread(target=attempt, daemon=True).start()
        if answered.wait(_CONNECTION_INTERVAL_SECONDS):
            return
