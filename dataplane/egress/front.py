"""Sandboxes' connections: how many there may be, how long each may wait, and when one is cut."""

import asyncio
import collections
import contextlib
import ipaddress
import time
import traceback

import h11
import structlog

from dataplane.egress.channels import Channel
from dataplane.egress.decisions import Decision
from dataplane.egress.parties import Party
from dataplane.egress.refusal import Refusal
from dataplane.egress.session import Services, Session

_SWEEP_SECONDS = 0.2
_TURNING_AWAY_SECONDS = 0.2


class Front:
    def __init__(self, services: Services) -> None:
        self._services, self._settings = services, services.settings
        self.sessions: dict[Session, asyncio.Task[object]] = {}
        self._by_peer: collections.Counter[str] = collections.Counter()
        self._edited: set[str] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel, peer = Channel(reader, writer), _peer_of(writer)
        if refusal := self._excess(peer):
            await self._turn_away(channel, peer, refusal)
            return
        session, task = Session(self._services, channel, peer), asyncio.current_task()
        assert task is not None
        self.sessions[session] = task
        self._by_peer[peer] += 1
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await session.run()
        except Exception as error:
            _log_failure(error)
        finally:
            del self.sessions[session]
            self._by_peer[peer] -= 1
            if not self._by_peer[peer]:
                del self._by_peer[peer]

    def note_edit(self, namespace: str) -> None:
        """Have what is in flight there judged again. Empty for everywhere."""
        self._edited.add(namespace)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now, edited, self._edited = time.monotonic(), self._edited, set()
            for session, task in list(self.sessions.items()):
                in_doubt = session.login and ("" in edited or session.login.pod.namespace in edited)
                if session.deadline < now or (in_doubt and not _is_still_allowed(session)):
                    task.cancel()
            self._shed()

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.sessions and time.monotonic() < deadline:
            for session in self.sessions:
                session.wind_down()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def cut_all(self) -> None:
        for task in (tasks := list(self.sessions.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _shed(self) -> None:
        """A stalled connection holds full buffers. Past the limit, who has the most loses some."""
        stalled = collections.defaultdict(list)
        for session, task in self.sessions.items():
            if session.is_stalled:
                stalled[session.peer].append(task)
        for _ in range(sum(map(len, stalled.values())) - self._settings.max_stalled_connections):
            peer = max(stalled, key=lambda each: len(stalled[each]))
            stalled[peer].pop().cancel()
            self._services.journal.record(Decision(peer), 0, Refusal(503, "Stalled", ""))

    def _excess(self, peer: str) -> Refusal | None:
        if self._by_peer[peer] >= (most := self._settings.max_connections_per_sandbox):
            return Refusal(429, "TooManyConnections", f"a sandbox may have {most} connections")
        if len(self.sessions) >= self._settings.max_connections:
            return Refusal(503, "TooManyConnections", "the gateway has too many connections")
        return None

    async def _turn_away(self, channel: Channel, peer: str, refusal: Refusal) -> None:
        self._services.journal.record(Decision(peer), refusal.status, refusal)
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_TURNING_AWAY_SECONDS):
                    await Party(h11.SERVER, channel).send(refusal.as_events(closing=True))
                    await channel.finish()
                    while await channel.read():
                        pass
        finally:
            channel.abort()


def _peer_of(writer: asyncio.StreamWriter) -> str:
    address = ipaddress.ip_address((writer.get_extra_info("peername") or ["::"])[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _is_still_allowed(session: Session) -> bool:
    """One that cannot be judged is cut, and the others are still judged."""
    try:
        return session.is_still_allowed()
    except Exception as error:
        _log_failure(error)
        return False


def _log_failure(error: Exception) -> None:
    """Only its kind and place: its text might quote a secret."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames]
    structlog.get_logger().error("a connection failed", error=type(error).__name__, at=places)
