"""Keys and certificates that follow their files, so that rotation needs no restart."""

import ssl
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import structlog

from api import SetupError
from dataplane.router.settings import Settings

T = TypeVar("T")

_REREAD_SECONDS = 2
_VERIFICATION = {"off": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}


class Reloading(Generic[T]):
    """A value that is loaded again as it is used. A SetupError from the first load is fatal."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._value: T | None = load()
        self._read_at = time.monotonic()

    def current(self) -> T | None:
        """None while the files are bad. The old value may be the one that was revoked."""
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._value = self._load()
            except SetupError as error:
                self._value = None
                structlog.get_logger().error("refusing callers", error=str(error))
        return self._value


def server_tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert_file:
        return None
    latest, listening = Reloading(lambda: _load(settings)), _load(settings)

    def use_latest(connection: ssl.SSLObject, *_: object) -> int | None:
        if (context := latest.current()) is None:
            return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR
        connection.context = context
        return None

    listening.sni_callback = use_latest
    return listening


def _load(settings: Settings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = _VERIFICATION[settings.mtls_mode]
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the clients' CA may be an intermediate
    # A resumed session would outlive the removal of its CA.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    # In this order, only gRPC clients get HTTP/2. Most servers in sandboxes cannot speak it.
    context.set_alpn_protocols(["http/1.1", "h2"])
    files = f"{settings.tls_cert_file} and {settings.tls_key_file}"
    try:
        context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
        if files := settings.tls_client_ca_file:
            context.load_verify_locations(files)
    except OSError as error:
        raise SetupError(
            f"cannot load {files}: {error.strerror}", "Give PEM files, and a key with no password."
        ) from None
    return context
