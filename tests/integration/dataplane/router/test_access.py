"""Who may reach a sandbox: tokens, reviews, TLS and browsers' sessions."""

import base64
import contextlib
import hmac
import json
import math
import ssl
import time

import aiohttp
import grpc
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc
from yarl import URL

from api import SetupError
from dataplane.proxy import connections
from dataplane.router import reloading
from dataplane.router.main import Router
from dataplane.router.settings import FLAGS, read_settings
from dataplane.router.tokens import Grant, Keys, parse_keys
from envtest import faults
from envtest.pki import Authority
from hack.bench.accounts import account_token
from tests.support import assert_one_line, ctl, sandbox
from tests.support.router import mirror
from tests.support.sandboxd import call, channel_to, raw, shell
from workqueue import TokenBucket

SECRET = b"0123456789abcdef" * 2
PEM = serialization.Encoding.PEM
REACH_BOX = """
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reach}
rules:
- apiGroups: [agents.x-k8s.io]
  resources: [sandboxes/proxy]
  resourceNames: [box]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reach}
roleRef: {kind: Role, name: reach}
subjects: [{kind: ServiceAccount, name: owner}]
"""


@pytest.fixture(autouse=True)
def _reload_at_once(monkeypatch):
    monkeypatch.setattr(reloading, "_REREAD_SECONDS", 0)


def v1(namespace, name, seconds=60, secret=SECRET):
    """Built apart from the product's code, as another issuer would."""

    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    payload = encode(
        json.dumps({"ns": namespace, "name": name, "exp": int(time.time()) + seconds}).encode()
    )
    signature = hmac.digest(secret, f"agent-sandbox/scoped-token/v1.{payload}".encode(), "sha256")
    return f"v1.{payload}.{encode(signature)}"


