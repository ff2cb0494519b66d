"""A kubeconfig gives us the identity, the route and the trust that it gives the real kubectl."""

import asyncio
import base64
import json
import os
import sys
import tempfile
import time

import pytest
import yaml
from aiohttp import web

from api import Client, SetupError, Unavailable
from api.client.kubeconfig import load_login
from controller.process.preflight import check_connection
from envtest import CommandFailed, commands
from envtest.pki import Authority
from envtest.programs.kubernetes import kubernetes_program
from tests.integration.api.test_client import WHO_AM_I, plugin, token_of
from tests.support import serving, serving_tls
from tests.support.forward_proxy import forward_proxy


@pytest.fixture(autouse=True)
def no_ambient_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def config(env):
    return yaml.safe_load(env.cluster.kubeconfig.read_text())


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Writes these files, and lists them in $KUBECONFIG."""

    def write(*contents):
        paths = [tmp_path / f"config-{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else yaml.dump(content).encode())
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
        monkeypatch.setenv("KUBECACHEDIR", str(tmp_path))

    return write


async def kubectl(*arguments):
    return json.loads(await commands.run(await kubernetes_program("kubectl"), *arguments))


async def same_identity():
    theirs = (await kubectl("auth", "whoami", "-o", "json"))["status"]["userInfo"]
    async with Client() as client:
        assert (await client.request("POST", WHO_AM_I, {}))["status"]["userInfo"] == theirs
    return theirs


async def same_response():
    theirs = await kubectl("get", "--raw", "/echo")
    async with Client() as client:
        assert await client.request("GET", "/echo") == theirs
    return theirs


async def echo(request):
    return web.json_response({"authorization": request.headers.get("Authorization")})


def user_of(config):
    return config["users"][0]["user"]


def cluster_of(config):
    return config["clusters"][0]["cluster"]


def printing(token):
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
    printed = json.dumps(credential | {"status": {"token": token}})
    return {"exec": plugin(f"print({printed!r})")["exec"] | {"interactiveMode": "Never"}}


async def test_impersonation(config, use):
    extra = {"example.com/scope": ["a", "b"]}
    user_of(config).update(
        {"as": "ann", "as-uid": "7", "as-groups": ["red", "blue"], "as-user-extra": extra}
    )
    use(config)
    groups = ["red", "blue", "system:authenticated"]
    assert await same_identity() == {
        "username": "ann",
        "uid": "7",
        "groups": groups,
        "extra": extra,
    }


@pytest.mark.parametrize(
    "saved",
    [
        lambda config: [b"", config, b"# nothing\n"],
        lambda config: [yaml.dump(config).replace("\n", "\r\n").encode("utf-16")],
        lambda config: [yaml.dump(config).encode("utf-8-sig")],
        lambda config: [json.dumps(config, indent="\t").encode()],
        lambda config: [config, {"current-context": "another"}],
        lambda config: [{"current-context": "", "users": None}, config],
    ],
    ids=["empty files", "UTF-16", "BOM", "tabs", "the first context wins", "an empty context"],
)
async def test_files_as_people_have_them(config, use, saved):
    use(*saved(config))
    assert (await same_identity())["username"] == "admin"


async def test_which_credential_wins(env, config, use, tmp_path):
    tokens = {name: (await token_of(env, name)).strip() for name in ("inline", "file", "plugin")}
    (tmp_path / "token").write_text(tokens["file"])
    (tmp_path / "plugin").symlink_to(sys.executable)
    relative = {"exec": printing(tokens["plugin"])["exec"] | {"command": "./plugin"}}
    for winner, user in (
        ("inline", {"token": tokens["inline"], **printing(tokens["plugin"])}),
        ("file", {"token": tokens["inline"], "tokenFile": "token"}),
        ("admin", {**user_of(config), **printing(tokens["plugin"])}),
        ("plugin", relative),
    ):
        use(config | {"users": [{"name": "admin", "user": user}]})
        assert (await same_identity())["username"].endswith(winner)


async def test_a_server_with_no_scheme_is_plain_http_and_gets_no_credential(
    config, use, monkeypatch
):
    config["users"][0]["user"] = {"token": "secret"}
    config["clusters"][0]["cluster"] = {"server": "api.test:8001"}
    use(config)

    async def as_a_proxy(request):
        return web.json_response([str(request.url), request.headers.get("Authorization")])

    async with serving(as_a_proxy) as port:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{port}")
        assert await same_response() == ["http://api.test:8001/echo", None]


async def test_an_intermediate_authority_is_trusted_and_no_other(config, use, tmp_path):
    root = Authority(tmp_path / "root")
    ours, sibling = (Authority(tmp_path / name, root) for name in ("ours", "sibling"))
    config["users"][0]["user"] = {"token": "secret"}
    async with serving(echo, serving_tls(ours, "127.0.0.1")) as port:
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ours/ca.crt"}
        config["clusters"][0]["cluster"] = cluster
        use(config)
        assert await same_response() == {"authorization": "Bearer secret"}

        cluster["certificate-authority"] = str(sibling.certificate("ca"))
        use(config)
        with pytest.raises(CommandFailed, match="certificate"):
            await same_response()
        async with Client() as client:
            with pytest.raises(Unavailable, match="not trusted"):
                await client.request("GET", "/echo")


@pytest.mark.parametrize(
    ("where", "scheme"), [("HTTPS_PROXY", ""), ("proxy-url", "http://"), ("proxy-url", "socks5://")]
)
async def test_through_a_proxy(config, use, monkeypatch, where, scheme):
    port = int(cluster_of(config)["server"].rpartition(":")[2])
    cluster_of(config)["server"] = "https://kubernetes:6443"
    async with forward_proxy({"kubernetes:6443": port}) as proxy:
        if where == "proxy-url":
            cluster_of(config)[where] = scheme + proxy.address
            monkeypatch.setenv("NO_PROXY", "*")
        else:
            monkeypatch.setenv(where, f"me:hidden@{proxy.address}")
        use(config)
        assert (await same_identity())["username"] == "admin"
        assert proxy.asked == ["kubernetes:6443"] * 2
        assert proxy.logins == ["me:hidden"] * 2 * (where == "HTTPS_PROXY")

        proxy.routes.clear()
        async with Client() as client:
            with pytest.raises(Unavailable, match="proxy") as refused:
                await client.request("GET", "/api")
        assert "hidden" not in str(refused.value)


async def test_a_proxy_that_speaks_no_http_does_not_give_its_password_away(config, use):
    async def greet(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"SSH-2.0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        cluster_of(config)["proxy-url"] = f"http://me:hidden@{address}"
        use(config)
        async with Client() as client:
            with pytest.raises(
                SetupError, match=f"malformed.*Check the proxy {address}"
            ) as refused:
                await check_connection(client)
    assert "hidden" not in str(refused.value)


async def test_loopback_and_no_proxy_go_direct(config, use, monkeypatch):
    async with forward_proxy({}) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        use(config)
        assert (await same_identity())["username"] == "admin"
        assert proxy.asked == []
    cluster_of(config)["server"] = "https://10.0.0.1"
    use(config)
    assert load_login(None, None).proxy == f"http://{proxy.address}"
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/16")
    assert load_login(None, None).proxy is None


@pytest.mark.skipif(sys.platform != "linux", reason="only our pods lack one")
async def test_it_needs_no_temporary_folder(config, use, monkeypatch):
    use(config)
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    assert (await same_identity())["username"] == "admin"


def oidc(seconds):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + seconds}).encode()).decode()
    return {
        "auth-provider": {"name": "oidc", "config": {"id-token": f"e30.{claims.rstrip('=')}.x"}}
    }


def test_an_oidc_token_is_used_while_it_lasts(config, use):
    user = config["users"][0]["user"] = oidc(60)
    use(config)
    token = user["auth-provider"]["config"]["id-token"]
    assert load_login(None, None).authorization == f"Bearer {token}"


MISSING = {"apiVersion": "v1", "command": "no-such-login", "installHint": "Get it\nwith brew."}


@pytest.mark.parametrize(
    ("user", "fields", "cause"),
    [
        ({"exec": MISSING}, {}, "plugin no-such-login was not found. Get it with brew."),
        ({"as-groups": ["red"]}, {}, "need a user in `as`"),
        (oidc(-60), {}, "id-token has expired"),
        ({"auth-provider": {"name": "gcp"}}, {}, "gcp is obsolete"),
        ({}, {"insecure-skip-tls-verify": True}, "both a certificate-authority and insecure"),
        ({}, {"insecure-skip-tls-verify": "false"}, "without quotes"),
        ({}, {"proxy-url": "ftp://proxy"}, "the proxy must be"),
        ({}, {"proxy-url": "socks5://proxy", "tls-server-name": "a"}, "through a socks5 proxy"),
    ],
)
def test_a_refusal_names_its_cause(config, use, user, fields, cause):
    config["users"][0]["user"] = user
    cluster_of(config).update(fields)
    use(config)
    with pytest.raises(SetupError, match=cause):
        load_login(None, None)
