from workshop import Attendee, Workshop, WorkshopSpec, operator

from api import ObjectMeta, SandboxClaim

POOL = """
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata: {name: python}
spec: {podTemplate: {spec: {containers: [{name: main, image: python}]}}}
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata: {name: python}
spec: {replicas: 2, sandboxTemplateRef: {name: python}}
"""


async def test_each_attendee_has_a_sandbox_with_a_deadline(env):
    await env.start_sandbox_controllers()
    await env.start(operator)
    await env.apply(POOL)
    spec = WorkshopSpec(pool="python", attendees=[Attendee(name="one"), Attendee(name="two")])
    intro = await env.create(Workshop(metadata=ObjectMeta(name="intro"), spec=spec))
    intro = await env.until(intro, lambda found: found.status.holds("Ready"))
    assert len(set(intro.status.sandboxes.values())) == 2

    await env.patch(intro, {"spec": {"attendees": [{"name": "two"}]}})
    after = await env.until(intro, lambda found: found.status.holds("Ready"))
    assert after.status.sandboxes == {"two": intro.status.sandboxes["two"]}
    [claim] = await env.owned_by(intro, SandboxClaim)
    assert claim.spec.lifecycle.shutdown_time > claim.created
