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


async def sent(gateway, **options):
    answer = await gateway.send(headers=BEARER, **options)
    return (
        gateway.requests[-1].headers["Authorization"]
        if answer.status == 200
        else answer.json["detail"]
    )


async def test_the_archives_secret_is_never_a_credential(gateway):
    await gateway.env.create(secret("sandbox-archive"))
    await gateway.start(gateway.rule(), credentials=(gateway.credential(secret="sandbox-archive"),))
    assert "opens every archive" in await sent(gateway)


async def test_the_placeholder_is_swapped_in_its_header_and_nowhere_else(gateway):
    with capture_logs() as log:
        await gateway.start_with_a_credential()
        assert (
            await sent(
                gateway,
                method="POST",
                url=gateway.url("/a?b=c"),
                data=PLACEHOLDER,
            )
            == f"Bearer {TOKEN}"
        )
        assert (TOKEN in gateway.requests[-1].raw_path, await gateway.requests[-1].text()) == (
            False,
            PLACEHOLDER,
        )
        basic = base64.b64encode(f"me:{PLACEHOLDER}".encode()).decode()
        await gateway.send(headers={"Authorization": f"Basic {basic}"})
        assert (
            base64.b64decode(gateway.requests[-1].headers["Authorization"][6:])
            == f"me:{TOKEN}".encode()
        )
    assert [line["credentials"] for line in log if line["event"] == "request"] == [["TOKEN"]] * 2
    assert TOKEN not in str(log)


async def test_it_goes_only_where_it_is_bound(gateway):
    await gateway.start_with_a_credential(
        gateway.rule(), gateway.rule("other", OTHER, inspect=True), paths=("/v1/**",)
    )
    for url, headers, why in (
        (gateway.url("/v1", OTHER), BEARER, f"only to {API}"),
        (gateway.url("/v2"), BEARER, "/v1/**"),
        (gateway.url("/v1", scheme="http"), BEARER, "only over https"),
        (gateway.url("/v1"), {"User-Agent": PLACEHOLDER}, "only in the header Authorization"),
        (gateway.url("/v1"), {"Authorization": f"{PLACEHOLDER} {PLACEHOLDER}"}, "once"),
        (gateway.url("/v1"), {"Authorization": f"{PLACEHOLDER}_2"}, "TOKEN_2 is not a credential"),
    ):
        answer = await gateway.send(url=url, headers=headers)
        assert (refused_as(answer), why in answer.json["detail"]) == (
            (403, "CredentialRefused"),
            True,
        )
    assert gateway.requests == []


async def test_a_redirect_is_passed_on_and_carries_nothing(gateway):
    async def redirect(request):
        return web.Response(
            status=307, headers={"Location": f"{gateway.url(host=OTHER)}?t={TOKEN}"}
        )

    await gateway.start_with_a_credential(
        gateway.rule(), gateway.rule("other", OTHER, inspect=True)
    )
    gateway.handler = redirect
    answer = await gateway.send(headers=BEARER)
    assert (answer.status, answer.headers["Location"].endswith(STARS), len(gateway.requests)) == (
        307,
        True,
        1,
    )


async def test_an_echo_is_masked_in_headers_across_chunks_and_under_compression(gateway):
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

    await gateway.start_with_a_credential()
    gateway.handler = echo
    for how in ("whole", "chunks", "gzip"):  # with no placeholder: an origin may remember it
        answer = await gateway.send(url=gateway.url(f"/?how={how}"))
        assert (answer.body.decode(), answer.headers["X-Seen"]) == (f"before {STARS} after", STARS)
        assert "Content-Encoding" not in answer.headers
    assert gateway.requests[-1].headers["Accept-Encoding"] == "identity"
    assert refused_as(await gateway.send(url=gateway.url("/?how=br"))) == (502, "Unmaskable")
    assert (await gateway.send("HEAD", gateway.url("/?how=br"))).status == 200


