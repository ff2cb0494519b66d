"""The record of what was observed, on its way to every router. It is bounded, and says so."""

import asyncio
import collections
import contextlib
import itertools
import secrets
import time
from collections.abc import AsyncGenerator

import msgspec

from api.supervision import LONGEST_TEXT, Observation, State, encode_line
from dataplane.sandboxd.errors import as_text

# Matches have a budget of their own, so that no flood of other things hides one.
_A_SECOND = {False: 500, True: 10}
_BURST_SECONDS = 10
_KEPT_BYTES = 4 * 2**20  # for a router that is away, or behind
_BATCH_SECONDS, _DRAIN_SECONDS = 0.05, 5
_TEXTS = ("program", "arguments", "parent", "command", "host")


class Record:
    def __init__(self, key_digest: str) -> None:
        self.state = State(secrets.token_hex(8), key_digest)
        self._lines = collections.deque[bytes]()
        self._count = self._bytes = self._dropped = 0
        self._spent_until = dict.fromkeys(_A_SECOND, 0.0)
        self._changed, self._delivered = asyncio.Event(), asyncio.Event()
        self._delivered.set()

    def set_state(self, **fields: str) -> None:
        self.state = msgspec.structs.replace(self.state, **fields)
        self._note_change()

    def add(self, observation: Observation) -> None:
        is_match, now = bool(observation.rule), time.monotonic()
        spent_until = max(self._spent_until[is_match], now) + 1 / _A_SECOND[is_match]
        if spent_until <= now + _BURST_SECONDS or observation.froze:
            self._spent_until[is_match] = spent_until
            self._append(observation)
            return
        if not self._dropped:
            asyncio.get_running_loop().call_later(1, self._note_dropped)
        self._dropped += 1

    async def follow(self, run: str, after: int) -> AsyncGenerator[bytes, None]:
        """Lines of JSON: the state, each change to it, and what came after that observation."""
        told, after = None, after if run == self.state.run else 0
        while True:
            changed, first = self._changed, self._count - len(self._lines)
            lines = [] if told == self.state else [encode_line(told := self.state)]
            if after < first:
                gap = Observation("dropped", time.time(), count=first - after, until=first)
                lines.append(encode_line(gap))
            fresh = itertools.islice(reversed(self._lines), max(0, self._count - after))
            lines += reversed(list(fresh))
            after = self._count
            if lines:
                yield b"".join(lines)
            if after == self._count:
                self._delivered.set()
            await changed.wait()
            await asyncio.sleep(_BATCH_SECONDS)

    async def drain(self) -> None:
        """Before sandboxd ends. A container may be over before any router knows its address."""
        self._note_dropped()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._delivered.wait(), _DRAIN_SECONDS)

    def _note_dropped(self) -> None:
        if self._dropped:
            self._append(Observation("dropped", time.time(), count=self._dropped))
        self._dropped = 0

    def _append(self, observation: Observation) -> None:
        self._count = observation.number = self._count + 1
        for name in _TEXTS:
            setattr(observation, name, as_text(getattr(observation, name))[:LONGEST_TEXT])
        self._lines.append(line := encode_line(observation))
        self._bytes += len(line)
        self._delivered.clear()
        while self._bytes > _KEPT_BYTES:
            self._bytes -= len(self._lines.popleft())
        self._note_change()

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
