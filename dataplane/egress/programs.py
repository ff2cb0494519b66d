"""Which program a connection comes from, as the sandbox's sandboxd attests to it.

Any process in a pod can send an attestation. One counts only with the key whose digest the router
has read from sandboxd's own port, and written to the Sandbox's status.
"""

from typing import NamedTuple

import msgspec

from api import Status
from api.supervision import ATTESTATION_MARK, PROGRAMS_IDENTIFIED, Attestation, key_digest
from dataplane.egress.streams import Stream

_LONGEST_BYTES = 64 * 1024


class Program(NamedTuple):
    path: str = ""
    """Empty unless sandboxd has attested to it."""
    names: tuple[str, ...] = ()
    """The paths by which a rule may name it."""
    fault: str = "it does not descend from sandboxd"
    """Why it has none, unless no program of the sandbox has."""

    def __str__(self) -> str:
        why = self.fault or f"see the Sandbox's condition {PROGRAMS_IDENTIFIED}"
        return self.path if self.names else f"{self.path or 'a program'} (no identity: {why})"


async def read_attestation(stream: Stream) -> Attestation | None:
    """Whatever else comes is put back."""
    data = await stream.read()
    while data.startswith(ATTESTATION_MARK) and len(data) < _LONGEST_BYTES:
        line, ended, rest = data.partition(b"\n")
        if ended:
            try:
                found = msgspec.json.decode(line.removeprefix(ATTESTATION_MARK), type=Attestation)
            except (ValueError, RecursionError):
                break
            stream.put_back(rest)
            return found
        if not (more := await stream.read()):
            break
        data += more
    stream.put_back(data)
    return None


def program_of(attestation: Attestation | None, status: Status) -> Program:
    condition = status.condition(PROGRAMS_IDENTIFIED)
    if attestation is None:
        return Program() if status.is_true(PROGRAMS_IDENTIFIED) else Program(fault="")
    if not (condition and condition.message.endswith(key_digest(attestation.key))):
        return Program(fault="no router has reported the key of this sandboxd")
    if condition.status != "True":
        return Program(attestation.path, (), attestation.fault)
    return Program(attestation.path, attestation.names, attestation.fault)
