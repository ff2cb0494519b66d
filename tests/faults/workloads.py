"""What users do, for the faults to interrupt."""

import asyncio
import random

from api import (
    Lifecycle,
    NetworkPolicy,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxTemplate,
    SandboxWarmPool,
    UpdateStrategy,
    VolumeRetention,
)
from envtest import Workload
from tests.faults.invariants import CONFINED, KEPT
from tests.support import (
    claim,
    in_seconds,
    pod_template,
    policy,
    pool,
    ready,
    ready_policy,
    sandbox,
    template,
    under,
    volume,
)


def confined_template(image="first", **spec):
    return template(pod_template=pod_template(CONFINED, container={"image": image}), **spec)


async def named(env, kind, name):
    return await env.client.get(kind, env.key(name))


async def full(env):
    """Wait until the pool has just its target of members, all Ready."""
    warm = await named(env, SandboxWarmPool, "pool")

    def is_full(members):
        return len(members) == warm.spec.replicas and all(m.ready for m in members)

    return await env.eventually(lambda: env.owned_by(warm, Sandbox), is_full, "a full pool")


def stocked(replicas, strategy="OnReplenish", **template_spec):
    async def prepare(env):
        await env.create(confined_template(**template_spec))
        await env.create(pool(replicas=replicas, update_strategy=UpdateStrategy(type=strategy)))
        await full(env)

    return prepare


async def scale(env, replicas):
    await env.patch(await named(env, SandboxWarmPool, "pool"), {"spec": {"replicas": replicas}})


async def change_image(env, image):
    patch = {"spec": {"podTemplate": confined_template(image).spec.pod_template}}
    await env.patch(await named(env, SandboxTemplate, "tpl"), patch)


async def set_mode(env, box, mode):
    await env.patch(box, {"spec": {"operatingMode": mode}})
    condition = "Suspended" if mode == "Suspended" else "Ready"
    await env.until(
        box,
        lambda s: (
            s.status.holds(condition)
            and s.status.condition(condition).observed_generation == s.metadata.generation
        ),
    )


async def lose_sandbox(env, bound):
    """Delete a claim's Sandbox, and wait for its next."""
    lost = await env.client.get(Sandbox, (await env.get(bound)).sandbox_key)
    await env.delete(lost)
    await env.eventually(
        lambda: env.owned_by(bound, Sandbox), lambda owned: any(s.uid != lost.uid for s in owned)
    )
    return await env.until(bound, lambda c: c.ready and c.sandbox_key != lost.key)


async def release(env, bound):
    await env.delete(bound)
    await env.eventually(lambda: env.owned_by(bound, Sandbox), lambda owned: not owned)


async def warm_claims(env):
    for name in ("first", "second"):
        await ready(env, claim(name))


async def cold_claim(env):
    await ready(env, claim())


async def burst(env):
    # Which claims start cold depends on timing, so all are released before the end.
    bound = await asyncio.gather(*(ready(env, claim(f"c{n}")) for n in range(6)))
    await env.settled()
    await asyncio.gather(*(release(env, each) for each in bound))


async def scale_down(env):
    await scale(env, 1)
    await full(env)


async def with_a_claim(env):
    await stocked(2, "Recreate")(env)
    await ready(env, claim())
    await full(env)


async def template_change(env):
    await change_image(env, "second")
    await env.eventually(
        lambda: full(env), lambda members: all(b"second" in _encoded_spec(m) for m in members)
    )


def _encoded_spec(box):
    return bytes(box.spec.pod_template.spec)


async def with_a_sandbox(env):
    await ready(env, sandbox(volume_claim_templates=(volume(),), service=True))


async def suspend_and_resume(env):
    box = await named(env, Sandbox, "box")
    for mode in ("Suspended", "Running"):
        await set_mode(env, box, mode)


def retaining_sandbox(**spec):
    return sandbox(
        volume_claim_templates=(volume(labels=KEPT),),
        persistent_volume_claim_retention_policy=VolumeRetention(when_deleted="Retain"),
        **spec,
    )