def key_pair():
    key = Ed25519PrivateKey.generate()
    return (
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


async def status_with(router, token, *request, **headers):
    return (await router.send(*request, authorization=f"Bearer {token}", **headers)).status


async def scoped(router, key_file, content, *flags, **options):
    key_file.write_bytes(content)
    await router.start(
        "--authz-mode=scoped-token", f"--authz-key-file={key_file}", *flags, **options
    )


async def issue(router, *flags):
    return await ctl(router.env, "token", "box", *flags)


async def replace_box(router):
    await router.remove(router.pod)
    await router.env.delete(router.box)
    await router.ready_pod(await router.env.create(sandbox()))


async def test_one_token_for_all(router, daemon):
    await router.start(environment={"ROUTER_AUTH_TOKEN": "sesame\n"})
    assert (await router.send()).json == {"detail": "Missing or invalid Authorization header."}
    assert (await router.send(authorization="Bearer x")).json == {"detail": "Invalid token."}
    assert await status_with(router, "sesame") == 200
    async with channel_to(router.port) as channel:
        for token, code in (("x", "UNAUTHENTICATED"), ("sesame", "OK")):
            metadata = [*router.headers(port=daemon.grpc, authorization=f"Bearer {token}").items()]
            execute = process_pb2_grpc.ProcessServiceStub(channel).Execute
            assert (
                await execute(pb.ExecuteRequest(config=shell("true")), metadata=metadata).code()
            ).name == code


async def test_a_scoped_token_reaches_one_sandbox_while_its_secret_lasts(router, tmp_path):
    await scoped(router, tmp_path / "key", SECRET + b"\r\n")
    here, good = router.env.namespace, v1(router.env.namespace, "box")
    assert await status_with(router, good, x_sandbox_pod_ip="10.0.0.1") == 200
    for bad in (
        "",
        "v1..",
        good[:-2],
        good.replace("v1", "v2", 1),
        v1(here, "box", -1),
        v1(here, "box", secret=b""),
    ):
        assert await status_with(router, bad) == 401
    assert [await status_with(router, v1(*key)) for key in ((here, "other"), ("other", "box"))] == [
        403,
        403,
    ]
    assert (await router.send(name="none")).json == {"detail": "unauthenticated"}

    secret = ("secret", "generic", "sandbox-router", f"--from-file=key={tmp_path}/key")
    await router.env.cluster.kubectl("create", *secret, "-n", here)
    assert (
        await status_with(router, (await issue(router, f"--router-namespace={here}")).out.strip())
        == 200
    )
    assert_one_line(await issue(router, f"--router-namespace={here}", "--port=1"), 2, "Ed25519")
    (tmp_path / "key").write_bytes(b"short")
    assert await status_with(router, good) == 503
    (tmp_path / "key").write_bytes(SECRET[::-1])
    assert await status_with(router, good) == 401


async def test_a_token_from_a_secret_does_not_fit_a_later_sandbox_of_that_name(router, tmp_path):
    await scoped(router, tmp_path / "key", SECRET)
    token = (await issue(router, f"--key-file={tmp_path}/key")).out.strip()
    assert await status_with(router, token) == 200
    await replace_box(router)
    assert await status_with(router, v1(router.env.namespace, "box")) == 200
    await router.env.eventually(lambda: status_with(router, token), (403).__eq__)


async def test_a_signed_token_binds_the_uid_and_may_bind_the_request(router, tmp_path):
    (private, public), (_, older) = key_pair(), key_pair()
    await scoped(router, tmp_path / "public", older + public)
    (tmp_path / "private").write_bytes(private)
    narrowing = (f"--port={router.backend_port}", "--method=get", "--path=/a")
    narrow = (await issue(router, f"--key-file={tmp_path}/private", *narrowing)).out.strip()
    assert await status_with(router, narrow, "GET", "/a?b") == 200
    assert await status_with(router, narrow, "PUT", "/a") == 403
    assert await status_with(router, narrow, "GET", "/a/../b") == 403
    assert await status_with(router, narrow, "GET", "/a", port=router.closed_port) == 403
    assert (
        await status_with(router, v1(router.env.namespace, "box", secret=(older + public).strip()))
        == 401
    )

    whole = parse_keys(private, "").issue(
        Grant(*router.box.key, int(time.time()) + 60, router.box.uid)
    )
    assert await status_with(router, whole, "PUT", "/b") == 200
    await replace_box(router)
    await router.env.eventually(lambda: status_with(router, whole), (403).__eq__)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_however_it_was_saved(encoding):
    assert parse_keys(f"{SECRET.decode()}\r\n".encode(encoding), "") == Keys(secret=SECRET)
    assert parse_keys(key_pair()[1].decode().replace("\n", "\r\n").encode(encoding), "").public


async def test_tokenreview_asks_rbac_about_this_user_and_this_sandbox(router):
    env, tokens = router.env, {}
    await router.start(
        "--authz-mode=tokenreview",
        "--authz-tokenreview-require-token",
        "--authz-tokenreview-audiences=router",
    )
    await env.apply(REACH_BOX)
    for account, audience in (("owner", "router"), ("owner", "other"), ("stranger", "router")):
        await env.apply(f"{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: {account}}}}}")
        path = f"/api/v1/namespaces/{env.namespace}/serviceaccounts/{account}/token"
        issued = await env.client.request("POST", path, {"spec": {"audiences": [audience]}})
        tokens[account, audience] = issued["status"]["token"]
    assert [await status_with(router, token) for token in (*tokens.values(), "junk", "")] == [
        200,
        401,
        403,
        401,
        401,
    ]
    assert await status_with(router, tokens["owner", "router"], name="other") == 403

    env.proxy.inject(lambda call: "reviews" in call.url.path, faults.refuse(500), times=math.inf)
    assert [await status_with(router, token) for token in (*tokens.values(), "new")] == [
        200,
        401,
        403,
        503,
    ]


async def test_tokenreview_wants_a_token_even_of_a_port_forward(router):
    await router.start("--authz-mode=tokenreview")
    assert [(await router.send()).status, await status_with(router, "junk")] == [401, 401]


async def between(router, source, destination, **headers):
    """The status and detail of a request."""
    connector = aiohttp.TCPConnector(local_addr=(source, 0))
    url = URL.build(scheme="http", host=destination, port=router.port, path="/")
    async with (
        aiohttp.ClientSession(connector=connector) as session,
        session.get(url, headers=router.headers(**headers)) as response,
    ):
        return response.status, (await response.json()).get("detail", "")


async def test_by_default_only_a_port_forward_needs_no_token(router, daemon):
    await router.start(f"--bind-address=:{router.port}")
    assert await between(router, "127.0.0.1", "127.0.0.1") == (200, "")
    sidecar, other_address = ("127.0.0.6", "127.0.0.1"), ("127.0.0.1", "127.0.0.2")
    for ends in (sidecar, other_address, ("127.0.0.2", "127.0.0.2")):
        status, detail = await between(router, *ends, x_forwarded_for="127.0.0.1")
        assert (status, "Bearer" in detail, "sandboxes/proxy" in detail) == (401, True, True)
    for host, code in (("127.0.0.1", "OK"), ("127.0.0.2", "UNAUTHENTICATED")):
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"{host}:{router.port}", options) as channel:
            call = process_pb2_grpc.ProcessServiceStub(channel).Execute(
                pb.ExecuteRequest(config=shell("true")),
                metadata=[*router.headers(port=daemon.grpc).items()],
            )
            assert (await call.code()).name == code


