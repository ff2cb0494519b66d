"""Gives the simulated node volumes that are folders, and runs archiver pods as real processes."""

import asyncio
import contextlib
import shutil

from api import ApiError, PersistentVolumeClaim, Pod, Sandbox, Secret
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET
from controller import Controller, Manager
from controller.hibernation.desired import OBJECTS
from tests.support import whole
from tests.support.archiver import run_archiver
from tests.support.hibernation import end_container, survey


class Disks:
    """For one Sandbox, `box`, with one volume, `data`."""

    def __init__(self, env, at_step=None):
        self._env, self._at_step = env, at_step
        self._root = env.cluster.scratch / env.namespace / "archiver"
        self._volume_uid, self._seen, self._running = None, set(), {}
        self.found_by_pods = []
        """What was on the volume as each pod of the Sandbox was created."""

    async def start(self):
        manager = Manager(self._env.cluster.kubeconfig, namespace=self._env.namespace)
        manager.add(Controller(Pod, self._tend, include_deleting=True))
        manager.cache.track(Pod).subscribe(self._note)
        await self._env.run(manager)

    async def folder(self):
        """A new PVC is an empty folder: what the one before it held is gone for good."""
        volume, folder = await self._env.find(PersistentVolumeClaim, "data-box"), self._root
        folder /= "volumes/data"
        if (volume and volume.uid) != self._volume_uid:
            shutil.rmtree(folder, ignore_errors=True)
            self._volume_uid = volume and volume.uid
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _note(self, change):
        ending = change.old and (change.new is None or change.new.deleting)
        if ending and (archiver := self._running.pop(change.old.uid, None)):
            archiver.cancel()

    async def _tend(self, pod, ctx):
        if pod.uid in self._seen or pod.deleting or pod.spec.scheduling_gates:
            return
        if pod.controller_key(Sandbox):
            self.found_by_pods.append(survey(await self.folder()))
            self._seen.add(pod.uid)
        elif names.ARCHIVER in pod.labels and pod.ready:
            self._seen.add(pod.uid)
            self._running[pod.uid] = asyncio.create_task(self._run(pod))

    async def _run(self, pod):
        env = self._env
        with contextlib.suppress(ApiError):
            _, _, *arguments = (await whole(env, pod))["spec"]["containers"][0]["command"]
            secret = await env.find(Secret, ARCHIVE_SECRET)
            await self.folder()
            code, message, _ = await run_archiver(
                *(self._root, env.namespace, secret.data if secret else {}, *arguments),
                content=pod.annotations[OBJECTS],
                at_step=self._at_step and (lambda *at: self._at_step(arguments[0], *at)),
            )
            await env.eventually(lambda: _reported(env, pod, code, message))


async def _reported(env, pod, code, message):
    """The API server may be restarting."""
    with contextlib.suppress(ApiError):
        latest = await env.find(Pod, pod.name)
        if latest and latest.uid == pod.uid:
            await end_container(env, pod, code, message)
        return True
    return False
