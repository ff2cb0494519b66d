"""The flags of `sandboxd`. docs/flags.md is generated from this table."""

import math
import re
from pathlib import Path

import msgspec

from api.sandboxd import KERNEL_IMPORTS_VARIABLE, SERVICES_VARIABLE, TRANSPARENT_PROXY_VARIABLE
from api.supervision import Supervision
from controller.process.flags import Flag, FlagTable, UsageError, boolean, items
from dataplane import ports
from dataplane.sandboxd.core import digest_of
from dataplane.sandboxd.default_api import TIMEOUT_VARIABLE
from dataplane.sandboxd.landlock import Rules
from dataplane.sandboxd.services import Service, decode_services


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise ValueError("expected a port from 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ValueError("expected a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    if not (re.fullmatch(r"[0-9]+(\.[0-9]*)?", text.strip()) and 0 < float(text) < math.inf):
        raise ValueError("expected a number of seconds above 0")
    return float(text)


def _runtime(text: str) -> str:
    if text not in ("native", "wasm"):
        raise ValueError("expected native or wasm")
    return text


def _rules(text: str) -> Rules | None:
    try:
        return msgspec.json.decode(text, type=Rules) if text else None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _supervision(text: str) -> Supervision | None:
    return msgspec.json.decode(text, type=Supervision) if text else None


def _services(text: str) -> list[Service]:
    return decode_services(text) if text.strip() else []


def _digest(text: str) -> bytes | None:
    if text and not re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
        # Not a ValueError, whose report repeats the value: it may be the token itself.
        raise UsageError("--auth-token-sha256 must be 64 hexadecimal digits")
    return bytes.fromhex(text) or None


# fmt: off
_FLAGS = (
    Flag("root-dir", str, "/workspace", "Where commands start; all that the file APIs reach",
         variable="SANDBOX_BASE_DIR"),
    Flag("listen-host", str, "", "The address to serve on; by default all, IPv4 and IPv6"),
    Flag("http-port", _port, str(ports.SANDBOXD_HTTP), "The SDKs' default API; 0 for none"),
    Flag("rest-port", _port, str(ports.SANDBOXD_REST), "The REST API; 0 for none"),
    Flag("grpc-port", _port, str(ports.SANDBOXD_GRPC), "The gRPC API; 0 for none"),
    Flag("exec-timeout-seconds", _seconds, "300",
         "The longest command on the default API, or on any under wasm",
         variable=TIMEOUT_VARIABLE),
    # Two of these fit the SDKs' limits on a response: 4 MiB over gRPC, and 16 MiB as JSON.
    Flag("max-output-bytes", _count, "1048576", "Of stdout, and of stderr, in one response"),
    Flag("max-processes", _count, "256", "Commands at once, not counting their children"),
    # Once, so that a container's own arguments cannot replace what its policy has put before them.
    Flag("filesystem", _rules, "", "A policy's filesystem rules as JSON, for Landlock",
         variable="SANDBOX_FILESYSTEM", once=True),
    Flag("supervise", _supervision, "", "A policy's detection, and whether it names programs",
         once=True),
    Flag("command-env-prefix", str, "", "Commands get a variable PREFIXNAME as NAME"),
    Flag("injected", boolean, "false", "In another's image: keep its working folder and variables"),
    Flag("home-in-root", boolean, "false", "Commands' HOME is a copy of the image's, in the root"),
    Flag("services", _services, "", "As JSON, the services to start", variable=SERVICES_VARIABLE),
    Flag("kernel-imports", items, "", "Modules for kernels to import; one then starts with the pod",
         variable=KERNEL_IMPORTS_VARIABLE),
    Flag("snapshot-store", boolean, "false", "The root holds a snapshot, so start no service"),
    Flag("transparent-proxy", boolean, "false", "Take programs that ignore $HTTPS_PROXY there too",
         variable=TRANSPARENT_PROXY_VARIABLE),
    Flag("runtime", _runtime, "native", "With wasm, each command is a WASI module"),
    Flag("wasm-memory-bytes", _count, "268435456", "The most memory of each module"),
    Flag("auth-token-file", str, "", "A file with a token that callers must send"),
    Flag("auth-token-sha256", _digest, "", "Or its SHA-256, which commands cannot misuse"),
)
# fmt: on

FLAGS = FlagTable(
    "sandboxd",
    {"Flags": _FLAGS},
    operands="[[--] COMMAND ...]",
    description="Runs commands and serves files in a sandbox. Given a COMMAND, it runs that beside"
    " its APIs, and exits with the command's code when that ends.",
)


def token_digest(path: str, digest: bytes | None) -> bytes | None:
    """The SHA-256 of the token that callers must send, from whichever of the two flags is set."""
    if not path:
        return digest
    if digest:
        raise UsageError("give --auth-token-file or --auth-token-sha256, not both")
    try:
        token = Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read --auth-token-file {path}: {error}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise UsageError(f"--auth-token-file {path} must hold one word of printable ASCII")
    return digest_of(token)
