"""Services: background jobs that start again, in order, with each new container."""

import asyncio
import contextlib
import re
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import msgspec

from api.sandboxd import MOST_SERVICES, SERVICE_NAME
from dataplane.sandboxd.commands import Command, words_of
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.file_threads import in_thread
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.jobs import Job, Jobs
from dataplane.sandboxd.loopback import is_listening

FILE = ".sandbox/services.json"

_LARGEST_FILE_BYTES = 2**20
_START_SECONDS = 60
_STOP_SECONDS = 5
_POLL_SECONDS = 0.02


class Service(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    command: str | list[str]
    name: str = ""
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    env: dict[str, str] = {}
    cwd: str = ""


def decode_services(text: str | bytes) -> list[Service]:
    """Raises ValueError."""
    services = msgspec.json.decode(text, type=list[Service])
    _check(services)
    return services


def _check(services: Sequence[Service]) -> None:
    names = [service.name for service in services]
    if len(names) > MOST_SERVICES:
        raise ValueError(f"a sandbox has {MOST_SERVICES} services at most")
    for name in names:
        if not re.fullmatch(SERVICE_NAME, name):
            raise ValueError(f"a name has lower-case letters, digits and '-', unlike {name[:70]!r}")
        if names.count(name) > 1:
            raise ValueError(f"two services are named {name}")


class Services:
    """Those of the pod's spec, and then those that were added later, which the workspace keeps."""

    def __init__(self, in_spec: Sequence[Service], files: Files, jobs: Jobs) -> None:
        self._in_spec, self._files, self._jobs = in_spec, files, jobs
        self._started: dict[str, Job | CallError] = {}
        self._starting: dict[str, Service] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._editing = asyncio.Lock()
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def start_all(self) -> None:
        """It reads a small file on the event loop, so that no request finds a port unknown."""
        try:
            added = self._added()
        except CallError as error:
            print(f"sandboxd: not starting the added services: {error}", file=sys.stderr)
            added = []
        self._start([*self._in_spec, *added] if self._enabled else [])

    def forget_all(self) -> None:
        """For a caller that is about to kill their processes."""
        for task in self._tasks:
            task.cancel()
        self._started, self._starting = {}, {}

    def is_starting(self, port: int) -> bool:
        return any(service.port == port for service in self._starting.values())

    def sessions(self) -> set[int]:
        return {job.process.pid for job in self._started.values() if isinstance(job, Job)}

    async def describe(self) -> list[dict[str, object]]:
        every = [*self._in_spec, *await in_thread(self._added)]
        return [{**msgspec.to_builtins(each), **self._status_of(each)} for each in every]

    async def put(self, service: Service) -> None:
        """One of that name is stopped, and keeps its place in the order."""
        async with self._editing:
            added = {each.name: each for each in await self._editable(service.name)}
            services = [*(added | {service.name: service}).values()]
            try:
                _check([*self._in_spec, *services])
            except ValueError as error:
                raise invalid(str(error)) from None
            is_its_own = service.name in added and added[service.name].port == service.port
            if (port := service.port) and not is_its_own and await self._is_taken(port):
                raise CallError(Code.CONFLICT, f"port {port} is in use")
            await in_thread(self._save, services)
            await self._stop(service.name)
            self._start([service])

    async def remove(self, name: str) -> None:
        async with self._editing:
            added = await self._editable(name)
            if all(each.name != name for each in added):
                raise CallError(Code.NOT_FOUND, f"there is no service {name[:70]}")
            await in_thread(self._save, [each for each in added if each.name != name])
            await self._stop(name)

    async def _is_taken(self, port: int) -> bool:
        return self.is_starting(port) or await is_listening(port)

    async def _editable(self, name: str) -> list[Service]:
        if any(each.name == name for each in self._in_spec):
            raise CallError(Code.CONFLICT, f"service {name} is in the sandbox's spec; edit that")
        return await in_thread(self._added)

    def _status_of(self, service: Service) -> dict[str, object]:
        job = self._started.get(service.name)
        if not isinstance(job, Job):
            waiting = "Waiting" if service.name in self._starting else "NotStarted"
            return {"state": "Failed", "message": job.message} if job else {"state": waiting}
        if job.process.exit_code is not None:
            return {"state": "Ended", "job": job.id, "exit_code": job.process.exit_code}
        return {"state": "Starting" if service.name in self._starting else "Running", "job": job.id}

    def _start(self, services: list[Service]) -> None:
        self._starting |= {service.name: service for service in services}
        self._tasks.add(task := asyncio.create_task(self._start_in_order(services)))
        task.add_done_callback(self._tasks.discard)

    async def _start_in_order(self, services: list[Service]) -> None:
        for service in services:
            if self._starting.get(service.name) is not service:  # it was replaced or removed
                continue
            try:
                job = self._jobs.start(Command(words_of(service.command), service.env, service.cwd))
                self._started[service.name] = job
                await _until_up(job, service.port)
            except CallError as error:
                self._started[service.name] = error
                print(f"sandboxd: cannot start service {service.name}: {error}", file=sys.stderr)
            if self._starting.get(service.name) is service:
                del self._starting[service.name]

    async def _stop(self, name: str) -> None:
        self._starting.pop(name, None)
        if isinstance(job := self._started.pop(name, None), Job):
            job.process.signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job.ended(), _STOP_SECONDS)
            job.process.kill()
            await job.ended()

    def _added(self) -> list[Service]:
        if self._files.stat(FILE) is None:
            return []
        with self._files.reading(FILE) as file:
            text = file.read(_LARGEST_FILE_BYTES)
        try:
            added = decode_services(text.decode("utf-8-sig"))
        except ValueError as error:
            raise CallError(Code.FAILED_PRECONDITION, f"{FILE}: {error}") from None
        return [each for each in added if all(each.name != s.name for s in self._in_spec)]

    def _save(self, services: list[Service]) -> None:
        text = msgspec.json.format(msgspec.json.encode(services)) + b"\n"
        if len(text) > _LARGEST_FILE_BYTES:
            raise invalid("the added services have 1 MiB at most, as JSON")
        with self._files.writing(FILE, mode=None) as write:
            write(text)


async def _until_up(job: Job, port: int | None) -> None:
    """One that ends, or never listens, does not keep the rest from starting."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            while port and job.process.exit_code is None and not await is_listening(port):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
