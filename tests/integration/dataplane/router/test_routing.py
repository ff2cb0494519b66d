"""Which pod the router dials, and what it says when there is none."""

import asyncio
import math

import pytest

from api import Namespace, ObjectMeta, Pod, Sandbox
from api.sandboxes import names
from controller import child_of
from envtest import Env, faults
from tests.support import claim, pool, sandbox
from tests.support.router import mirror
from tests.support.sandboxd import call


def reason(answer):
    return answer.status, answer.headers.get("X-Sandbox-Error")


def live_reads(router):
    return [
        c for c in router.env.proxy.calls if c.url.path.endswith(("/pods/box", "/sandboxes/box"))
    ]


async def test_bad_headers_are_refused_in_order(router):
    await router.start()
    assert (await call(router.port, "GET", "/healthz")).json == {"status": "ok"}
    worst = {"x-sandbox-namespace": "A", "x-sandbox-port": "0", "x-sandbox-pod-ip": "pod"}
    cases = [
        (worst, "X-Sandbox-ID header is required."),
        *(
            ({**worst, "x-sandbox-id": name}, "Invalid sandbox ID format.")
            for name in ("a..b", "A", "-a", "a/b", "a" * 254)
        ),
        ({**worst, "x-sandbox-id": "a"}, "Invalid namespace format."),
        *(
            ({"x-sandbox-id": "a", "x-sandbox-port": port}, "Invalid port format.")
            for port in ("0", "65536", "+1", "٨")
        ),
        *(
            (router.headers(x_sandbox_pod_ip=address), "Invalid target IP address.")
            for address in (
                "pod",
                "127.0.0.1",
                "::ffff:127.0.0.1",
                "fe80::1",
                "224.0.0.1",
                "0.0.0.0",
            )
        ),
    ]
    for headers, detail in cases:
        answer = await call(router.port, "GET", "/", headers=headers)
        assert (answer.status, answer.json) == (400, {"detail": detail}), headers


async def test_an_address_from_the_caller_is_never_dialled(router):
    await router.start("--allow-loopback-pod-ip")
    await router.serve(mirror, "127.0.0.2")
    assert (await router.send(x_sandbox_pod_ip="127.0.0.2")).json["at"] == "127.0.0.1"
    assert (await router.send(name="none", x_sandbox_pod_ip="127.0.0.2")).status == 404
    assert (await router.send(x_sandbox_uid=router.box.uid)).status == 200
    assert (await router.send(x_sandbox_uid="another")).status == 404


async def test_each_state_has_its_own_response(router):
    env = router.env
    await router.start()
    await env.create(sandbox("asleep", operating_mode="Suspended"))
    await router.pending_pod(await env.create(sandbox("starting")))
    await env.node.stall(
        await router.pending_pod(await env.create(sandbox("crashing"))), "CrashLoopBackOff"
    )
    await env.node.fail(await router.pending_pod(await env.create(sandbox("failed"))))
    expired = {"type": "Ready", "status": "False", "reason": "SandboxExpired", "message": ""}
    status = {"conditions": [expired | {"lastTransitionTime": "2020-01-01T00:00:00Z"}]}
    await env.patch(await env.create(sandbox("expired")), {"status": status}, subresource="status")
    for name, expected in {
        "none": (404, "NotFound"),
        "asleep": (409, "Suspended"),
        "expired": (410, "Expired"),
        "starting": (503, "NotReady"),
        "crashing": (502, "Broken"),
        "failed": (502, "Broken"),
    }.items():
        answer = await router.send(name=name)
        assert (reason(answer), answer.json["detail"].endswith(name)) == (expected, True)
    assert reason(await router.send("HEAD", name="none")) == (410, "NotFound")
    closed = await router.send(port=router.closed_port)
    assert (closed.status, closed.json["detail"]) == (
        502,
        "Could not connect to the backend sandbox: box",
    )
    assert "sandbox_router_dial_failures_total 4.0" in await router.metrics()


