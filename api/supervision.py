"""What sandboxd's supervisor is told, and what it tells the router and the gateway."""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

RECORD_PATH, THAW_PATH = "/v1/detection/record", "/v1/detection/thaw"
NO_DETECTION = "sandboxd: cannot record programs: "

# Conditions of a Sandbox, which the router writes. The first one's message ends in `key_digest`.
PROGRAMS_IDENTIFIED, FROZEN_BY_DETECTION = "ProgramsIdentified", "FrozenByDetection"

# A connection to the gateway may start with this, an Attestation as JSON, and a line's end.
ATTESTATION_MARK = b"PROGRAM "
LONGEST_TEXT = 1024
NOT_ASKED = "no egress rule named one when the pod started"

_Text = Annotated[str, Meta(max_length=LONGEST_TEXT)]


class Rule(Struct, frozen=True):
    """A policy's DetectionRule."""

    name: str
    action: Literal["report", "refuse"] = "report"
    freeze: bool = False
    programs: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    cidrs: tuple[str, ...] = ()
    presets: tuple[str, ...] = ()


class Supervision(Struct, frozen=True, forbid_unknown_fields=True):
    identify: bool = False
    """Egress rules name programs, so none may get inside another."""
    detect: bool = False
    rules: tuple[Rule, ...] = ()
    resolve: bool = False
    """The sandbox has a real name server."""


class Attestation(Struct, frozen=True):
    key: str
    """Only sandboxd knows it. The Sandbox's status has its digest."""
    path: _Text
    names: tuple[_Text, ...]
    """The paths by which a rule may name it."""
    fault: _Text = ""
    """Why it has none."""


class State(Struct, tag="state"):
    run: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    """It changes with each container."""
    key_digest: Annotated[str, Meta(pattern=r"^SHA256:[0-9a-f]{64}\Z")]
    unidentified: _Text = ""
    """Why no program has an identity."""
    frozen_by: _Text = ""


class Observation(Struct, tag="observation", omit_defaults=True):
    kind: Literal["exec", "connect", "dropped"]
    at: Annotated[float, Meta(ge=0, le=2**34)] = 0
    number: int = 0
    pid: int = 0
    program: _Text = ""
    arguments: _Text = ""
    parent_pid: int = 0
    parent: _Text = ""
    command: _Text = ""
    """What a caller had asked for, from which this process descends."""
    host: _Text = ""
    address: _Text = ""
    port: int = 0
    protocol: _Text = ""
    via_gateway: bool = False
    rule: _Text = ""
    refused: bool = False
    froze: bool = False
    count: int = 0
    """Of observations that were dropped."""
    until: int = 0
    """The last one's number, if only this reader has missed them."""

    @property
    def subject(self) -> str:
        """What was started, or connected to."""
        place = self.host or (f"[{self.address}]" if ":" in self.address else self.address)
        return f"{place}:{self.port}" if self.kind == "connect" else self.program


def key_digest(key: str) -> str:
    return f"SHA256:{hashlib.sha256(key.encode()).hexdigest()}"


def encode_line(message: Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"