@pytest.mark.parametrize("keyed", [True, False])
async def test_a_websocket_needs_its_own_method_and_is_masked(gateway, keyed):
    async def chat(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for message in socket:
            await socket.send_str(f"é {message.data} {TOKEN}")
            await socket.send_bytes(bytes(400_000) + TOKEN.encode())
        return socket

    rules = (
        gateway.rule("reads", methods=("GET",)),
        gateway.rule("chat", methods=("WEBSOCKET",), paths=("/chat",)),
    )
    await (gateway.start_with_a_credential(*rules) if keyed else gateway.start(*rules))
    gateway.handler, seen = chat, STARS if keyed else TOKEN
    async with gateway.session() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await session.ws_connect(gateway.url("/other"))
        async with session.ws_connect(gateway.url("/chat"), compress=15) as socket:
            for word in ("one", "two"):
                await socket.send_str(word)
                assert await socket.receive_str() == f"é {word} {seen}"
                assert await socket.receive_bytes() == bytes(400_000) + seen.encode()
    assert socket.close_code == 1000


@pytest.mark.parametrize(
    "saved",
    [b"new-value\n", "new-value\r\n".encode("utf-8-sig"), "new-value\r\n".encode("utf-16")],
)
async def test_rotation_needs_no_restart_and_the_old_value_stays_masked(gateway, saved):
    async def remembering(request):
        return web.Response(text=TOKEN)

    await gateway.start_with_a_credential()
    gateway.handler = remembering
    await gateway.env.patch(await gateway.env.find(Secret, "api"), {"data": {"token": saved}})
    await gateway.env.eventually(lambda: sent(gateway), "Bearer new-value".__eq__)
    assert (await gateway.send()).body.decode() == STARS


async def test_a_secret_that_cannot_be_used_is_named_to_the_agent_and_in_the_status(gateway):
    env = gateway.env
    made = await env.create(secret(labelled=False))
    await gateway.start(gateway.rule(), credentials=(gateway.credential(),))
    assert "labelled sandbox.k8s.io/credential=true" in await sent(gateway)
    assert says(await env.get(gateway.policy), "Credentials")[1] == "Unavailable"
    await env.patch(
        made,
        {"metadata": {"labels": {names.CREDENTIAL: "true"}}, "data": {"token": b"two\r\nlines: x"}},
    )
    await env.eventually(lambda: sent(gateway), lambda said: "printable ASCII" in said)
    await env.patch(made, {"data": {"token": TOKEN.encode()}})
    await env.until(gateway.policy, lambda p: p.status.holds("Credentials"))
    await gateway.edit(credentials=[gateway.credential(variable="HTTPS_PROXY", hosts=(OTHER,))])
    unsound = await env.until(gateway.policy, lambda p: not p.status.is_true("Credentials"))
    assert f"gateway's own; no rule allows {OTHER}" in says(unsound, "Credentials")[2]


async def test_each_claim_brings_its_own_secret_to_a_warm_pod(gateway):
    env = gateway.env
    with capture_logs() as log:
        await gateway.start(gateway.rule(), credentials=(gateway.credential(from_claim=True),))
        await env.create(template(meta=under()))
        warm = await env.create(pool(replicas=2))
        members = await env.eventually(
            lambda: env.owned_by(warm, Sandbox), lambda found: len(found) == 2
        )
        pods = {m.name: await gateway.running(m, f"127.0.0.{5 + n}") for n, m in enumerate(members)}
        await env.until(warm, lambda p: p.status.ready_replicas == 2)
        assert "names no Secret" in await sent(gateway, caller={"pod": pods[members[0].name]})
        for name in ("ann", "bob"):
            await env.create(secret(name, f"token-of-{name}"))
            await said(env, "claim", "pool", f"--name={name}", f"--secret={name}")
            pod = pods[(await env.find(SandboxClaim, name)).status.sandbox.name]
            assert await sent(gateway, caller={"pod": pod}) == f"Bearer token-of-{name}"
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
    assert "names no Secret" in await sent(gateway)


async def test_nobody_can_name_a_secret_that_they_may_not_read_or_a_user_that_they_are_not(
    gateway, tmp_path
):
    env = gateway.env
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

    hers, theirs = gateway.credential(secret="hers"), gateway.credential()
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
            (policy(egress=using(gateway.credential(from_claim=True))), "every Secret here"),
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
            (existing, {"spec": {"egress": {"caBundle": gateway.origin_ca}}}),
            (
                existing,
                {"metadata": {"annotations": {names.SOURCE_CREATED_AT: "2999-01-01T00:00Z"}}},
            ),
            (mine, {"metadata": {"annotations": {names.SECRET: "api"}}}),
        ):
            with pytest.raises(Forbidden, match="may not read"):
                await ann.patch(type(obj), obj.key, patch)
        await ann.patch(type(existing), existing.key, {"metadata": {"labels": {"a": "b"}}})


