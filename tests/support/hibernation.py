"""Builders and waits for sandboxes that hibernate."""

import asyncio
import hashlib
import json
import os
import stat

from api import IdleRules, PersistentVolumeClaim, Pod, SandboxActivity, SandboxPolicy
from api.clock import utc_now
from api.sandboxes import names
from api.sandboxes.hibernation import record_of
from sandboxctl.archives.requests import keep_awake
from tests.support import policy, ready, ready_policy, sandbox, under, volume, whole, write_to

SNAPSHOT = "5" * 64
UNASKED = {"wait_for_jobs": False, "discard_files": True}


def idle_policy(suspend="1m", archive=None, delete=None, name="tight", **more):
    """Simulated pods have no workspace and cannot be asked, so by default it needs neither."""
    more = UNASKED | more
    rules = IdleRules(suspend_after=suspend, archive_after=archive, delete_after=delete, **more)
    return policy(name, idle=rules)


async def sleeper(env, *spans, volumes=None, spec=None, **more):
    """A Ready Sandbox `box` with a volume, under a policy with these spans."""
    await ready_policy(env, idle_policy(*spans, **more))
    volumes = (volume(),) if volumes is None else volumes
    return await ready(env, sandbox(meta=under(), volume_claim_templates=volumes, **spec or {}))


async def pass_time(env, *steps):
    """Move the controllers' clock by each number of seconds in turn, and let them act on each.

    Stay under 10 minutes in all: the API server stamps pods by the real time, so after that a new
    archiver pod looks as if it had failed to start.
    """

    def all_idle():
        return asyncio.sleep(0, all(manager.idle for manager in env._running))

    await env.settled()
    for seconds in steps:
        env.clock.advance(seconds)
        await env.eventually(all_idle, what="the controllers to act on the time")


async def go_idle(env, seconds=75):
    """By default, a minute and the quarter that a report covers. Then the probe and countdowns."""
    await pass_time(env, seconds, 6, 6, 6)


async def gone_idle(env, *spans, **more):
    """A `sleeper` whose first minute of idleness is over."""
    box = await sleeper(env, *spans, **more)
    await go_idle(env)
    return box


async def edit_rules(env, **rules):
    policy = await env.find(SandboxPolicy, "tight")
    if rules and not policy.spec.idle:
        rules |= {"waitForJobs": False, "discardFiles": True}
    await env.patch(policy, {"spec": {"idle": rules or None}})


async def suspend_after(env, span):
    await edit_rules(env, suspendAfter=span)


def is_suspension(call):
    is_status = write_to(SandboxActivity, "PATCH", "status")(call)
    return is_status and call.json().get("status", {}).get("state") == "Suspended"


async def until_state(env, box, *states):
    return await env.eventually(
        lambda: env.find(SandboxActivity, box.name),
        lambda activity: activity and activity.status.state in states,
        f"state {states}",
    )


async def until_record(env, box, holds):
    return record_of(await env.until(box, lambda latest: holds(record_of(latest))))


async def until_none(env, kind):
    await env.eventually(lambda: env.list(kind), lambda found: not found)


async def request_wake(env, box, seconds=3600):
    ahead = (env.clock.now() - utc_now()).total_seconds()
    return await keep_awake(env.client, box, seconds + ahead)


async def ask_for_archive(env, box):
    return await env.patch(box, {"metadata": {"annotations": {names.ARCHIVE_REQUESTED: "now"}}})


async def request_archive(env, box):
    """If it is running, this also plays the archiver that checks storage first."""
    if not record_of(await ask_for_archive(env, box)).hibernating:
        await finish(env, "check")


async def archivers(env):
    return [pod for pod in await env.list(Pod) if names.ARCHIVER in pod.labels]


async def archiver(env, verb):
    """The next archiver pod to do this, once it runs."""

    def running(pods):
        return [p for p in pods if f"-{verb}-" in p.name and p.ready and not p.deleting]

    return running(await env.eventually(lambda: archivers(env), running, f"an archiver to {verb}"))[
        0
    ]


async def arguments_of(env, pod):
    return (await whole(env, pod))["spec"]["containers"][0]["command"][2:]


async def end_container(env, pod, code, message):
    ended = {"terminated": {"exitCode": code, "reason": "Error" * bool(code), "message": message}}
    container = {"name": "archiver", "image": "i", "imageID": "", "ready": False, "restartCount": 0}
    status = {
        "phase": "Failed" if code else "Succeeded",
        "conditions": None,
        "containerStatuses": [{**container, "state": ended}],
    }
    await env.patch(pod, {"metadata": {"uid": pod.uid}, "status": status}, subresource="status")


async def finish(env, verb, **failure):
    """Play the next archiver. Return its arguments."""
    pod = await archiver(env, verb)
    arguments = await arguments_of(env, pod)
    outcome = failure or {"snapshot": SNAPSHOT, "size": 7}
    await end_container(env, pod, int(bool(failure)), json.dumps(outcome))
    return arguments


async def archived(env, **more):
    box = await gone_idle(env, "1m", "1m", **more)
    await finish(env, "save")
    await until_none(env, PersistentVolumeClaim)
    return await env.get(box)


def fill(folder, size=300_000):
    """Every sort of thing that a volume may hold. Only root can give files away."""
    (folder / "deep/er").mkdir(parents=True)
    (folder / "empty").mkdir(mode=0o500)
    (folder / "deep/er/data").write_bytes(hashlib.shake_128(b"seed").digest(size))
    (folder / "run me").write_text("#!/bin/sh\n")
    (folder / os.fsdecode(b"not-utf8-\xff\n")).touch()
    (folder / "twin").hardlink_to(folder / "deep/er/data")
    (folder / "outside").symlink_to("/etc/passwd")
    (folder / "dangling").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    if os.geteuid() == 0:
        os.chown(folder / "run me", 1234, 5678)
        os.chown(folder / "dangling", 42, 43, follow_symlinks=False)
    (folder / "run me").chmod(0o6751)
    for path in folder.rglob("*"):
        os.utime(path, ns=(0, 1_700_000_000_123_456_789), follow_symlinks=False)


def survey(folder):
    """All that an archive must keep."""
    found = {}
    for path in folder.rglob("*"):
        it = path.lstat()
        content = os.readlink(path) if path.is_symlink() else ""  # noqa: PTH115
        if stat.S_ISREG(it.st_mode):
            content = f"{it.st_nlink} of {hashlib.sha256(path.read_bytes()).hexdigest()}"
        facts = [stat.filemode(it.st_mode), it.st_uid, it.st_gid, it.st_mtime_ns, content]
        found[ascii(str(path.relative_to(folder)))] = facts
    return found