async def test_by_default_anyone_else_needs_the_right_to_this_sandbox(router):
    await router.start()
    await router.env.apply(REACH_BOX)
    answers = []
    for account in ("owner", "stranger"):
        token = await account_token(router.env.client, router.env.namespace, account, role=None)
        answers.append(
            await between(router, "127.0.0.6", "127.0.0.1", authorization=f"Bearer {token}")
        )
    assert [status for status, _ in answers] == [200, 403]
    assert "stranger may not create sandboxes/proxy" in answers[1][1]


async def test_made_up_tokens_from_one_address_keep_nobody_else_out(router, monkeypatch):
    monkeypatch.setattr(
        connections, "TokenBucket", lambda rate, burst: TokenBucket(0.001, burst // 50)
    )
    await router.start()
    await router.env.apply(REACH_BOX)
    flood = [
        (await between(router, "127.0.0.6", "127.0.0.1", authorization=f"Bearer {number}"))[0]
        for number in range(30)
    ]
    assert (flood[0], flood[-1]) == (401, 429)
    token = await account_token(router.env.client, router.env.namespace, "owner", role=None)
    assert (await between(router, "127.0.0.7", "127.0.0.1", authorization=f"Bearer {token}"))[
        0
    ] == 200


async def test_a_router_that_may_not_check_tokens_says_so_and_serves_port_forwards(router):
    reviews = ("/apis/authentication.k8s.io/v1/tokenreviews",)
    router.env.proxy.inject(lambda c: c.url.path in reviews, faults.refuse(403), times=math.inf)
    await router.start()
    status, detail = await between(router, "127.0.0.6", "127.0.0.1", authorization="Bearer any")
    assert (status, "system:auth-delegator" in detail) == (503, True)
    assert (await router.send()).status == 200


async def test_allow_all_admits_anyone(router):
    await router.start("--authz-mode=allow-all")
    assert await between(router, "127.0.0.6", "127.0.0.1") == (200, "")


@pytest.mark.parametrize(
    ("mode", "admitted"), [("required", {"friend"}), ("optional", {"friend", None})]
)
async def test_tls_checks_clients_and_follows_its_files(router, daemon, tmp_path, mode, admitted):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    ours.issue("router", "router", hosts=["127.0.0.1"])
    ours.issue("friend", "friend")
    theirs.issue("stranger", "stranger")
    (clients := tmp_path / "clients").write_bytes(ours.certificate("ca").read_bytes())
    files = (
        f"--tls-cert-file={ours.certificate('router')}",
        f"--tls-key-file={ours.key('router')}",
    )
    await router.start(*files, f"--tls-client-ca-file={clients}", f"--mtls-mode={mode}")

    async def who_gets_in():
        got_in = set()
        for name, authority in (("friend", ours), ("stranger", theirs), (None, None)):
            tls = ssl.create_default_context(cafile=ours.certificate("ca"))
            tls.set_alpn_protocols(["h2", "http/1.1"])  # as a browser does
            if name:
                tls.load_cert_chain(authority.certificate(name), authority.key(name))
            try:
                answer = await call(
                    router.port, "GET", "/", scheme="https", ssl=tls, headers=router.headers()
                )
            except aiohttp.ClientError:
                continue
            assert answer.json["headers"]["x-forwarded-proto"] == "https"
            got_in.add(name)
        return got_in

    assert await who_gets_in() == admitted
    parts = (ours.certificate("ca"), ours.key("friend"), ours.certificate("friend"))
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in parts))
    async with grpc.aio.secure_channel(
        f"127.0.0.1:{router.port}", credentials, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        metadata = [*router.headers(port=daemon.grpc).items()]
        execute = process_pb2_grpc.ProcessServiceStub(channel).Execute
        assert (
            await execute(pb.ExecuteRequest(config=shell("echo")), metadata=metadata)
        ).stdout == b"\n"
    clients.write_bytes(theirs.certificate("ca").read_bytes())
    assert await who_gets_in() == admitted - {"friend"} | {"stranger"}


async def test_handshakes_that_begin_together_cannot_pass_the_limit_on_connections(
    router, tmp_path
):
    (authority := Authority(tmp_path)).issue("router", "router", hosts=["127.0.0.1"])
    files = (f"--tls-cert-file={tmp_path}/router.crt", f"--tls-key-file={tmp_path}/router.key")
    await router.start(*files, "--max-connections=3")
    tls = ssl.create_default_context(cafile=authority.certificate("ca"))
    async with contextlib.AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(raw(router.port)) for _ in range(6)]
        statuses = []
        for reader, writer in opened:
            await writer.start_tls(tls, server_hostname="127.0.0.1")
            writer.write(router.head())
            statuses.append(int((await reader.readline()).split()[1]))
    assert statuses == [200] * 3 + [503] * 3


