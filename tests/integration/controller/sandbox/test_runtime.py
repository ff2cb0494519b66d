"""What the controller adds to a pod for sandboxd."""

from api import SandboxTemplate
from api.sandboxes import names
from api.sandboxes.images import RUNTIME_IMAGE
from tests.support import (
    members,
    pod_of,
    pod_template,
    ready,
    ready_pool,
    sandbox,
    says,
    template,
    until_reason,
    whole,
)


async def spec_of(env, box):
    return (await whole(env, await pod_of(env, box)))["spec"]


async def test_only_a_pod_with_sandboxd_gets_a_probe_and_shared_memory(sandboxes):
    ours = {"image": RUNTIME_IMAGE, "resources": {"limits": {"memory": "1Gi"}}}
    spec = await spec_of(
        sandboxes, await ready(sandboxes, sandbox(pod_template=pod_template(container=ours)))
    )
    assert spec["containers"][0]["startupProbe"]["tcpSocket"] == {"port": 8888}
    assert spec["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "536870912"}
    spec = await spec_of(sandboxes, await ready(sandboxes, sandbox("other")))
    assert not {"startupProbe", "command"} & spec["containers"][0].keys()
    assert "sandboxd" not in str(spec)


async def test_a_pool_that_recreates_follows_its_templates_label(sandboxes):
    made = await ready_pool(sandboxes, update_strategy={"type": "Recreate"})
    marked = {"metadata": {"annotations": {names.INJECT_RUNTIME: "True"}}}
    await sandboxes.patch(await sandboxes.find(SandboxTemplate, template().name), marked)
    [member] = await members(
        sandboxes,
        made,
        lambda found: (
            [(names.INJECT_RUNTIME in m.annotations, m.ready) for m in found] == [(True, True)]
        ),
    )
    spec = await spec_of(sandboxes, member)
    assert [each["image"] for each in spec["initContainers"]] == [RUNTIME_IMAGE]
    assert spec["containers"][0]["command"][-2:] == ["--injected", "--"]


async def test_a_value_that_is_neither_true_nor_false_is_refused(sandboxes):
    box = await sandboxes.create(sandbox(meta={"labels": {names.INJECT_RUNTIME: "yes"}}))
    assert 'not "yes"' in says(await until_reason(sandboxes, box, "InvalidConfiguration"))[2]


async def test_only_an_unasked_replacement_is_recorded(sandboxes):
    box = await ready(sandboxes, sandbox(failed_pod_policy="Recreate"))

    async def next_pod(old):
        async def ready_one():
            pods = await sandboxes.owned_by(box, type(old))
            return next((pod for pod in pods if pod.uid != old.uid and pod.ready), None)

        pod = await sandboxes.eventually(ready_one)
        await sandboxes.until(box, lambda s: s.ready)
        return pod

    await sandboxes.delete(pod := await pod_of(sandboxes, box))
    pod = await next_pod(pod)
    assert pod.annotations[names.REPLACES] == "was deleted"
    await sandboxes.patch(box, {"spec": {"operatingMode": "Suspended"}})
    await sandboxes.until(box, lambda s: s.status.holds("Suspended"))
    await sandboxes.patch(box, {"spec": {"operatingMode": "Running"}})
    assert names.REPLACES not in (await next_pod(pod)).annotations