async def test_no_credential_is_served_unless_admission_has_always_checked_the_policy(gateway):
    """It leaves a new guard behind, which has warmed up by its end."""
    await gateway.start_with_a_credential()
    inline = SandboxPolicySpec(egress=Egress(credentials=(gateway.credential(),)))
    short = await gateway.env.create(short_form(policy=inline))
    binding = credential_guard()[1]
    await delete_manifest(gateway.env.client, binding)
    await gateway.env.eventually(lambda: sent(gateway), lambda said: "is not installed" in said)
    await apply(gateway.env.client, binding)
    await gateway.env.eventually(
        lambda: sent(gateway), lambda said: "predates the admission policy" in said
    )

    # Nor does it help to have the controller make a short form's policy again.
    await asyncio.sleep(GUARD_WARM_UP_SECONDS)
    await gateway.env.delete(*await gateway.env.owned_by(short, SandboxPolicy))
    [again] = await gateway.env.eventually(lambda: gateway.env.owned_by(short, SandboxPolicy))
    reported = await gateway.env.until(again, lambda p: says(p, "Credentials"))
    assert "predates" in says(reported, "Credentials")[2]


async def test_a_placeholder_in_a_url_is_filled_in_or_refused(gateway):
    with capture_logs() as log:
        await gateway.start_with_a_credential(query="key")
        assert (await gateway.send(url=gateway.url(f"/a?x=%2F&key={PLACEHOLDER}"))).status == 200
        assert dict(gateway.requests[-1].query) == {"x": "/", "key": TOKEN}
        for url in (
            gateway.url(f"/?other={PLACEHOLDER}"),
            gateway.url(f"/?key=a{PLACEHOLDER}"),
            gateway.url(f"/?key={PLACEHOLDER}&key={PLACEHOLDER}"),
            gateway.url(f"/{PLACEHOLDER.replace('-', '%2d')}"),
            gateway.url(f"/?key={PLACEHOLDER}", scheme="http"),
        ):
            assert refused_as(await gateway.send(url=url)) == (403, "CredentialRefused"), url
    assert len(gateway.requests) == 1
    assert "t0ken" not in str(log)


async def test_an_escaped_slash_passes_only_if_each_reading_may(gateway):
    deny = gateway.rule("no", action="deny", paths=("/open/secret/**", "/open/*/tags"))
    await gateway.start(gateway.rule(paths=("/@scope/*", "/open/**", "/projects/*")), deny)
    for path, status in {
        "/@scope%2fname": 200,
        "/open/group%2Fproject": 200,
        "/@other%2fname": 403,
        "/open%2Fx": 403,
        "/projects/a%2Fadmin": 403,
        "/open/secret%2Fx": 403,
        "/open/@scope%2fname/tags": 403,
    }.items():
        assert (await gateway.send(url=gateway.url(path))).status == status, path
    assert [each.raw_path for each in gateway.requests] == [
        "/@scope%2fname",
        "/open/group%2Fproject",
    ]


async def test_each_frame_of_a_stream_passes_at_once_and_a_split_secret_stays_hidden(gateway):
    frames, taken = [b"\0\0\0\5hello", b"0008done0000", b"id=7"], asyncio.Queue()

    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        for frame in frames:
            await response.write(frame)
            await taken.get()
        for part in (TOKEN[:10], TOKEN[10:]):
            await response.write(part.encode())
            await asyncio.sleep(0.1)
        return response

    await gateway.start_with_a_credential()
    gateway.handler = stream
    async with gateway.session() as session, session.get(gateway.url(), headers=BEARER) as got:
        for frame in frames:
            assert await got.content.readexactly(len(frame)) == frame
            taken.put_nowait(None)
        assert await got.content.read() == STARS.encode()