async def test_a_member_is_out_of_reach_until_the_moment_that_it_is_claimed(router):
    env = router.env
    await router.start()
    labels = {names.POOL_HASH: "1"}
    owners = child_of(await env.create(pool())).owner_references
    member = await env.create(sandbox("member", {"owner_references": owners, "labels": labels}))
    await router.ready_pod(member)
    await router.ready_pod(await env.create(sandbox("orphan", {"labels": labels})))
    assert reason(await router.send(name="member", x_sandbox_uid=member.uid)) == (404, "NotFound")
    assert reason(await router.send(name="orphan")) == (404, "NotFound")
    async with env.proxy.hold_events(Sandbox):
        owners = child_of(await env.create(claim())).owner_references
        await env.patch(member, {"metadata": {"ownerReferences": owners}})
        assert (await router.send(name="member")).status == 200


async def test_a_sandbox_that_the_watch_has_not_shown_is_reached_at_once(router):
    await router.start()
    async with router.env.proxy.hold_events(Sandbox), router.env.proxy.hold_events(Pod):
        await router.ready_pod(await router.env.create(sandbox("new")))
        assert (await router.send("POST", name="new")).status == 200


async def test_a_resumed_sandbox_is_reached_and_its_old_address_is_not(router):
    """The old address still answers, as it would once another tenant had it."""
    await router.start()
    await router.serve(mirror, "127.0.0.2")
    async with router.env.proxy.hold_events(Pod):
        await router.remove(router.pod)
        await router.ready_pod(router.box, "127.0.0.2")
        assert (await router.send("POST", data=b"once")).json["at"] == "127.0.0.2"
    await router.env.settled()
    assert (await router.send()).json["at"] == "127.0.0.2"  # despite the old pod's late events


async def test_a_kept_connection_never_passes_to_the_next_pod_at_its_address(router):
    peers = []

    async def handler(request):
        peers.append(request.transport.get_extra_info("peername"))
        return await mirror(request)

    await router.start(handler=handler)
    await router.ready_pod(await router.env.create(sandbox("next")))
    for name in ("box", "box", "next"):
        await router.send(name=name)
    assert peers[0] == peers[1] != peers[2]
    assert len(live_reads(router)) == 1


async def test_a_pod_that_only_claims_to_belong_is_not_dialled(router):
    await router.start("--namespace=")
    elsewhere = await router.env.create(
        Namespace(metadata=ObjectMeta(name=f"{router.env.namespace}-b"))
    )
    await router.remove(router.pod)
    kept = {"finalizers": ("test.example.com/hold",)}  # from the garbage collector
    await router.ready_pod(router.box, namespace=elsewhere.name, **kept)
    await router.ready_pod(router.box, owner_references=())
    assert reason(await router.send()) == (503, "NotReady")


@pytest.mark.parametrize(
    ("flags", "expected"), [((), (503, "Unverified")), (("--trust-cache",), (200, None))]
)
async def test_without_the_api_server_no_new_connection_is_made_unless_the_cache_is_trusted(
    router, flags, expected
):
    await router.start(*flags)
    router.env.proxy.inject(lambda call: not call.is_watch, faults.refuse(500), times=math.inf)
    assert reason(await router.send()) == expected


async def test_a_flood_of_unknown_names_does_not_reach_the_api_server(router):
    await router.start()
    before, loop = len(router.env.proxy.calls), asyncio.get_running_loop()
    began = loop.time()
    answers = await asyncio.gather(*(router.send(name=f"none-{n}") for n in range(400)))
    assert {answer.status for answer in answers} == {404}
    assert len(router.env.proxy.calls) - before <= 100 + 50 * (loop.time() - began)


async def test_a_signpost_leads_only_to_a_sandbox_that_names_it(router):
    await router.start("--namespace=")
    async with Env(router.env.cluster) as elsewhere:
        await elsewhere.create(sandbox(meta={"annotations": {names.RUNS_IN: router.env.namespace}}))
        asking = {"x_sandbox_namespace": elsewhere.namespace}
        assert (await router.send(**asking)).status == 404
        back = {names.SHORT_FORM: f"{elsewhere.namespace}/box"}
        await router.env.patch(router.box, {"metadata": {"annotations": back}})
        assert (await router.send(**asking)).status == 200


@pytest.mark.parametrize("name", ["python3.12-x7k2p", "a" * 64, "b." * 126 + "c"], ids=len)
async def test_any_name_that_a_sandbox_can_have_is_routed(router, name):
    await router.start()
    await router.ready_pod(await router.env.create(sandbox(name)))
    assert (await router.send(name=name)).status == 200
