"""The campaign in which no byte may be lost: `make faults-hibernation`.

Each workload takes a sandbox down to an archive and back. The harness strikes the controller at
each of its writes. Other workloads kill the archiver, or the storage, at each step of a job.
"""

import asyncio
import sys

from api import IdleRules, PersistentVolumeClaim, Pod, Sandbox, SandboxPolicy
from api.sandboxes import names
from api.sandboxes.hibernation import record_of
from envtest import Campaign, Workload
from envtest.storage import LoopbackStorage
from tests.faults.disks import Disks
from tests.faults.suite import CAMPAIGN as SANDBOXES
from tests.faults.suite import controller_command, run_blows_and_kills
from tests.support import policy, ready, ready_policy, sandbox, under, volume
from tests.support.archiver import kill, objects_of
from tests.support.forked import forking_popen
from tests.support.hibernation import (
    UNASKED,
    ask_for_archive,
    fill,
    request_wake,
    survey,
    until_none,
)

STEPS = {
    "save": ("sweep", "create", "copy", "verify", "seal", "open"),
    "restore": ("open", "restore", "flush"),
    "remove": ("sweep", "remove"),
}
# In these, the blow waits until restic is at work. The others are over in milliseconds.
_MIDWAY_SECONDS = {"create": 0.5, "copy": 0.7, "verify": 0.5, "restore": 0.5}
_BYTES = {"quiet": 2**20, "struck": 48 * 2**20}

_shared = {}


async def shared_storage(cluster):
    """For workloads that do not kill it. It ends with the cluster."""

    async def start():
        await (storage := LoopbackStorage(cluster.new_daemons("shared-storage"))).start()
        return storage

    if cluster not in _shared:
        _shared[cluster] = asyncio.ensure_future(start())
    return await _shared[cluster]


class Run:
    def __init__(self, trial, victim=None, verb=None, step=None):
        self.trial, self._victim, self._due = trial, victim, victim and (verb, step)
        self.disks, self._struck = Disks(trial, victim and self._at_step), False

    async def prepare(self):
        trial = self.trial
        if self._victim == "storage":
            own = LoopbackStorage(trial.cluster.new_daemons(f"{trial.namespace}-storage"))
            self.storage = await trial._stack.enter_async_context(own)
        else:
            self.storage = await shared_storage(trial.cluster)
        await trial.create(self.storage.keys.secret())
        await ready_policy(trial, policy())
        self.box = await ready(trial, sandbox(meta=under(), volume_claim_templates=(volume(),)))
        fill(folder := await self.disks.folder(), _BYTES["struck" if self._victim else "quiet"])
        self.files = survey(folder)
        await self.disks.start()

    async def idle_and_wake(self):
        trial = self.trial
        await self._set_rules(IdleRules(suspend_after="1s", archive_after="1s", **UNASKED))
        await until_none(trial, PersistentVolumeClaim)
        await self._wake()
        await trial.until(self.box, lambda s: not s.metadata.finalizers)
        left = await self._stored()
        assert left == [], f"the archive outlived the wake: {left}"
        assert self._struck or not self._victim, "the blow never fell"

    async def keep_and_delete(self):
        """An archive on request, which stays; then one for idleness, which goes with it."""
        trial = self.trial
        await ask_for_archive(trial, self.box)
        await until_none(trial, PersistentVolumeClaim)
        kept = await self._stored()
        await self._wake(0)
        await self._set_rules(
            IdleRules(suspend_after="1s", archive_after="1s", delete_after="1s", **UNASKED)
        )
        await trial.until_gone(self.box)
        assert kept, "nothing was stored"
        assert await self._stored() == kept, "storage does not hold just the archive to be kept"

    async def _wake(self, seconds=3600):
        await self.trial.eventually(lambda: request_wake(self.trial, self.box, seconds))
        await self.trial.until(self.box, lambda s: s.ready and record_of(s).archive is None)
        await self.trial.eventually(
            lambda: asyncio.sleep(0, len(self.disks.found_by_pods)), lambda pods: pods > 1
        )
        assert survey(await self.disks.folder()) == self.files, "the files came back changed"
        assert all(found == self.files for found in self.disks.found_by_pods), "a pod began early"

    async def _set_rules(self, rules):
        await self.trial.patch(
            await self.trial.find(SandboxPolicy, "tight"), {"spec": {"idle": rules}}
        )

    async def _stored(self):
        bucket = objects_of(self.storage.keys, self.trial.namespace)
        return sorted(entry["path"] for entry in await bucket.list().collect_async())

    async def _at_step(self, verb, step, process):
        if (verb, step) != self._due:
            return
        self._due = None
        if step in _MIDWAY_SECONDS:
            asyncio.get_running_loop().call_later(_MIDWAY_SECONDS[step], self._strike, process)
        else:
            self._strike(process)

    def _strike(self, process):
        assert process.returncode is None, "the blow came too late"
        self._struck = True
        if self._victim == "archiver":
            kill(process)
        else:
            self.storage.kill()
            self.trial.in_background(self.storage.start())


def workload(name, act, *blow):
    async def prepare(trial):
        trial.run_of_workload = Run(trial, *blow)
        await trial.run_of_workload.prepare()

    return Workload(name, lambda trial: act(trial.run_of_workload), prepare)


def no_volume_goes_before_its_copy_is_recorded(history):
    for step, world in history.replay(PersistentVolumeClaim):
        owner = step.old and world.get(Sandbox, step.old.controller_key(Sandbox))
        if step.starts_deletion and owner and not (owner.deleting or history.deleted_by_test(step)):
            record = record_of(owner)
            if not (record.archive and step.old.uid in record.volumes.values()):
                yield f"a volume was deleted with no copy on record: {step}"


def no_archiver_writes_beside_the_pod(history):
    for step, world in history.replay(Pod):
        live = [p for p in world.list(Pod) if not (p.ended or p.spec.scheduling_gates)]
        restoring = [p for p in live if names.ARCHIVER in p.labels and "-restore-" in p.name]
        if restoring and any(pod.controller_key(Sandbox) for pod in live):
            yield f"a restore ran beside the sandbox's pod: {step}"


def campaign(*workloads):
    return Campaign(
        controller_command,
        SANDBOXES.kinds,
        workloads,
        invariants=[no_volume_goes_before_its_copy_is_recorded, no_archiver_writes_beside_the_pod],
        incidental={
            *SANDBOXES.incidental,
            names.HIBERNATION,  # it counts attempts
            *("lastWakeMs", "savedSeconds", "sleptAtGeneration"),
        },
        popen=forking_popen,
        patience_seconds=150,
    )


CONTROLLER = campaign(workload("wake", Run.idle_and_wake), workload("keep", Run.keep_and_delete))
BLOWS = campaign(
    *(
        workload(f"{victim}-dies-in-{verb}-{step}", Run.idle_and_wake, victim, verb, step)
        for victim in ("archiver", "storage")
        for verb, steps in STEPS.items()
        for step in steps
    )
)


if __name__ == "__main__":
    sys.exit(run_blows_and_kills(BLOWS, CONTROLLER, least_kills=60))