async def test_a_path_names_the_sandbox_and_responses_stay_under_it(router):
    async def handler(request):
        response = await mirror(request)
        response.headers["Location"] = request.headers.get("To", "")
        response.headers["Set-Cookie"] = "a=1; Path=/; Domain=example.com; HttpOnly"
        return response

    await router.start("--path-routing-prefix=/s", handler=handler)
    mount = f"/s/{router.env.namespace}/box/{router.backend_port}"
    for rest, target in (("/", "/"), ("?q", "/?q"), ("/a%2Fb/../c?d", "/a%2Fb/../c?d")):
        seen = (await call(router.port, "GET", mount + rest)).json
        assert (seen["target"], seen["headers"]["x-forwarded-prefix"]) == (target, mount)
    for location, expected in {
        "/login?x": f"{mount}/login?x",
        f"http://127.0.0.1:{router.backend_port}/a": f"{mount}/a",
        f"{mount}/a": f"{mount}/a",
        "//example.com/a": "//example.com/a",
        "next": "next",
    }.items():
        answer = await call(router.port, "GET", f"{mount}/", headers={"To": location})
        assert answer.headers["Location"] == expected
    assert answer.headers["Set-Cookie"] == f"a=1; Path={mount}; HttpOnly"
    assert (await call(router.port, "GET", mount)).headers["Location"] == f"{mount}/"
    assert (await router.send(path=mount)).json["target"] == mount  # the header wins
    for bad in ("/s/a/b", "/s/a/B/1/", "/s/a/b/0/", "/s/%61/b/1/", "/sa/b/c/1/"):
        assert (await call(router.port, "GET", bad)).status == 400


async def test_a_browser_trades_its_token_for_a_cookie_that_the_sandbox_never_sees(
    router, tmp_path
):
    async def handler(request):
        headers = [("Set-Cookie", "pass=forged"), ("Set-Cookie", "own=1")]
        text = request.headers["Cookie"] + request.headers.get("Authorization", "")
        return web.Response(text=text, headers=headers)

    flags = ("--path-routing-prefix=/s", "--authz-cookie-name=pass")
    await scoped(router, tmp_path / "key", SECRET, *flags, handler=handler)
    mount, token = (
        f"/s/{router.env.namespace}/box/{router.backend_port}",
        v1(router.env.namespace, "box"),
    )
    assert (await call(router.port, "GET", f"{mount}/?sandbox_token=bad")).status == 401
    opened = await call(router.port, "GET", f"{mount}/app?a=1&sandbox_token={token}")
    assert (opened.status, opened.headers["Location"]) == (307, f"{mount}/app?a=1")
    assert (
        opened.headers["Set-Cookie"]
        == f"pass={token}; Path={mount}; HttpOnly; SameSite=Lax; Secure"
    )
    cookie = {"Cookie": f"pass={token}; own=1"}
    answer = await call(
        router.port,
        "POST",
        f"{mount}/",
        headers=cookie | {"Origin": f"http://127.0.0.1:{router.port}"},
    )
    assert (answer.body, answer.headers.getall("Set-Cookie")) == (b"own=1", ["own=1"])
    for sent, arrives in (("Bearer app", True), ("Basic YTpi", False), (f"Bearer {token}", False)):
        answer = await call(
            router.port, "GET", f"{mount}/", headers=cookie | {"Authorization": sent}
        )
        assert answer.body.endswith(sent.encode()) == arrives
    assert (
        await call(
            router.port, "POST", f"{mount}/", headers=cookie | {"Origin": "https://example.com"}
        )
    ).status == 403


