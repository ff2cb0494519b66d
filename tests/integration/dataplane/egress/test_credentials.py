"""Swapping, masking, and who may use which Secret."""

import asyncio
import base64
import gzip

import aiohttp
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from api import (
    Client,
    Egress,
    Forbidden,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxPolicySpec,
    Secret,
)
from api.client.apply import apply, delete_manifest
from api.sandboxes import names
from sandboxctl.install.credential_guard import credential_guard
from tests.support import (
    claim,
    ctl,
    policy,
    pool,
    restricted_kubeconfig,
    said,
    says,
    short_form,
    template,
    under,
)
from tests.support.gateway import (
    API,
    BEARER,
    GUARD_WARM_UP_SECONDS,
    OTHER,
    PLACEHOLDER,
    TOKEN,
    refused_as,
    secret,
)

STARS = "*" * len(TOKEN)


async def sent(rig, **options):
    answer = await rig.ask(headers=BEARER, **options)
    return (
        rig.requests[-1].headers["Authorization"] if answer.status == 200 else answer.json["detail"]
    )


async def test_the_archives_secret_is_never_a_credential(rig):
    await rig.env.create(secret("sandbox-archive"))
    await rig.start(rig.rule(), credentials=(rig.credential(secret="sandbox-archive"),))
    assert "opens every archive" in await sent(rig)


async def test_the_placeholder_is_swapped_in_its_header_and_nowhere_else(rig):
    with capture_logs() as log:
        await rig.start_with_a_credential()
        assert (
            await sent(
                rig, method="POST", url=rig.url(f"/{PLACEHOLDER}?a={PLACEHOLDER}"), data=PLACEHOLDER
            )
            == f"Bearer {TOKEN}"
        )
        assert (TOKEN in rig.requests[-1].raw_path, await rig.requests[-1].text()) == (
            False,
            PLACEHOLDER,
        )
        basic = base64.b64encode(f"me:{PLACEHOLDER}".encode()).decode()
        await rig.ask(headers={"Authorization": f"Basic {basic}"})
        assert (
            base64.b64decode(rig.requests[-1].headers["Authorization"][6:])
            == f"me:{TOKEN}".encode()
        )
    assert [line["credentials"] for line in log if line["event"] == "request"] == [["TOKEN"]] * 2
    assert TOKEN not in str(log)


async def test_it_goes_only_where_it_is_bound(rig):
    await rig.start_with_a_credential(
        rig.rule(), rig.rule("other", OTHER, inspect=True), paths=("/v1/**",)
    )
    for url, headers, why in (
        (rig.url("/v1", OTHER), BEARER, f"only to {API}"),
        (rig.url("/v2"), BEARER, "/v1/**"),
        (rig.url("/v1", scheme="http"), BEARER, "only over https"),
        (rig.url("/v1"), {"User-Agent": PLACEHOLDER}, "only in the header Authorization"),
        (rig.url("/v1"), {"Authorization": f"{PLACEHOLDER} {PLACEHOLDER}"}, "once"),
        (rig.url("/v1"), {"Authorization": f"{PLACEHOLDER}_2"}, "TOKEN_2 is not a credential"),
    ):
        answer = await rig.ask(url=url, headers=headers)
        assert (refused_as(answer), why in answer.json["detail"]) == (
            (403, "CredentialRefused"),
            True,
        )
    assert rig.requests == []


async def test_a_redirect_is_passed_on_and_carries_nothing(rig):
    async def redirect(request):
        return web.Response(status=307, headers={"Location": f"{rig.url(host=OTHER)}?t={TOKEN}"})

    await rig.start_with_a_credential(rig.rule(), rig.rule("other", OTHER, inspect=True))
    rig.handler = redirect
    answer = await rig.ask(headers=BEARER)
    assert (answer.status, answer.headers["Location"].endswith(STARS), len(rig.requests)) == (
        307,
        True,
        1,
    )


async def test_an_echo_is_masked_in_headers_across_chunks_and_under_compression(rig):
    async def echo(request):
        body, how = f"before {TOKEN} after".encode(), request.query["how"]
        headers = {"X-Seen": TOKEN} | ({"Content-Encoding": how} if how in ("gzip", "br") else {})
        body = gzip.compress(body) if how == "gzip" else body
        if how == "whole":
            return web.Response(body=body, headers=headers, reason=f"Saw {TOKEN}")
        await (stream := web.StreamResponse(headers=headers)).prepare(request)
        for index in range(len(body) if request.method == "GET" else 0):
            await stream.write(body[index : index + 1])
            await asyncio.sleep(0)
        return stream

    await rig.start_with_a_credential()
    rig.handler = echo
    for how in ("whole", "chunks", "gzip"):  # with no placeholder: an origin may remember it
        answer = await rig.ask(url=rig.url(f"/?how={how}"))
        assert (answer.body.decode(), answer.headers["X-Seen"]) == (f"before {STARS} after", STARS)
        assert "Content-Encoding" not in answer.headers
    assert rig.requests[-1].headers["Accept-Encoding"] == "identity"
    assert refused_as(await rig.ask(url=rig.url("/?how=br"))) == (502, "Unmaskable")
    assert (await rig.ask("HEAD", rig.url("/?how=br"))).status == 200


