"""What `kubectl port-forward` does, without kubectl, and the choice of a pod to forward to."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp

from api import ApiError, Client, Key, Pod, Sandbox, Selector, SetupError, ShortSandbox
from api.client.client import object_path
from api.sandboxes.sandbox import tracked_key
from controller import Permission
from controller.process.preflight import check_permissions
from sandboxctl.archives.requests import keep_awake, running_part
from sandboxctl.install.proxies import ROUTER
from sandboxctl.output import printable
from sandboxctl.remote.errors import Refused
from sandboxctl.wait import wait_for, wait_until_ready

_PROTOCOL = "v4.channel.k8s.io"
_DATA = b"\0"  # each message starts with its channel; the other one carries errors
_CHUNK_BYTES = 256 * 1024


class Tunnel:
    """While it is `listening`, each connection to its Unix socket leads to a pod's port."""

    def __init__(self, client: Client, choose_pod: Callable[[], Awaitable[Key]], port: int) -> None:
        self._client, self._choose_pod, self._port = client, choose_pod, port
        self._relays: set[asyncio.Task[None]] = set()
        self.failure: SetupError | None = None
        """Why the last connection failed. Its user sees only that it closed."""

    @contextlib.asynccontextmanager
    async def listening(self, path: str) -> AsyncIterator[None]:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relay = asyncio.create_task(self._relay(reader, writer))
            self._relays.add(relay)
            relay.add_done_callback(self._relays.discard)

        server = await asyncio.start_unix_server(accept, path)
        try:
            yield
        finally:
            server.close()
            for relay in self._relays:
                relay.cancel()
            await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                socket = await self._open()
            except SetupError as error:
                self.failure = error
                return
            ways = [
                asyncio.create_task(_send(reader, socket)),
                asyncio.create_task(self._receive(socket, writer)),
            ]
            try:
                await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for way in ways:
                    way.cancel()
                await asyncio.gather(*ways, return_exceptions=True)
                await socket.close()

    async def _open(self) -> aiohttp.ClientWebSocketResponse:
        """Chosen each time, because the last pod may be draining by now."""
        try:
            path = f"{object_path(Pod.info, await self._choose_pod())}/portforward"
            return await self._client.websocket(path, {"ports": str(self._port)}, _PROTOCOL)
        except ApiError as error:
            raise _not_forwarded(str(error)) from None

    async def _receive(
        self, socket: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter
    ) -> None:
        greeted = set()
        async for message in socket:
            channel, content = message.data[:1], message.data[1:]
            if channel not in greeted:  # with the port's number
                greeted.add(channel)
                content = content[2:]
            if channel == _DATA:
                writer.write(content)
                await writer.drain()
            elif content:
                self.failure = _not_forwarded(content.decode(errors="replace"))


async def ready_router(client: Client, namespace: str) -> Key:
    pods = await client.list(Pod, namespace, Selector.of({"app": ROUTER}))
    if not (ready := [pod.key for pod in pods if pod.ready and not pod.deleting]):
        raise SetupError(
            f"no {ROUTER} is ready in namespace {namespace}",
            "Install it, or give --router-namespace or --router. A simulated cluster runs no code.",
        )
    return random.choice(ready)


def _not_forwarded(cause: str) -> SetupError:
    return SetupError(
        printable(f"cannot forward a port: {cause}"),
        "You need pods/portforward in the router's namespace or the sandbox's, or else --router.",
    )


async def _send(reader: asyncio.StreamReader, socket: aiohttp.ClientWebSocketResponse) -> None:
    while chunk := await reader.read(_CHUNK_BYTES):
        await socket.send_bytes(_DATA + chunk)


_FORWARDING = [Permission(Pod, "list"), Permission(Pod, "get", "create", subresource="portforward")]
_WAKE_SECONDS = 120


async def may_forward(client: Client, namespace: str) -> bool:
    try:
        await check_permissions(client, _FORWARDING, namespace)
    except SetupError:
        return False
    return True


async def serving_pod(client: Client, named: Sandbox | ShortSandbox) -> Key:
    """Wakes an idle sandbox, as the router would."""
    sandbox = await running_part(client, named)
    if sandbox.spec.operating_mode == "Suspended":
        suspended = Refused(f"The sandbox is suspended: {sandbox.name}", "Suspended")
        raise suspended.explained(named.key)
    activity = await keep_awake(client, sandbox, 0)
    if activity and not (activity.awake or activity.status.held):
        # Until then, the Sandbox's Ready may still be that of the pod which is going.
        await wait_for(client, activity, lambda now: now.awake, _WAKE_SECONDS, "woken")
        sandbox = await client.get(Sandbox, sandbox.key)
    return tracked_key(await wait_until_ready(client, sandbox, _WAKE_SECONDS))