@pytest.mark.parametrize("shared", [False, True])
async def test_a_page_under_the_path_shares_its_origin_with_no_other(router, shared):
    await router.start("--path-routing-prefix=/s", f"--path-routing-shared-origin={shared}")
    mount = f"/s/{router.env.namespace}/box/{router.backend_port}/"
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    policy = (await call(router.port, "GET", mount, headers=link)).headers.get(
        "Content-Security-Policy", ""
    )
    assert (policy.startswith("sandbox "), "allow-same-origin" in policy) == (not shared, False)
    for method, sent in (
        ("POST", link),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}),
        ("GET", {"Origin": "null"}),
        ("POST", {"Origin": "null", "Authorization": "Bearer added-by-an-ingress"}),
    ):
        assert (await call(router.port, method, mount, headers=sent)).status == 403


async def test_each_port_can_have_a_host_of_its_own(router, tmp_path):
    flags = ("--host-routing-domain=boxes.test", "--authz-cookie-name=pass")
    await scoped(router, tmp_path / "key", SECRET, *flags)
    host = f"{router.backend_port}-box--{router.env.namespace}.boxes.test:8080"
    token = v1(router.env.namespace, "box")
    opened = await call(router.port, "GET", f"/a?sandbox_token={token}", headers={"Host": host})
    assert (opened.headers["Location"], opened.headers["Set-Cookie"]) == (
        "/a",
        f"pass={token}; Path=/; HttpOnly; SameSite=Lax; Secure",
    )
    own = {"Host": host, "Cookie": f"pass={token}", "Sec-Fetch-Site": "same-origin"}
    page = await call(router.port, "POST", "/a", headers=own | {"X-Sandbox-ID": "another"})
    assert (page.json["target"], "cookie" in page.json["headers"]) == ("/a", False)
    assert "Content-Security-Policy" not in page.headers
    assert (
        await call(router.port, "GET", "/a", headers=own | {"Sec-Fetch-Site": "same-site"})
    ).status == 403


@pytest.mark.parametrize(
    ("flags", "key", "environment", "cause"),
    [
        ("--authz-mode=open", b"", {}, "tokenreview, scoped-token or allow-all"),
        ("--authz-mode=scoped-token", b"", {}, "needs --authz-key-file"),
        ("--authz-key-file=KEY", SECRET, {}, "needs --authz-mode=scoped-token"),
        ("--authz-tokenreview-require-token=false", b"", {}, "name allow-all"),
        (
            "--authz-mode=allow-all --authz-tokenreview-audiences=a",
            b"",
            {},
            "needs --authz-mode=tokenreview",
        ),
        ("--authz-mode=scoped-token --authz-key-file=KEY", b"short", {}, "under 32 bytes"),
        (
            "--authz-mode=scoped-token --authz-key-file=KEY",
            key_pair()[0],
            {},
            "holds a private key",
        ),
        (
            "--authz-mode=scoped-token --authz-key-file=KEY",
            key_pair()[1][:60],
            {},
            "Ed25519 keys in PEM",
        ),
        (
            "--authz-mode=scoped-token --authz-key-file=KEY",
            base64.b64decode(key_pair()[1].split()[3]),
            {},
            "in PEM",
        ),
        ("--mtls-mode=required", b"", {}, "needs --tls-cert-file"),
        ("--tls-cert-file=KEY --tls-key-file=KEY", b"", {}, "cannot load"),
        ("--path-routing-prefix=s/", b"", {}, "like /sandboxes"),
        ("", b"", {"ROUTER_AUTH_TOKEN": ""}, "is empty"),
        ("", b"", {"PROXY_TIMEOUT_SECONDS": "3m"}, "must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_would_protect_nothing_are_refused(tmp_path, flags, key, environment, cause):
    (tmp_path / "key").write_bytes(key)
    given = FLAGS.parse(flags.replace("KEY", str(tmp_path / "key")).split()).given
    with pytest.raises(SetupError, match=cause):
        Router(read_settings(given, environment))
