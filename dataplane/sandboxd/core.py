"""What the APIs share."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

import msgspec

from api.sandboxd import COMMAND_ENV_HEADER, PASSIVE_HEADER, RESTART_HEADER
from dataplane.sandboxd.budget import Budget, Capture
from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.copies import Copies
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.idle import IdleFreeze
from dataplane.sandboxd.interpreter.kernels import Kernels
from dataplane.sandboxd.jobs import Jobs
from dataplane.sandboxd.process import notice
from dataplane.sandboxd.processes import Outcome, Processes
from dataplane.sandboxd.services import Service, Services
from dataplane.sandboxd.transfers import Listings
from dataplane.sandboxd.usage import Usage

if TYPE_CHECKING:  # other sandboxes save its memory
    from dataplane.sandboxd.supervisor.supervisor import Supervisor

_TRANSFER_BYTES = 48 * 2**20
_INPUT_BYTES = 24 * 2**20
_FULL_OUTPUTS = 24
_TREES_AT_ONCE = 2


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()


def claim_variables(headers: Mapping[str, object]) -> dict[str, str]:
    try:
        text = base64.b64decode(str(headers.get(COMMAND_ENV_HEADER, "")))
        return msgspec.json.decode(text or "{}", type=dict[str, str])
    except (ValueError, RecursionError) as error:
        raise invalid(f"cannot read the claim's variables: {error}") from None


def with_claim_variables(command: Command, headers: Mapping[str, object]) -> Command:
    return replace(command, env={**claim_variables(headers), **command.env})


@dataclass
class Core:
    """One of each core part, so that the limits hold across the APIs."""

    files: Files
    processes: Processes
    token_digest: bytes | None
    """The SHA-256 of the token that guards every API. With none, anyone may call."""
    output_limit: int
    own_ports: Collection[int]
    services_in_spec: Sequence[Service]
    kernel_imports: Sequence[str]
    is_native: bool
    """False under wasm, whose commands see nothing of the container."""
    supervisor: "Supervisor | None"
    trees: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_TREES_AT_ONCE))
    """Copying or deleting a folder holds the names in it."""
    transfers: Budget = field(default_factory=lambda: Budget(_TRANSFER_BYTES))
    """For bodies, messages and listings on their way."""
    inputs: Budget = field(default_factory=lambda: Budget(_INPUT_BYTES))
    """Apart, because input waits for as long as its command does not read it."""

    def __post_init__(self) -> None:
        self.jobs = Jobs(self.processes)
        self.services = Services(self.services_in_spec, self.files, self.jobs)
        self.kernels = Kernels(self.processes, self.files.root.path, self.kernel_imports)
        self.usage = Usage(
            self.own_ports, lambda: self.services.sessions() | self.kernels.unused_sessions()
        )
        self.idle = IdleFreeze(self.processes.freezer, self.usage)
        self.copies = Copies(self.files.root, self.processes, self.services)
        self._reported_restart = ""
        self.listings = Listings(self.files, self.transfers)
        # Apart, because a command holds its share for as long as it runs.
        self._outputs = Budget(_FULL_OUTPUTS * self.output_limit)

    @contextlib.contextmanager
    def admitted(self, headers: Mapping[str, object]) -> Iterator[None]:
        self.require_token(headers)
        self.idle.thaw()
        with self.usage.request(passive=PASSIVE_HEADER in headers):
            yield

    def require_token(self, headers: Mapping[str, object]) -> None:
        if self.token_digest is not None:
            scheme, _, bearer = str(headers.get("authorization", "")).partition(" ")
            # The router takes Authorization for itself, so there is a second header.
            offered = [headers.get("x-sandboxd-token"), scheme.lower() == "bearer" and bearer]
            digests = (digest_of(str(token)) for token in offered if token)
            if not any(hmac.compare_digest(digest, self.token_digest) for digest in digests):
                raise CallError(Code.UNAUTHENTICATED, "the sandbox's token is missing or wrong")

    def require_native(self, feature: str) -> None:
        if not self.is_native:
            raise CallError(Code.UNIMPLEMENTED, f"{feature} is not served under the wasm runtime")

    def restart_notice(self, headers: Mapping[str, object]) -> bytes:
        """For the stderr of the first command after a restart. Only the router can know why."""
        said = str(headers.get(RESTART_HEADER, ""))
        if said in ("", self._reported_restart):
            return b""
        self._reported_restart = said
        return notice(unquote(said))

    async def run(
        self,
        command: Command,
        seconds: float | None,
        outputs: tuple[Capture, Capture],
        headers: Mapping[str, object],
    ) -> Outcome:
        outcome = await self.processes.run(
            with_claim_variables(command, headers), seconds, *outputs
        )
        # The frameworks that wrap commands also join stderr to stdout, and read files that way.
        if outcome.exit_code or command.inner_script is None:
            outputs[1].add(self.restart_notice(headers))
        return outcome

    def capture(self, until: contextlib.ExitStack, asked: int | None = None) -> Capture:
        """For a command's stdout or stderr. A caller that asks for a limit gets the start."""
        limit = self.output_limit if asked is None else min(asked, self.output_limit)
        capture = Capture(limit, self._outputs, keep_end=asked is None)
        until.callback(capture.close)
        return capture
