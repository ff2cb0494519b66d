"""The flags of `sandboxd`. docs/flags.md is generated from this table."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from dataplane import ports
from dataplane.sandboxd.access import digest_of
from dataplane.sandboxd.default_api import TIMEOUT_VARIABLE
from dataplane.sandboxd.landlock import Rules


class Option(NamedTuple):
    name: str
    read: Callable[[str], object]
    default: str
    meaning: str
    variable: str = ""
    """Sets it when the flag is not given."""


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not (re.fullmatch(r"[0-9]+(\.[0-9]*)?", text.strip()) and 0 < float(text) < math.inf):
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return float(text)


def _token_file(path: str) -> bytes | None:
    if not path:
        return None
    try:
        token = Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise argparse.ArgumentTypeError(f"{path} must hold one word of printable ASCII")
    return digest_of(token)


def _runtime(text: str) -> str:
    if text not in ("native", "wasm"):
        raise argparse.ArgumentTypeError(f"expected native or wasm, not {text!r}")
    return text


def _rules(text: str) -> Rules | None:
    try:
        return msgspec.json.decode(text, type=Rules) if text else None
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _digest(text: str) -> bytes | None:
    if text and not re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
        raise argparse.ArgumentTypeError("expected 64 hexadecimal digits")
    return bytes.fromhex(text) or None


# fmt: off
OPTIONS = (
    Option("root-dir", str, "/workspace", "Where commands start; all that the file APIs reach",
           "SANDBOX_BASE_DIR"),
    Option("listen-host", str, "", "The address to serve on; by default all, IPv4 and IPv6"),
    Option("http-port", _port, str(ports.SANDBOXD_HTTP), "The SDKs' default API; 0 for none"),
    Option("rest-port", _port, str(ports.SANDBOXD_REST), "The REST API; 0 for none"),
    Option("grpc-port", _port, str(ports.SANDBOXD_GRPC), "The gRPC API; 0 for none"),
    Option("exec-timeout-seconds", _seconds, "300",
           "The longest command on the default API, or on any under wasm", TIMEOUT_VARIABLE),
    # Two of these fit the SDKs' limits on a reply: 4 MiB over gRPC, and 16 MiB as JSON.
    Option("max-output-bytes", _count, "1048576", "Of stdout, and of stderr, in one reply"),
    Option("max-processes", _count, "256", "Commands at once, not counting their children"),
    Option("filesystem", _rules, "", "A policy's filesystem rules as JSON, for Landlock",
           "SANDBOX_FILESYSTEM"),
    Option("command-env-prefix", str, "", "Commands get a variable PREFIXNAME as NAME"),
    Option("runtime", _runtime, "native", "With wasm, each command is a WASI module"),
    Option("wasm-memory-bytes", _count, "268435456", "The most memory of each module"),
    Option("auth-token-file", _token_file, "", "A file with a token that callers must send"),
    Option("auth-token-sha256", _digest, "", "Or its SHA-256, which commands cannot misuse"),
)
# fmt: on


class _Once(argparse.Action):
    """So that a container's own arguments cannot replace what its policy has put before them."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        found: argparse.Namespace,
        value: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(found, self.dest) is not self.default:
            parser.error(f"give --{self.dest} once")
        setattr(found, self.dest, value)


def read_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sandboxd",
        description="Run commands and serve files in a sandbox.",
        allow_abbrev=False,
    )
    for option in OPTIONS:
        known = [f"${option.variable}" if option.variable else "", option.default]
        fallback = ", else ".join(filter(None, known))
        parser.add_argument(
            f"--{option.name}",
            type=option.read,
            action=_Once if option.name == "filesystem" else "store",
            default=os.environ.get(option.variable) or option.default,
            help=option.meaning + (f" (default: {fallback})" if fallback else ""),
        )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="Run this too, and end when it does"
    )
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.auth_token_file and options.auth_token_sha256:
        parser.error("give --auth-token-file or --auth-token-sha256, not both")
    return options
