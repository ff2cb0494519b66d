"""A tenant's part of the bucket, for what restic does not do: list, remove, and fail fast."""

import contextlib
import re
import socket
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from dataplane.archiver import Failure
from dataplane.archiver.settings import Storage

if TYPE_CHECKING:
    from obstore.store import ClientConfig

_TIMEOUT = timedelta(seconds=10)
_MOST_ROUNDS = 5
_CONNECTION_ATTEMPTS, _CONNECTION_INTERVAL_SECONDS = 30, 0.1
_PAUSE = timedelta(seconds=0.2)


class Bucket:
    def __init__(self, storage: Storage) -> None:
        self._endpoint = storage.endpoint
        options: ClientConfig = {"allow_http": True, "timeout": _TIMEOUT}
        if storage.certificate:
            options["root_certificate"] = storage.certificate.read_bytes()
        with self._translating_errors():
            self._store = S3Store(
                storage.bucket,
                prefix=storage.prefix,
                endpoint=storage.endpoint,
                region=storage.region,
                access_key_id=storage.key_id,
                secret_access_key=storage.key,
                client_options=options,
                retry_config={
                    "max_retries": 3,
                    "retry_timeout": _TIMEOUT,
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
    parts, answered = urlsplit(endpoint), threading.Event()
    address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))

    def attempt() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            socket.create_connection(address).close()
        answered.set()

    for _ in range(_CONNECTION_ATTEMPTS):
        threading.Thread(target=attempt, daemon=True).start()
        if answered.wait(_CONNECTION_INTERVAL_SECONDS):
            return