async def with_things_to_expire(env):
    await stocked(0)(env)
    await ready(env, retaining_sandbox(shutdown_policy="Delete", service=True))
    for fate in ("Retain", "Delete"):
        await ready(env, claim(fate.lower(), lifecycle=Lifecycle(shutdown_policy=fate)))


async def expiry(env):
    deadline = {"shutdownTime": in_seconds(0.3)}
    await env.patch(await named(env, Sandbox, "box"), {"spec": deadline})
    for each in await env.list(SandboxClaim):
        await env.patch(each, {"spec": {"lifecycle": deadline}})
    await env.eventually(lambda: env.list(Pod), lambda pods: not pods)


async def with_names_to_reuse(env):
    await stocked(0)(env)
    await ready(env, claim())
    await ready(env, retaining_sandbox())


async def recreate(env):
    box, bound = await named(env, Sandbox, "box"), await named(env, SandboxClaim, "claim")
    [kept] = await env.list(PersistentVolumeClaim)
    for old, new in ((box, retaining_sandbox()), (bound, claim())):
        await env.delete(old)
        await ready(env, new)
    assert (await env.get(kept)).uid == kept.uid


async def recreate_template(env):
    old = await named(env, SandboxTemplate, "tpl")
    await env.delete(old)
    await env.settled()
    await env.create(confined_template())


async def with_a_cold_claim(env):
    await stocked(0)(env)
    await ready(env, claim())


async def lost_sandbox(env):
    await lose_sandbox(env, await ready(env, claim()))


async def with_policies(env):
    for name in ("tight", "loose"):
        await ready_policy(env, policy(name))
    await stocked(1, meta=under("tight", allowed="loose"))(env)


async def policy_choice(env):
    await ready(env, claim(meta=under("loose")))


async def with_a_confined_sandbox(env):
    await ready_policy(env, policy())
    await ready(env, sandbox(meta=under(), pod_template=pod_template(CONFINED)))


async def policy_removal(env):
    """Its NetworkPolicy, then the policy, and at last the sandbox that they confine."""
    [carrier] = await env.list(NetworkPolicy)
    await env.delete(carrier)
    await env.delete(await named(env, SandboxPolicy, "tight"))
    await env.until_gone(carrier)
    await env.delete(await named(env, Sandbox, "box"))
    await env.eventually(lambda: env.list(NetworkPolicy), lambda left: not left)


def churn(number):
    """A fixed random sequence of edits, each made as soon as the last one shows."""

    async def act(env):
        chance, held = random.Random(number), []
        for step in range(8):
            edit = chance.choice(["claim", "claim", "scale", "image", "release", "suspend"])
            if edit == "scale":
                await scale(env, chance.randrange(5))
            elif edit == "image":
                await change_image(env, f"image-{step}")
            elif edit == "claim" or not held:
                held.append(await ready(env, claim(f"c{step}")))
            elif edit == "release":
                await env.delete(held.pop(chance.randrange(len(held))))
            else:
                box = await env.client.get(Sandbox, chance.choice(held).sandbox_key)
                for mode in ("Suspended", "Running"):
                    await set_mode(env, box, mode)
        await env.settled()
        await asyncio.gather(*(release(env, each) for each in held))
        await full(env)

    return Workload(f"churn-{number}", act, stocked(3, "Recreate"), systematic=False)


WORKLOADS = (
    Workload("fill", stocked(2)),
    Workload("warm-claim", warm_claims, stocked(4)),
    Workload(
        "cold-claim", cold_claim, stocked(0, volume_claim_templates=(volume(),), service=True)
    ),
    Workload("scale-down", scale_down, stocked(3)),
    Workload("template-change", template_change, with_a_claim),
    Workload("suspend-resume", suspend_and_resume, with_a_sandbox),
    Workload("expiry", expiry, with_things_to_expire),
    Workload("recreate", recreate, with_names_to_reuse),
    Workload("recreate-template", recreate_template, with_a_cold_claim),
    Workload("lost-sandbox", lost_sandbox, stocked(3)),
    Workload("policy-choice", policy_choice, with_policies),
    Workload("policy-removal", policy_removal, with_a_confined_sandbox),
    Workload("burst", burst, stocked(4), systematic=False),
    *map(churn, range(1, 7)),
)
