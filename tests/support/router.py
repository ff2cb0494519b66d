"""The router on a real API server, with servers on loopback in place of pods."""

import asyncio
import contextlib
import hashlib

from aiohttp import web

from api import Pod
from api.sandboxes import names
from controller import child_of
from dataplane.router.main import Router
from dataplane.router.settings import FLAGS, read_settings
from envtest.control_plane import free_ports
from tests.support import sandbox
from tests.support.sandboxd import call


async def mirror(request):
    """Responds with what it was sent."""
    body = await request.read()
    seen = {
        "at": request.transport.get_extra_info("sockname")[0],
        "method": request.method,
        "target": request.raw_path,
        "headers": {name.lower(): value for name, value in request.headers.items()},
        "sha256": hashlib.sha256(body).hexdigest(),
    }
    return web.json_response(seen)


class RouterHarness:
    def __init__(self, env, stack):
        self.env, self._stack = env, stack
        self.port, self.backend_port, self.closed_port, self.metrics_port, self.probe_port = (
            free_ports(5)
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def set_up(cls, env):
        # Held, so that no pod gets an address other than the ones on loopback that tests give.
        async with env.node.hold(), contextlib.AsyncExitStack() as stack:
            yield cls(env, stack)

    def flags(self):
        return [
            f"--kubeconfig={self.env.proxy.kubeconfig}",
            f"--namespace={self.env.namespace}",
            f"--bind-address=127.0.0.1:{self.port}",
            f"--metrics-bind-address=127.0.0.1:{self.metrics_port}",
            f"--health-probe-bind-address=127.0.0.1:{self.probe_port}",
        ]

    async def start(self, *flags, handler=mirror, address="127.0.0.1", environment=None):
        """A router, and a ready sandbox `box` whose server is `handler`."""
        await self.serve(handler)
        self.box = await self.env.create(sandbox())
        self.pod = await self.ready_pod(self.box, address)
        await self.start_router(*flags, environment=environment)

    async def start_router(self, *flags, environment=None):
        quick = ["--shutdown-delay=0", "--drain-timeout=0"]
        given = FLAGS.parse([*self.flags(), *quick, *flags]).given
        self.server = Router(read_settings(given, environment or {}), self.env.clock)
        self.running = asyncio.create_task(self.server.run())
        self._stack.push_async_callback(self.stop_router)
        accepting = asyncio.create_task(self.server.accepting.wait())
        await asyncio.wait([self.running, accepting], return_when="FIRST_COMPLETED")
        assert accepting.done(), self.running.result()

    async def serve(self, handler, address="127.0.0.1"):
        server = web.Server(handler, handler_cancellation=True, auto_decompress=False)
        server.request_factory = lambda *parts: web.BaseRequest(
            *parts, asyncio.get_running_loop(), client_max_size=2**26
        )
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, address, self.backend_port).start()
        return runner

    async def pending_pod(self, box, **metadata):
        labels = {names.NAME_HASH: names.name_hash(box.name)}
        pod = Pod(metadata=child_of(box, labels=labels).replace(**metadata))
        spec = {"containers": [{"name": "main", "image": "none"}]}
        return await self.env.create(pod, {"spec": spec})

    async def ready_pod(self, box, address="127.0.0.1", **metadata):
        return await self.env.node.make_ready(
            await self.pending_pod(box, **metadata), address=address
        )

    async def remove(self, pod):
        await self.env.client.delete(pod, grace_seconds=0)

    def headers(self, name="box", port=None, **more):
        return {
            "x-sandbox-id": name,
            "x-sandbox-namespace": self.env.namespace,
            "x-sandbox-port": str(port or self.backend_port),
            **{header.replace("_", "-"): value for header, value in more.items()},
        }

    def head(self, line="GET / HTTP/1.1", **more):
        lines = [line, "host: router", *(f"{n}: {v}" for n, v in self.headers(**more).items())]
        return "\r\n".join([*lines, "", ""]).encode()

    async def send(self, method="GET", path="/", *, data=None, **headers):
        """From 127.0.0.1, as a port-forward would."""
        return await call(self.port, method, path, data=data, headers=self.headers(**headers))

    async def metrics(self):
        return (await call(self.metrics_port, "GET", "/metrics")).body.decode()

    async def stop_router(self):
        self.server.stop()
        await self.running
