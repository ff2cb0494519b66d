"""Gives the simulated node's pods a real `sandboxd` each, and volumes that are folders.

Each sandboxd is process 1 of a PID namespace, and listens at a loopback address of its own. A
stand-in for a CSI driver copies folders.
"""

import asyncio
import contextlib
import secrets
from pathlib import Path

from api import Forbidden, PersistentVolumeClaim, Pod, crd_for, unpack
from api.client.apply import apply
from api.clock import micro_time, utc_now
from api.sandboxes.volume_snapshots import VolumeSnapshot, VolumeSnapshotClass
from controller import Controller, Manager
from controller.snapshot.progress import Failed, require_guard
from dataplane.ports import TUNNEL_OPENED
from envtest import commands
from sandboxctl.install.snapshot_guard import snapshot_guard
from tests.support import BIN, pod_template, template, volume, whole
from tests.support.sandboxd import AS_PROCESS_ONE, call

CSI_CRDS = [crd_for(VolumeSnapshot), crd_for(VolumeSnapshotClass)]
CSI_CLASS = "with-snapshots"
CSI_CLASSES = f"""
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {{name: {CSI_CLASS}}}
provisioner: folders.example.com
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: {{name: folders}}
driver: folders.example.com
deletionPolicy: Delete
"""


def with_workspace(name="tpl", meta=None, storage_class=None, **spec):
    """A template whose workspace is on a volume."""
    mounted = {"volumeMounts": [{"name": "data", "mountPath": "/workspace"}]}
    pod, data = pod_template(container=mounted, securityContext={"runAsUser": 1000}), volume()
    if storage_class:
        data = data.replace(spec=unpack(data.spec) | {"storageClassName": storage_class})
    return template(name, meta, pod_template=pod, volume_claim_templates=(data,), **spec)


async def install_guard(env):
    for manifest in snapshot_guard():
        await apply(env.client, manifest)

    async def is_in_force():
        with contextlib.suppress(Failed, Forbidden):
            await require_guard(env.namespace, env)
            return True

    await env.eventually(is_in_force)


class Machines:
    def __init__(self, env, csi=False):
        self._env, self._csi = env, csi
        self._daemons = env.cluster.new_daemons(f"{env.namespace}-machines")
        self._disks = env.cluster.scratch / env.namespace / "disks"
        self._machines = {}
        self.at_cut = None
        """Called as the driver is about to cut a snapshot."""

    @contextlib.asynccontextmanager
    async def running(self):
        manager = Manager(self._env.cluster.kubeconfig, namespace=self._env.namespace)
        manager.add(Controller(Pod, self._tend))
        manager.cache.track(Pod).subscribe(self._note)
        if self._csi:
            manager.add(Controller(VolumeSnapshot, self._cut))
        async with self._env.node.hold():
            await self._env.run(manager)
            try:
                yield self
            finally:
                manager.stop()
                self._daemons.stop_all()

    def has(self, sandbox):
        return any(
            each["sandbox"] == sandbox and each.get("up") for each in self._machines.values()
        )

    def folder_of(self, sandbox):
        return self._machine(sandbox)["folder"]

    async def run(self, sandbox, command):
        """Straight at the pod, whether or not the router would let it in."""
        body = {"command": command}
        answer = await call(
            8888, "POST", "/execute", host=self._machine(sandbox)["host"], json=body
        )
        assert answer.json["exit_code"] == 0, answer.json
        return answer.json["stdout"]

    async def rest(self, sandbox, method, path, **options):
        return await call(8080, method, path, host=self._machine(sandbox)["host"], **options)

    @contextlib.asynccontextmanager
    async def paused(self, sandbox):
        reader, writer = await asyncio.open_connection(self._machine(sandbox)["host"], 8080)
        with contextlib.closing(writer):
            writer.write(b"POST /v1/copies/test/hold HTTP/1.1\r\nHost: x\r\n\r\n")
            await reader.readexactly(len(TUNNEL_OPENED) + 1)
            yield

    def states(self):
        """Of every process in every sandbox, as `ps` shows them."""
        found, pending = [], [each["pid"] for each in self._machines.values() if "pid" in each]
        while pending:
            with contextlib.suppress(OSError):
                folder = Path(f"/proc/{(pid := pending.pop())}")
                found.append((folder / "stat").read_text().rpartition(") ")[2][0])
                pending += (folder / f"task/{pid}/children").read_text().split()
        return found

    def kill(self, sandbox):
        """Its container dies, and the kubelet starts it again."""
        self._daemons.stop((machine := self._machine(sandbox))["uid"])
        return self._boot(machine)

    def _machine(self, sandbox):
        return next(each for each in self._machines.values() if each["sandbox"] == sandbox)

    def _note(self, change):
        if change.old and not change.new and self._machines.pop(change.old.uid, None):
            self._daemons.stop(change.old.uid)

    async def _tend(self, pod, ctx):
        if pod.ready or pod.spec.scheduling_gates or not pod.controller_ref:
            return
        if pod.uid not in self._machines:
            spec = (await whole(self._env, pod))["spec"]
            flags = [f for f in spec["containers"][0].get("command", ()) if f == "--snapshot-store"]
            self._machines[pod.uid] = machine = {
                "uid": pod.uid,
                "sandbox": pod.controller_ref.name,
                "host": "127.{}.{}.{}".format(*(2 + secrets.randbelow(250) for _ in range(3))),
                "folder": await self._workspace(pod, spec),
                "flags": flags,
            }
            await self._boot(machine)
        if machine := self._machines.get(pod.uid):
            await self._env.node.make_ready(pod, address=machine["host"])

    async def _boot(self, machine):
        where = (f"--root-dir={machine['folder']}", f"--listen-host={machine['host']}")
        command = [*AS_PROCESS_ONE, BIN / "sandboxd", *where, *machine["flags"]]
        await self._eventually(machine, listening=False)
        machine["pid"] = self._daemons.start(machine["uid"], command)
        await self._eventually(machine, listening=True)
        machine["up"] = True

    async def _eventually(self, machine, listening):
        async def is_so():
            try:
                (await asyncio.open_connection(machine["host"], 8888))[1].close()
            except OSError:
                return not listening or machine["uid"] not in self._machines
            return listening

        await self._env.eventually(is_so, what="sandboxd")

    async def _workspace(self, pod, spec):
        claims = (each.get("persistentVolumeClaim") for each in spec.get("volumes", ()))
        name = next((each["claimName"] for each in claims if each), None)
        claim = name and await self._env.until_exists(PersistentVolumeClaim, name)
        folder = self._disks / (claim or pod).uid
        source = claim and unpack(claim.spec).get("dataSource")
        if source and not folder.exists():
            taken = await self._env.find(VolumeSnapshot, source["name"])
            await commands.run("cp", "-a", self._disks / taken.uid, folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    async def _cut(self, taken, ctx):
        if taken.status.ready_to_use:
            return
        if not (self._disks / taken.uid).exists():
            name = taken.spec.source.persistent_volume_claim_name
            claim = await self._env.find(PersistentVolumeClaim, name)
            if self.at_cut:
                await self.at_cut()
            await commands.run("cp", "-a", self._disks / claim.uid, self._disks / taken.uid)
        status = taken.status.replace(creation_time=micro_time(utc_now()), ready_to_use=True)
        await ctx.set_status(taken, status)