@pytest.mark.parametrize("keyed", [True, False])
async def test_a_websocket_needs_its_own_method_and_is_masked(rig, keyed):
    async def chat(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            await socket.send_str(f"é {message.data} {TOKEN}")
            await socket.send_bytes(bytes(400_000) + TOKEN.encode())
        return socket

    rules = (
        rig.rule("reads", methods=("GET",)),
        rig.rule("chat", methods=("WEBSOCKET",), paths=("/chat",)),
    )
    await (rig.start_with_a_credential(*rules) if keyed else rig.start(*rules))
    rig.handler, seen = chat, STARS if keyed else TOKEN
    async with rig.session() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await session.ws_connect(rig.url("/other"))
        async with session.ws_connect(rig.url("/chat"), compress=15) as socket:
            for word in ("one", "two"):
                await socket.send_str(word)
                assert await socket.receive_str() == f"é {word} {seen}"
                assert await socket.receive_bytes() == bytes(400_000) + seen.encode()
    assert socket.close_code == 1000


@pytest.mark.parametrize(
    "saved",
    [b"new-value\n", "new-value\r\n".encode("utf-8-sig"), "new-value\r\n".encode("utf-16")],
)
async def test_rotation_needs_no_restart_and_the_old_value_stays_masked(rig, saved):
    async def remembering(request):
        return web.Response(text=TOKEN)

    await rig.start_with_a_credential()
    rig.handler = remembering
    await rig.env.patch(await rig.env.find(Secret, "api"), {"data": {"token": saved}})
    await rig.env.eventually(lambda: sent(rig), "Bearer new-value".__eq__)
    assert (await rig.ask()).body.decode() == STARS


async def test_a_secret_that_cannot_be_used_is_named_to_the_agent_and_in_the_status(rig):
    env = rig.env
    made = await env.create(secret(labelled=False))
    await rig.start(rig.rule(), credentials=(rig.credential(),))
    assert "labelled sandbox.k8s.io/credential=true" in await sent(rig)
    assert says(await env.get(rig.policy), "Credentials")[1] == "Unavailable"
    await env.patch(
        made,
        {"metadata": {"labels": {names.CREDENTIAL: "true"}}, "data": {"token": b"two\r\nlines: x"}},
    )
    await env.eventually(lambda: sent(rig), lambda said: "printable ASCII" in said)
    await env.patch(made, {"data": {"token": TOKEN.encode()}})
    await env.until(rig.policy, lambda p: p.status.holds("Credentials"))
    await rig.edit(credentials=[rig.credential(variable="HTTPS_PROXY", hosts=(OTHER,))])
    unsound = await env.until(rig.policy, lambda p: not p.status.holds("Credentials"))
    assert f"gateway's own; no rule allows {OTHER}" in says(unsound, "Credentials")[2]


async def test_each_claim_brings_its_own_secret_to_a_warm_pod(rig):
    env = rig.env
    with capture_logs() as log:
        await rig.start(rig.rule(), credentials=(rig.credential(from_claim=True),))
        await env.create(template(meta=under()))
        warm = await env.create(pool(replicas=2))
        members = await env.eventually(
            lambda: env.owned_by(warm, Sandbox), lambda found: len(found) == 2
        )
        pods = {m.name: await rig.running(m, f"127.0.0.{5 + n}") for n, m in enumerate(members)}
        await env.until(warm, lambda p: p.status.ready_replicas == 2)
        assert "names no Secret" in await sent(rig, caller={"pod": pods[members[0].name]})
        for name in ("ann", "bob"):
            await env.create(secret(name, f"token-of-{name}"))
            await said(env, "claim", "pool", f"--name={name}", f"--secret={name}")
            pod = pods[(await env.find(SandboxClaim, name)).status.sandbox.name]
            assert await sent(rig, caller={"pod": pod}) == f"Bearer token-of-{name}"
    assert [(line["claim"], line["user"]) for line in log if "claim" in line] == [
        ("ann", "admin"),
        ("bob", "admin"),
    ]

    await env.delete(await env.find(Secret, "bob"))
    assert 'no Secret "bob"' in (await ctl(env, "explain", "bob")).out

    # A Sandbox that only says that it is Ann's.
    ann = await env.find(SandboxClaim, "ann")
    await env.stop(next(iter(m for m in env._running if m.cache.tracked(SandboxClaim))))
    owner = (await env.client.get(Sandbox, ann.sandbox_key)).metadata.owner_references
    await env.patch(await env.find(Sandbox, "box"), {"metadata": {"ownerReferences": owner}})
    assert "names no Secret" in await sent(rig)


async def test_nobody_can_name_a_secret_that_they_may_not_read_or_a_user_that_they_are_not(
    rig, tmp_path
):
    env = rig.env
    await env.apply("""
        {apiVersion: v1, kind: ServiceAccount, metadata: {name: ann}}
---
        {apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: ann}, rules: [
          {apiGroups: [sandbox.k8s.io, extensions.agents.x-k8s.io], resources: ['*'], verbs: ['*']},
          {apiGroups: [''], resources: [secrets], resourceNames: [hers], verbs: [get]}]}
---
        {apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: ann},
         roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ann},
         subjects: [{kind: ServiceAccount, name: ann}]}""")

    def using(*credentials):
        return Egress(
            credentials=tuple(each.replace(variable=f"V{n}") for n, each in enumerate(credentials))
        )

    def here(obj):
        return obj.replace(metadata=obj.metadata.replace(namespace=env.namespace))

    hers, theirs = rig.credential(secret="hers"), rig.credential()
    existing = await env.create(policy("theirs", egress=using(theirs)))
    herself = f"system:serviceaccount:{env.namespace}:ann"
    async with Client(await restricted_kubeconfig(env, tmp_path, "ann")) as ann:
        await ann.create(here(policy("mine", egress=using(*[hers] * 16))))
        mine = await ann.create(
            here(claim("mine", meta={"annotations": {names.SECRET: "hers", names.USER: herself}}))
        )
        for obj, why in (
            (
                policy(egress=using(*[hers] * 15, theirs)),
                r"credentials\[15\]: you may not read the Secret api",
            ),
            (policy(egress=using(rig.credential(from_claim=True))), "every Secret here"),
            (
                short_form(policy=SandboxPolicySpec(egress=using(theirs))),
                "may not read the Secret api",
            ),
            (claim(meta={"labels": {names.SECRET: "api"}}), "may not read the Secret api"),
            (claim(meta={"annotations": {names.SECRET: "api"}}), "may not read the Secret api"),
            (claim(meta={"annotations": {names.USER: "admin"}}), "only at creation"),
        ):
            with pytest.raises(Forbidden, match=why):
                await ann.create(here(obj))
        for obj, patch in (
            (existing, {"spec": {"egress": {"credentials": [theirs.replace(hosts=(OTHER,))]}}}),
            (existing, {"spec": {"egress": {"caBundle": rig.origin_ca}}}),
            (
                existing,
                {"metadata": {"annotations": {names.SOURCE_CREATED_AT: "2999-01-01T00:00Z"}}},
            ),
            (mine, {"metadata": {"annotations": {names.SECRET: "api"}}}),
        ):
            with pytest.raises(Forbidden, match="may not read"):
                await ann.patch(type(obj), obj.key, patch)
        await ann.patch(type(existing), existing.key, {"metadata": {"labels": {"a": "b"}}})


async def test_no_credential_is_served_unless_admission_has_always_checked_the_policy(rig):
    """Last, because it leaves a new guard behind."""
    await rig.start_with_a_credential()
    inline = SandboxPolicySpec(egress=Egress(credentials=(rig.credential(),)))
    short = await rig.env.create(short_form(policy=inline))
    binding = credential_guard()[1]
    await delete_manifest(rig.env.client, binding)
    await rig.env.eventually(lambda: sent(rig), lambda said: "is not installed" in said)
    await apply(rig.env.client, binding)
    await rig.env.eventually(
        lambda: sent(rig), lambda said: "predates the admission policy" in said
    )

    # Nor does it help to have the controller make a short form's policy again.
    await asyncio.sleep(GUARD_WARM_UP_SECONDS)
    await rig.env.delete(*await rig.env.owned_by(short, SandboxPolicy))
    [again] = await rig.env.eventually(lambda: rig.env.owned_by(short, SandboxPolicy))
    judged = await rig.env.until(again, lambda p: says(p, "Credentials"))
    assert "predates" in says(judged, "Credentials")[2]
