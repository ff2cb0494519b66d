"""Benchmarks of waking, archiving and restoring, with restic alone as the baseline."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import uvloop

from api import (
    Client,
    IdleRules,
    Key,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Resource,
    Sandbox,
    SandboxPolicySpec,
    SandboxStorage,
    Secret,
    ShortSandbox,
    ShortSandboxSpec,
)
from api.model import Json
from api.resource import R
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET, record_of
from dataplane import ports
from dataplane.archiver.volumes import flush
from envtest import Cluster, commands
from envtest.programs.conda import restic_program
from hack.bench import meters
from hack.bench.accounts import account_token
from hack.bench.results import Results
from informers import Change, InformerFactory, Scope
from sandboxctl.archives.requests import keep_awake
from sandboxctl.install.manifests import IMAGE, NAMESPACE

_WAKES = 5
_SIZES = {"100 MiB": 100, "1 GiB": 1024}
_HOME = "default"
_ROUTER = f"http://sandbox-router-svc.{NAMESPACE}.svc.cluster.local:{ports.ROUTER}"
_MEBIBYTE = 2**20
_TIMEOUT_SECONDS = 600
_SETTLE_SECONDS = 2
_SAMPLE_SECONDS = 0.1


async def measure_on(cluster: Cluster, results: Results, runs: int) -> None:
    arguments = (await restic_program(), cluster.scratch)
    command = cluster.on_node(sys.executable, "-m", "hack.bench.hibernation", *arguments)
    for _ in range(runs):
        found = json.loads(await commands.run(*command))
        steps = zip(*found["wakes"], strict=True)
        created, running, ready, whole = (median(times) * 1000 for times in steps)
        results.add("Wake: until the response, p50", whole, "ms", most=1500)
        results.add("Wake: until its pod may be scheduled", created, "ms")
        results.add("Wake: until the kubelet reports it running", running, "ms")
        results.add("Wake: until the kubelet reports it Ready", ready, "ms")
        for size, cycle in found["cycles"].items():
            for verb, took in cycle.items():
                results.add(f"{size}: {verb}", took["ours"], "s")
                results.add(f"{size}: {verb}, by restic alone", took["restic"], "s")
                results.add(f"{size}: {verb}, one pod's start", took["pod"], "s")
                ratio = (took["ours"] - took["pod"]) / took["restic"]
                results.add(f"{size}: {verb} less that start, over restic's", ratio, "x", most=1.3)
                results.add(f"{size}: {verb}, archiver's peak RSS", took["memory"], "MiB")
            response = cycle["restore"]["response"]
            results.add(f"{size}: a request to an archived sandbox", response, "s")


class Run:
    """One run. `main` makes it in a process on the node's network, and prints its times as JSON."""

    def __init__(
        self, client: Client, http: aiohttp.ClientSession, restic: str, scratch: str
    ) -> None:
        self._client, self._http, self._restic, self._scratch = client, http, restic, scratch
        self._key = Key(_HOME, f"idle-{secrets.token_hex(3)}")
        self.informers = InformerFactory(client)
        self._seen: list[tuple[float, Resource]] = []
        for kind in (Pod, Sandbox, PersistentVolumeClaim):
            self.informers.informer(kind, Scope(_HOME)).subscribe(self._note)

    async def measure(self) -> Json:
        spec = ShortSandboxSpec(
            storage=SandboxStorage(size="2Gi"),
            policy=SandboxPolicySpec(idle=IdleRules(suspend_after="4s")),
        )
        metadata = ObjectMeta(name=self._key.name, namespace=_HOME)
        short = await self._client.create(ShortSandbox(metadata=metadata, spec=spec))
        wakes = [await self._wake() for _ in range(_WAKES)]
        cycles = {name: await self._cycle(size) for name, size in _SIZES.items()}
        await self._client.delete(short)
        return {"wakes": wakes, "cycles": cycles}

    async def _wake(self) -> list[float]:
        """The seconds from the request to each step of the pod, and to the response."""
        began = await self._until_suspended()
        await self._ask("GET", "/")
        responded = time.monotonic()
        let_go = await self._when(Pod, self._key, lambda p: not p.spec.scheduling_gates, began)
        ready = await self._when(Pod, self._key, lambda p: p.ready, began)
        running = await self._when(Pod, self._key, lambda p: p.status.pod_ips, began)
        return [moment - began for moment in (let_go, running, ready, responded)]

    async def _cycle(self, mebibytes: int) -> dict[str, dict[str, float]]:
        fill = f"head -c {mebibytes * _MEBIBYTE} /dev/urandom > data && sync"
        await self._ask("POST", "/execute", json={"command": fill})
        await self._until_suspended()
        alone, pods = await self._restic_alone(mebibytes), await self._pod_starts()
        began = await self._until_suspended()
        request = {"metadata": {"annotations": {names.ARCHIVE_REQUESTED: "now"}}}
        sandbox = await self._client.patch(Sandbox, self._key, request)
        archive = await self._until_phase("Archived", began)
        volume = Key(_HOME, f"workspace-{self._key.name}")
        await _until(lambda: self._cached(PersistentVolumeClaim, volume) is None)
        await asyncio.sleep(_SETTLE_SECONDS)
        began, asking = time.monotonic(), asyncio.create_task(self._ask("GET", "/"))
        restore = await self._until_phase("Running", began)
        await asking
        restore["response"] = time.monotonic() - began
        await keep_awake(self._client, sandbox, 0)
        ours = {"archive": archive, "restore": restore}
        return {verb: {**ours[verb], "restic": alone[verb], "pod": pods[verb]} for verb in ours}

    async def _until_phase(self, phase: str, began: float) -> dict[str, float]:
        peaks: dict[str, float] = {}
        sampling = asyncio.create_task(self._sample_helper(peaks))
        ended = await self._when(Sandbox, self._key, lambda s: record_of(s).phase == phase, began)
        sampling.cancel()
        return {"ours": ended - began, "memory": sum(peaks.values())}

    async def _sample_helper(self, peaks: dict[str, float]) -> None:
        while True:
            await asyncio.sleep(5 * _SAMPLE_SECONDS)
            pods = self.informers.informer(Pod, Scope(_HOME)).store
            for pod in (pod for pod in pods if names.ARCHIVER in pod.labels):
                for program in ("sandbox-archiver", "restic"):
                    with contextlib.suppress(OSError, LookupError, ValueError, AssertionError):
                        peak = meters.peak_mebibytes(meters.process_in(pod.uid, program))
                        peaks[program] = max(peaks.get(program, 0), peak)

    async def _restic_alone(self, mebibytes: int) -> dict[str, float]:
        """The archiver's commands, and its flush, on the same disk and the same server."""
        secret = await self._client.get(Secret, Key(_HOME, ARCHIVE_SECRET))
        given = {name: value.decode() for name, value in secret.data.items()}
        environment = {
            "AWS_ACCESS_KEY_ID": given["accessKeyId"],
            "AWS_SECRET_ACCESS_KEY": given["secretAccessKey"],
            "RESTIC_PASSWORD": given["password"],
            "RESTIC_REPOSITORY": f"s3:{given['url']}/baseline/{secrets.token_hex(4)}",
        }

        async def restic(*arguments: str) -> None:
            options = ("--no-cache", "--no-lock", "--quiet")
            await commands.run(self._restic, *options, *arguments, env=environment)

        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            (volume := Path(folder, "workspace")).mkdir()
            with (volume / "data").open("wb") as file:
                file.writelines(os.urandom(_MEBIBYTE) for _ in range(mebibytes))
            flush(Path(folder))
            began = time.monotonic()
            for command in (["init"], ["backup", str(volume)], ["check", "--read-data"]):
                await restic(*command)
            archive = time.monotonic() - began
            shutil.rmtree(volume)
            await asyncio.sleep(_SETTLE_SECONDS)
            began = time.monotonic()
            await restic("restore", "--sparse", f"--target={volume}", f"latest:{volume}")
            flush(Path(folder))
            return {"archive": archive, "restore": time.monotonic() - began}

    async def _pod_starts(self) -> dict[str, float]:
        """Until a bare pod runs: on a new volume, as for a restore, and then on the same one."""
        metadata = ObjectMeta(name=f"bare-{secrets.token_hex(3)}", namespace=_HOME)
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        container = {
            "name": "main",
            "image": IMAGE,
            "command": ["python", "-c", "import time; time.sleep(60)"],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": metadata.name}}]
        spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1}
        took, began = {}, time.monotonic()
        volume = await self._client.create(PersistentVolumeClaim(metadata=metadata, spec=claim))
        for verb in ("restore", "archive"):
            pod = await self._client.create(Pod(metadata=metadata), extra={"spec": spec})
            took[verb] = await self._when(Pod, pod.key, lambda p: p.ready, began) - began
            await self._client.delete(pod)
            await _until(lambda: self._cached(Pod, volume.key) is None)
            await asyncio.sleep(_SETTLE_SECONDS)
            began = time.monotonic()
        await self._client.delete(volume)
        return took

    async def _until_suspended(self) -> float:
        def is_suspended() -> bool:
            sandbox = self._cached(Sandbox, self._key)
            return bool(sandbox and sandbox.status.holds("Suspended"))

        await _until(is_suspended)
        await asyncio.sleep(_SETTLE_SECONDS)
        return time.monotonic()

    async def _ask(self, method: str, path: str, **options: Any) -> None:
        headers = {"X-Sandbox-ID": self._key.name}
        async with self._http.request(
            method, _ROUTER + path, headers=headers, **options
        ) as response:
            assert response.status == 200, await response.text()
            assert not (await response.json()).get("exit_code")

    async def _when(
        self, kind: type[R], key: Key, holds: Callable[[R], object], since: float
    ) -> float:
        """When the watch first showed that."""

        def moments() -> list[float]:
            recent = ((at, obj) for at, obj in self._seen if at > since and obj.key == key)
            return [at for at, obj in recent if isinstance(obj, kind) and holds(obj)]

        await _until(moments)
        return moments()[0]

    def _cached(self, kind: type[R], key: Key) -> R | None:
        return self.informers.informer(kind, Scope(_HOME)).store.get(key)

    def _note(self, change: Change[Any]) -> None:
        if change.new:
            self._seen.append((time.monotonic(), change.new))


async def _until(holds: Callable[[], object]) -> None:
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not holds():  # noqa: ASYNC110
            await asyncio.sleep(_SAMPLE_SECONDS)


async def main(restic: str, scratch: str) -> None:
    async with Client(os.environ["KUBECONFIG"]) as client, aiohttp.ClientSession() as http:
        http.headers["Authorization"] = f"Bearer {await account_token(client, _HOME, 'bench')}"
        run = Run(client, http, restic, scratch)
        watching = asyncio.create_task(run.informers.run())
        await run.informers.wait_until_synced()
        print(json.dumps(await run.measure()))
        watching.cancel()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
