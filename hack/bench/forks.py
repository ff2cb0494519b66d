"""Benchmarks of forks, snapshots and thaws, with `tar | tar` and a warm claim as the baseline."""

import asyncio
import json
import os
import secrets
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import aiohttp
import uvloop

from api import (
    Client,
    DeclaredService,
    IdleRules,
    Key,
    LocalReference,
    ObjectMeta,
    Pod,
    Resource,
    SandboxActivity,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxFork,
    SandboxForkSpec,
    SandboxPolicySpec,
    SandboxSnapshot,
    SandboxSnapshotSpec,
    SandboxWarmPool,
    ShortSandbox,
    ShortSandboxSpec,
)
from api.model import Json
from api.resource import R
from dataplane import ports
from dataplane.sandboxd.files import STAGING_PREFIX
from envtest import Cluster, commands
from hack.bench.accounts import account_token
from hack.bench.results import Results
from informers import InformerFactory, Scope
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.install.sample import POOL, POOL_SIZE

_TIMES = 5
_HOME = "default"
_ROUTER = f"http://sandbox-router-svc.{NAMESPACE}.svc.cluster.local:{ports.ROUTER}"
_SERVER_PORT = 3000
_SETTLE_SECONDS = 2
_TIMEOUT_SECONDS = 120
# 100 MiB in 5,000 files.
_FILL = """python - <<'END'
import os
for n in range(5000):
    os.makedirs(f"tree/{n // 50}", exist_ok=True)
    with open(f"tree/{n // 50}/{n}", "wb") as file:
        file.write(os.urandom(20972))
END"""
# Onto the same volume, and under a name that no fork copies.
_TAR = f"""to=$(mktemp -d {STAGING_PREFIX}XXXXXX); TIMEFORMAT=%R
time tar -cf - tree | tar -C $to -xf -"""


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    for _ in range(runs):
        printed = await commands.run(*cluster.on_node(sys.executable, "-m", "hack.bench.forks"))
        ms = {name: median(times) * 1000 for name, times in json.loads(printed).items()}
        results.add("Fork: until its first command's output", ms["fork"], "ms")
        results.add("Fork: the tree through two tars", ms["tar"], "ms")
        results.add("Fork: a warm claim, until the same", ms["claim"], "ms")
        results.add("Fork: over those two", ms["fork"] / (ms["tar"] + ms["claim"]), "x", most=1.5)
        results.add("Fork: the source's pause", ms["fork pause"], "ms", most=1000)
        results.add("Snapshot: until it is taken", ms["snapshot"], "ms")
        results.add("Snapshot: the source's pause", ms["snapshot pause"], "ms", most=1000)
        for route in ("a command", "a server's response"):
            added = ms[f"frozen: {route}"] - ms[f"idle: {route}"]
            results.add(f"Thaw: added to {route}", added, "ms", most=10)


