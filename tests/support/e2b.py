"""A team on the E2B API: a namespace with a pool of real sandboxds, a key, and E2B's own SDK."""

import contextlib
import os

# With no address, the SDKs call E2B's public service.
os.environ.update(
    E2B_API_URL="http://127.0.0.1:9", E2B_SANDBOX_URL="http://127.0.0.1:9", E2B_DOMAIN="localhost"
)

import e2b
from e2b_code_interpreter import AsyncSandbox, Sandbox

from api import ObjectMeta, SandboxClaim, SandboxKeySpec, Secret
from controller import Settings
from envtest.control_plane import free_ports
from sandboxctl.commands.keys import create_key
from tests.support import pool
from tests.support.machines import Machines, install_guard, with_workspace
from tests.support.router import RouterHarness
from tests.support.sandboxd import call

__all__ = ["AsyncSandbox", "Replica", "Sandbox", "Team", "e2b", "team_in"]

DOMAIN = "localhost"


class Replica(RouterHarness):
    async def start_api(self, *flags, home=None):
        [self.api_port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self.api_port}"
        name, home = f"signing-{self.env.namespace}", home or self.env.namespace
        if not await self.env.find(Secret, name, home):
            await self.env.client.create(Secret(metadata=ObjectMeta(name=name, namespace=home)))
        api = (f"--api-bind-address=127.0.0.1:{self.api_port}", f"--api-secret={name}")
        await self.start_router(*api, f"--api-domain={DOMAIN}", "--audit", *flags)
        return self


class Team:
    def __init__(self, env, machines, stack):
        self.env, self.machines, self._stack = env, machines, stack
        self.api = self.key = None

    async def add_replica(self, *flags, **options):
        return await Replica(self.env, self._stack).start_api(*flags, **options)

    async def add_key(self, name, **limits):
        spec = SandboxKeySpec(sha256="", **limits)
        return await create_key(self.env.client, self.env.key(name), spec)

    def options(self, key=None, api=None):
        """For any call of the SDK's."""
        url = (api or self.api).url
        return {"api_key": key or self.key, "api_url": url, "sandbox_url": url, "retries": 0}

    async def create(self, template="base", key=None, api=None, **asked):
        return await AsyncSandbox.create(template, **asked, **self.options(key, api))

    async def ids(self, **query):
        pages = AsyncSandbox.list(e2b.SandboxQuery(**query), **self.options())
        return [each.sandbox_id for each in await pages.next_items()]

    async def call(self, method, path, key=None, api=None, headers=None, **options):
        headers = {"x-api-key": self.key if key is None else key, **(headers or {})}
        return await call((api or self.api).api_port, method, path, headers=headers, **options)

    async def visit(self, box, port, path="/", method="GET", **headers):
        """At the port's own host."""
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return await call(
            self.api.api_port, method, path, headers={"host": box.get_host(port), **named}
        )

    async def claim_of(self, box):
        return await self.env.find(SandboxClaim, box.sandbox_id)


@contextlib.asynccontextmanager
async def team_in(env):
    await install_guard(env)
    await env.start_sandbox_controllers(Settings(policies=True, hibernation=True, snapshots=True))
    async with Machines(env).running() as machines, contextlib.AsyncExitStack() as stack:
        await env.create(with_workspace())
        await env.create(pool("base", replicas=0))
        team = Team(env, machines, stack)
        team.key = await team.add_key("main")
        yield team
