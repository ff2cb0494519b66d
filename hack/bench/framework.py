"""One small operator, examples/banner, on this framework and on kopf."""

import asyncio
import os
import re
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from api import Client, Condition, ConfigMap, Model, Namespace, ObjectMeta, Resource, Status
from api.clock import utc_now
from controller import child_of
from envtest import Cluster
from hack.bench import meters
from hack.bench.harness import ROOT, TENANT, watching
from hack.bench.results import Results

OBJECTS = 5_000

_AT_ONCE = 16
_QUIET_SECONDS = 2
_TIMEOUT_SECONDS = 900
_WRITES = re.compile(
    rb'^apiserver_request_total\{.*resource="(?:banners|configmaps|events)"'
    rb'.*verb="(?:APPLY|PATCH|POST|PUT)".*\} (\S+)$',
    re.M,
)
_OURS = [
    *(sys.executable, str(ROOT / "examples/banner/banner.py"), "--leader-elect=false"),
    *("--metrics-bind-address=0", "--health-probe-bind-address=0"),
]
_KOPF = [sys.executable, "-m", "kopf", "run", "--standalone", "--all-namespaces", "--quiet"]
_KOPF += [str(Path(__file__).with_name("banner_kopf.py"))]


class BannerSpec(Model):
    text: str


class Banner(Resource, group="demo.example.com", version="v1"):
    spec: BannerSpec
    status: Status = Status()


class _Cost(NamedTuple):
    seconds: float
    writes: float = 0
    cpu_seconds: float = 0
    mebibytes: float = 0


async def beside_kopf(results: Results, runs: int) -> None:
    title = f"{OBJECTS:,} objects"
    for _ in range(runs):
        ours, kopf, floor = await _measure(_OURS), await _measure(_KOPF), await _measure(None)
        untuned = await _measure(["env", "UNTUNED=1", *_KOPF])
        for name, cost in (("ours", ours), ("kopf", kopf), ("kopf with its defaults", untuned)):
            results.add(f"{title}, {name}: time to converge", cost.seconds, "s")
            results.add(f"{title}, {name}: writes per object", cost.writes / OBJECTS)
            results.add(f"{title}, {name}: CPU", cost.cpu_seconds, "s")
            results.add(f"{title}, {name}: peak RSS", cost.mebibytes, "MiB")
        results.add(f"{title}: time over kopf's", ours.seconds / kopf.seconds, "x", 1 / 5)
        results.add(f"{title}: the floor's time over kopf's", floor.seconds / kopf.seconds, "x")
        results.add(f"{title}: CPU over kopf's", ours.cpu_seconds / kopf.cpu_seconds, "x")
        results.add(f"{title}: memory over kopf's", ours.mebibytes / kopf.mebibytes, "x", 1 / 3)


async def _measure(command: list[str] | None) -> _Cost:
    """From the operator's start until every object is Ready. With no command, the floor's time."""
    async with Cluster(crds=[Banner]) as cluster, Client(cluster.kubeconfig) as client:
        banners = await _create_banners(client)
        waiting, converged = {banner.name for banner in banners}, asyncio.Event()

        def see(banner: Banner) -> None:
            if banner.status.holds("Ready"):
                waiting.discard(banner.name)
            if not waiting:
                converged.set()

        daemons, before = cluster.new_daemons("bench"), await _writes(client)
        try:
            async with watching(client, Banner, see), asyncio.timeout(_TIMEOUT_SECONDS):
                started = time.perf_counter()
                if command:
                    env = {"KUBECONFIG": str(cluster.kubeconfig), "PYTHONDONTWRITEBYTECODE": ""}
                    pid = daemons.start("operator", command, env=os.environ | env)
                else:
                    await _for_each(banners, lambda banner: _publish(banner, client))
                await converged.wait()
                seconds = time.perf_counter() - started
            if not command:
                return _Cost(seconds)
            earlier = -1
            while (writes := await _writes(client)) != earlier:  # kopf writes on after Ready
                earlier = writes
                await asyncio.sleep(_QUIET_SECONDS)
            assert len(await client.list(ConfigMap, TENANT)) == OBJECTS
            cpu, memory = meters.cpu_seconds(pid), meters.peak_mebibytes(pid)
            return _Cost(seconds, writes - before, cpu, memory)
        finally:
            daemons.stop_all()


async def _create_banners(client: Client) -> list[Banner]:
    await client.create(Namespace(metadata=ObjectMeta(name=TENANT)))
    names = (ObjectMeta(name=f"banner-{number}", namespace=TENANT) for number in range(OBJECTS))
    await _for_each(
        [Banner(metadata=each, spec=BannerSpec(text="hello")) for each in names], client.create
    )
    return await client.list(Banner, TENANT)


async def _publish(banner: Banner, client: Client) -> None:
    await client.create(ConfigMap(metadata=child_of(banner), data={"text": banner.spec.text}))
    status = banner.status.with_conditions([Condition.true("Ready", "Published")], 1, utc_now())
    await client.patch(Banner, banner.key, {"status": status}, subresource="status")


async def _for_each(banners: list[Banner], act: Callable[[Banner], Awaitable[object]]) -> None:
    remaining = iter(banners)

    async def work() -> None:
        for banner in remaining:
            await act(banner)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def _writes(client: Client) -> int:
    metrics = await client.request("GET", "/metrics", raw=True)
    return sum(int(float(count)) for count in _WRITES.findall(metrics))
