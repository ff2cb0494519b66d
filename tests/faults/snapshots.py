"""The campaign in which no byte is lost and nothing stays frozen: `make faults-snapshots`.

Each workload snapshots a sandbox, forks it and rolls it back, while a process in it writes. The
harness kills the controller at each of its writes. Other workloads kill the router, or the sandboxd
at either end, at each step of each copy.
"""

import asyncio
import sys

from api import PersistentVolumeClaim, Pod, Sandbox, SandboxClaim, SandboxPolicy
from api.sandboxes import ALL_KINDS, names
from api.sandboxes.copy import SandboxCopy
from api.sandboxes.volume_snapshots import VolumeSnapshot
from envtest import Campaign, Workload, faults
from tests.faults.suite import CAMPAIGN as SANDBOXES
from tests.faults.suite import controller_command, run_blows_and_kills
from tests.support import claim, ready, ready_pool, write_to
from tests.support.forked import forking_popen
from tests.support.hibernation import survey
from tests.support.machines import (
    CSI_CLASS,
    CSI_CLASSES,
    CSI_CRDS,
    Machines,
    install_guard,
    with_workspace,
)
from tests.support.snapshots import fork, rollback, snapshot, succeeded

OPERATIONS = ("snapshot", "fork", "rollback")
# The router's writes, and the two stretches between them.
STEPS = ("Copying", "streaming", "Committing", "swapping", "Succeeded")
PAUSE_STEPS = ("Copying", "Paused", "cutting", "Succeeded")
# The writer keeps `a` and `b` in step, so that a copy which was not taken at one moment shows.
FILL = """
mkdir -p tree && cd tree && head -c 24M /dev/urandom > large && ln large twin && ln -s large link
for n in $(seq 400); do echo $n > file-$n; done
"""
WRITER = "while :; do echo >> a; echo >> zz/b; sleep 0.002; done"