class Run:
    """One run. `main` makes it in a process on the node's network, and prints its times as JSON."""

    def __init__(self, client: Client, http: aiohttp.ClientSession) -> None:
        self._client, self._http = client, http
        self.informers, self._changed = InformerFactory(client), asyncio.Event()
        self.times: dict[str, list[float]] = {}
        for kind in (
            SandboxClaim,
            SandboxFork,
            SandboxSnapshot,
            SandboxActivity,
            SandboxWarmPool,
            Pod,
        ):
            self.informers.informer(kind, Scope(_HOME)).subscribe(lambda _: self._changed.set())

    async def forks(self) -> None:
        source = await self._claim()
        name = source.status.sandbox.name
        await self._execute(name, _FILL)
        made: list[Resource] = [source]
        for _ in range(_TIMES):
            await self._settle()
            self._note("tar", float((await self._execute(name, _TAR))["stderr"]))

            began = await self._settle()
            await self._execute((plain := await self._claim()).status.sandbox.name, "true")
            self._note("claim", time.monotonic() - began)

            began, spec = await self._settle(), SandboxForkSpec(sandbox=name)
            fork = await self._client.create(SandboxFork(metadata=_named("fork"), spec=spec))
            twin = await self._until(SandboxClaim, fork.name, lambda claim: claim.sandbox_key)
            await self._execute(twin.status.sandbox.name, "test -s tree/99/4999")
            self._note("fork", time.monotonic() - began)
            fork = await self._until(SandboxFork, fork.name, lambda each: each.status.finished)
            self._note("fork pause", fork.status.paused_ms / 1000)

            began, asked = await self._settle(), SandboxSnapshotSpec(sandbox=name)
            taken = await self._client.create(SandboxSnapshot(metadata=_named("snap"), spec=asked))
            taken = await self._until(SandboxSnapshot, taken.name, lambda s: s.status.size_bytes)
            self._note("snapshot", time.monotonic() - began)
            self._note("snapshot pause", taken.status.paused_ms / 1000)
            # Only at the end: ext4 makes files slowly for a while after it has deleted many.
            made += [plain, fork, twin, taken]
        for each in made:
            await self._client.delete(each)

    async def thaws(self) -> None:
        """Two sandboxes are idle for as long, and only one is frozen."""
        serve = f"exec python -m http.server {_SERVER_PORT}"
        web = DeclaredService(name="web", command=serve, port=_SERVER_PORT)
        shorts = {}
        for state, span in (("frozen", "2s"), ("idle", "1h")):
            rules = SandboxPolicySpec(idle=IdleRules(freeze_after=span))
            spec = ShortSandboxSpec(services=(web,), policy=rules)
            shorts[state] = await self._client.create(
                ShortSandbox(metadata=_named(state), spec=spec)
            )
            await self._until(Pod, shorts[state].name, lambda pod: pod.ready)
        for route in ("a command", "a server's response") * _TIMES:
            for state, short in shorts.items():
                await self._until(SandboxActivity, shorts["frozen"].name, _is_frozen)
                await asyncio.sleep(_SETTLE_SECONDS)
                began = time.monotonic()
                if route == "a command":
                    await self._execute(short.name, "true")
                else:
                    await self._ask(short.name, "GET", "/", _SERVER_PORT)
                self._note(f"{state}: {route}", time.monotonic() - began)
                await asyncio.sleep(0.5)
        for short in shorts.values():
            await self._client.delete(short)

    async def _claim(self) -> SandboxClaim:
        spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=POOL))
        made = await self._client.create(SandboxClaim(metadata=_named("claim"), spec=spec))
        return await self._until(SandboxClaim, made.name, lambda claim: claim.ready)

    async def _settle(self) -> float:
        """With the pool full, and nothing left to write to the disk. Returns the time."""
        await asyncio.sleep(_SETTLE_SECONDS)
        await self._until(SandboxWarmPool, POOL, lambda p: p.status.ready_replicas == POOL_SIZE)
        await asyncio.to_thread(os.sync)
        return time.monotonic()

    async def _execute(self, sandbox: str, command: str) -> Json:
        asked = {"command": command}
        result: Json = json.loads(await self._ask(sandbox, "POST", "/execute", json=asked))
        assert not result["exit_code"], result
        return result

    async def _ask(
        self, sandbox: str, method: str, path: str, port: int = ports.SANDBOXD_HTTP, **options: Any
    ) -> bytes:
        headers = {"X-Sandbox-ID": sandbox, "X-Sandbox-Port": str(port)}
        async with self._http.request(
            method, _ROUTER + path, headers=headers, **options
        ) as response:
            assert response.status == 200, await response.text()
            return await response.read()

    async def _until(self, kind: type[R], name: str, holds: Callable[[R], object]) -> R:
        store = self.informers.informer(kind, Scope(_HOME)).store
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            while not ((found := store.get(Key(_HOME, name))) and holds(found)):
                self._changed.clear()
                await self._changed.wait()
        return found

    def _note(self, name: str, seconds: float) -> None:
        self.times.setdefault(name, []).append(seconds)


def _is_frozen(activity: SandboxActivity) -> bool:
    return activity.status.state == "Frozen"


def _named(stem: str) -> ObjectMeta:
    return ObjectMeta(name=f"{stem}-{secrets.token_hex(3)}", namespace=_HOME)


async def main() -> None:
    async with Client(os.environ["KUBECONFIG"]) as client, aiohttp.ClientSession() as http:
        http.headers["Authorization"] = f"Bearer {await account_token(client, _HOME, 'bench')}"
        run = Run(client, http)
        watching = asyncio.create_task(run.informers.run())
        await run.informers.wait_until_synced()
        await run.forks()
        await run.thaws()
        print(json.dumps(run.times))
        watching.cancel()


if __name__ == "__main__":
    uvloop.run(main())
