"""Sandboxes' connections: how many there may be, how long each may wait, and when one is cut."""

import asyncio
import collections
import contextlib
import time
import traceback

import h11
import structlog

from dataplane.egress.decisions import Decision
from dataplane.egress.errors import error_response
from dataplane.egress.http1 import HttpConnection
from dataplane.egress.session import Services, Session
from dataplane.egress.streams import Stream
from dataplane.proxy.connections import SWEEP_SECONDS, ConnectionLimit, parse_address
from dataplane.proxy.http import ProxyError

_REJECT_SECONDS = 0.2


class Listener:
    """Holds every session, and cuts those that time out, stall, or are no longer allowed."""

    def __init__(self, services: Services) -> None:
        self._services, self._settings = services, services.settings
        self.sessions: dict[Session, asyncio.Task[object]] = {}
        self._limit = ConnectionLimit[str](
            self._settings.max_connections_per_sandbox, self._settings.max_connections
        )
        self._edited: set[str] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        peer = str(parse_address((writer.get_extra_info("peername") or ["::"])[0]))
        if error := self._over_limit(peer):
            await self._reject(stream, peer, error)
            return
        session, task = Session(self._services, stream, peer), asyncio.current_task()
        assert task is not None
        self.sessions[session] = task
        self._limit.add(peer)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await session.run()
        except Exception as error:
            _log_failure(error)
        finally:
            del self.sessions[session]
            self._limit.remove(peer)

    def note_edit(self, namespace: str) -> None:
        """Authorize again what is in flight in a namespace. An empty name means all of them."""
        self._edited.add(namespace)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now, edited, self._edited = time.monotonic(), self._edited, set()
            for session, task in list(self.sessions.items()):
                in_doubt = session.login and ("" in edited or session.login.pod.namespace in edited)
                if session.deadline < now or (in_doubt and not _is_still_allowed(session)):
                    task.cancel()
            self._shed()

    async def cut_all(self) -> None:
        for task in (tasks := list(self.sessions.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _shed(self) -> None:
        """A stalled connection holds full buffers. Past the limit, cut the worst peer's."""
        stalled = collections.defaultdict(list)
        for session, task in self.sessions.items():
            if session.is_stalled:
                stalled[session.peer].append(task)
        for _ in range(sum(map(len, stalled.values())) - self._settings.max_stalled_connections):
            peer = max(stalled, key=lambda each: len(stalled[each]))
            stalled[peer].pop().cancel()
            self._services.decisions.record(Decision(peer), 0, ProxyError(503, "Stalled", ""))

    def _over_limit(self, peer: str) -> ProxyError | None:
        if self._limit.is_full_for(peer):
            limit = self._settings.max_connections_per_sandbox
            return ProxyError(429, "TooManyConnections", f"a sandbox may have {limit} connections")
        if self._limit.is_full:
            return ProxyError(503, "TooManyConnections", "the gateway has too many connections")
        return None

    async def _reject(self, stream: Stream, peer: str, error: ProxyError) -> None:
        self._services.decisions.record(Decision(peer), error.status, error)
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_REJECT_SECONDS):
                    await HttpConnection(h11.SERVER, stream).send(
                        error_response(error, closing=True)
                    )
                    await stream.hang_up()
        finally:
            stream.abort()


def _is_still_allowed(session: Session) -> bool:
    """A session whose check fails is cut, and the others are still checked."""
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