class Run:
    def __init__(self, trial, csi, victim=None, operation=None, step=None):
        self.trial, self._csi = trial, csi
        self._victim, self._operation, self._step = victim, operation, step
        self.machines, self._struck = Machines(trial, csi), False
        self._routers = trial.cluster.new_daemons(f"{trial.namespace}-routers")

    async def prepare(self):
        trial = self.trial
        await trial.apply(CSI_CLASSES)
        await install_guard(trial)
        await trial._stack.enter_async_context(self.machines.running())
        trial._stack.callback(self._routers.stop_all)
        self._start_router()
        await ready_pool(trial, 0, with_workspace(storage_class=self._csi and CSI_CLASS))
        await ready(trial, claim("source"))
        await self.machines.run("source", f"mkdir zz; {FILL}")
        await self.machines.rest("source", "PUT", "/v1/services/writer", json={"command": WRITER})
        self.files = survey(self.machines.folder_of("source") / "tree")
        await self._assert_running("source")

    async def act(self):
        trial, machines = self.trial, self.machines
        made = [await self._do("snapshot", snapshot(sandbox="source"))]
        await self._assert_whole("source")

        made.append(await self._do("fork", fork(sandbox="source", count=2)))
        for name in ("source", "twin-1", "twin-2"):
            await self._assert_whole(name)

        await machines.run("source", "rm -r tree; touch mistake")
        made.append(await self._do("rollback", rollback(sandbox="source")))
        await machines.run("source", "test ! -e mistake; touch later")
        await self._assert_whole("source")

        for each in (*made, *[c for c in await trial.list(SandboxClaim) if c.name != "source"]):
            await trial.delete(each)
        for kind, count in (
            (Sandbox, 1),
            (Pod, 1),
            (PersistentVolumeClaim, 1),
            (SandboxPolicy, 0),
            (VolumeSnapshot, 0),
            (SandboxCopy, 0),
        ):
            await trial.eventually(
                lambda k=kind: trial.list(k), lambda left, n=count: len(left) == n
            )
        assert (machines.folder_of("source") / "later").exists(), "a late copy undid later work"
        assert self._struck or not self._victim, "the blow never fell"

    async def _do(self, operation, request):
        watching = None
        if operation == self._operation:
            watching = asyncio.ensure_future(self._strike_at_step())
        done = await succeeded(self.trial, request)
        if watching:
            assert self._struck, "the blow never fell"
            await watching
        return done

    async def _assert_whole(self, name):
        folder = self.machines.folder_of(name)
        assert survey(folder / "tree") == self.files, f"the files of {name} have changed"
        await self._assert_running(name)
        async with self.machines.paused(name):
            lead = (folder / "a").stat().st_size - (folder / "zz/b").stat().st_size
        # Each restart of the writer, and its present turn, may leave `a` one ahead.
        assert 0 <= lead <= 4, f"the files of {name} are not of one moment: {lead}"
        await self.trial.eventually(
            lambda: asyncio.sleep(0, [*folder.glob(".sandboxd-*")]), lambda left: not left
        )

    async def _assert_running(self, name):
        written = self.machines.folder_of(name) / "zz/b"

        def size():
            return asyncio.sleep(0, written.stat().st_size if written.exists() else 0)

        before = await size()
        await self.trial.eventually(size, lambda now: now > before, f"{name} to run on")

    async def _strike_at_step(self):
        trial, reached, struck = self.trial, asyncio.Event(), asyncio.Event()

        async def hold():
            await self._note_copy()
            reached.set()
            await struck.wait()

        def writes(phase):
            is_status = write_to(SandboxCopy, "PATCH", "status")
            return lambda call: is_status(call) and f'"{phase}"'.encode() in call.body

        async def then_hold(forward):
            await self._note_copy()
            reply = await forward()
            reached.set()
            return reply

        if self._step == "cutting":
            self.machines.at_cut = hold
        elif self._step == "swapping":
            trial.proxy.inject(writes("Committing"), then_hold)
        elif self._step == "streaming":
            await trial.eventually(self._note_copy)
            await self._until_streaming()
            reached.set()
        else:
            trial.proxy.inject(writes(self._step), faults.before(hold))
        await reached.wait()
        self._struck = True
        try:
            await self._strike()
        finally:
            struck.set()

    async def _note_copy(self):
        """Beforehand, because it may have finished by the time that the blow falls."""
        for copy in await self.trial.list(SandboxCopy):
            if not copy.status.finished:
                self._copy = copy.spec
                return copy
        return None

    async def _until_streaming(self):
        disks = self.trial.cluster.scratch / self.trial.namespace / "disks"
        while not any(disks.glob("*/.sandboxd-staging-copy/new/*")):  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    async def _strike(self):
        if self._victim == "router":
            self._routers.stop("router")
            self._start_router()
        else:
            end = self._copy.source if self._victim == "source" else self._copy.targets[0]
            await self.trial.eventually(lambda: asyncio.sleep(0, self.machines.has(end.name)))
            await self.machines.kill(end.name)

    def _start_router(self):
        trial = self.trial
        flags = (f"--kubeconfig={trial.proxy.kubeconfig}", f"--namespace={trial.namespace}")
        quiet = ("--metrics-bind-address=0", "--health-probe-bind-address=0")
        program = (sys.executable, "-m", "dataplane.router.main", "--bind-address=127.0.0.1:0")
        self._routers.start("router", [*program, *flags, *quiet])


def workload(name, *choices):
    async def prepare(trial):
        trial.run_of_workload = Run(trial, *choices)
        await trial.run_of_workload.prepare()

    return Workload(name, lambda trial: trial.run_of_workload.act(), prepare)


def no_copy_commits_into_an_open_sandbox(history):
    for step, world in history.replay(SandboxCopy):
        if step.new and step.new.status.phase == "Committing":
            for end in step.new.spec.targets:
                target = world.get(Sandbox, step.new.key._replace(name=end.name))
                if target and not (end.packed or names.AWAITING_FILES in target.annotations):
                    yield f"{end.name} was open to requests: {step}"


def campaign(*workloads):
    return Campaign(
        controller_command,
        SANDBOXES.kinds,
        workloads,
        invariants=[no_copy_commits_into_an_open_sandbox],
        incidental={*SANDBOXES.incidental, "podIP", "podIPs"},
        crds=[*ALL_KINDS, *CSI_CRDS],
        popen=forking_popen,
        patience_seconds=90,
    )


CONTROLLER = campaign(workload("copies", False), workload("clones", True))
BLOWS = campaign(
    *(
        workload(f"{victim}-dies-in-{operation}-{step.lower()}", False, victim, operation, step)
        for victim in ("router", "source", "target")
        for operation in OPERATIONS
        for step in STEPS
    ),
    *(
        workload(f"{victim}-dies-in-pause-{step.lower()}", True, victim, "snapshot", step)
        for victim in ("router", "source")
        for step in PAUSE_STEPS
    ),
)


if __name__ == "__main__":
    sys.exit(run_blows_and_kills(BLOWS, CONTROLLER, least_kills=100))
