"""Builders and waits for snapshots, forks and rollbacks."""

from api import (
    ObjectMeta,
    SandboxFork,
    SandboxForkSpec,
    SandboxRollback,
    SandboxRollbackSpec,
    SandboxSnapshot,
    SandboxSnapshotSpec,
)
from tests.support import says


def snapshot(name="before", **spec):
    return SandboxSnapshot(metadata=ObjectMeta(name=name), spec=SandboxSnapshotSpec(**spec))


def fork(name="twin", **spec):
    return SandboxFork(metadata=ObjectMeta(name=name), spec=SandboxForkSpec(**spec))


def rollback(name="back", snapshot="before", **spec):
    spec = SandboxRollbackSpec(snapshot=snapshot, **spec)
    return SandboxRollback(metadata=ObjectMeta(name=name), spec=spec)


async def finished(env, request):
    return await env.until(await env.create(request), lambda latest: latest.status.finished)


async def succeeded(env, request):
    done = await finished(env, request)
    assert done.status.phase == "Succeeded", says(done)
    return done
