"""`sandbox-archiver` against MinIO, and against what AWS and other stores do differently."""

import asyncio
import contextlib
import shutil
import socket

import aiohttp
import pytest
from aiohttp import web

from envtest.node.forwarder import forward
from envtest.pki import Authority
from envtest.storage import BUCKET
from tests.integration.dataplane.archiver.test_archiver import Tenant
from tests.support import serving, serving_tls
from tests.support.forward_proxy import forward_proxy
from tests.support.hibernation import fill, survey
from tests.support.minio import minio, session_of

S3, DUAL_STACK = "s3.us-east-1.amazonaws.com", "s3.dualstack.us-east-1.amazonaws.com"
STS = "sts.us-east-1.amazonaws.com"
NO_KEYS = {"accessKeyId": "", "secretAccessKey": ""}


@pytest.fixture(scope="module")
def keys(cluster):
    with asyncio.Runner() as runner:
        try:
            yield runner.run((server := minio(cluster)).__aenter__())
        finally:
            runner.run(server.__aexit__(None, None, None))


@pytest.fixture
def tenant(keys, tmp_path):
    return Tenant(keys, tmp_path)


async def assert_a_whole_life(tenant):
    fill(tenant.volume)
    before = survey(tenant.volume)
    assert await tenant.run("check", "box") == {}
    saved = await tenant.run("save", "box/1", "0")
    assert "snapshot" in saved, saved
    shutil.rmtree(tenant.volume / "deep")
    await tenant.run("restore", "box/1", saved["snapshot"])
    assert survey(tenant.volume) == before
    assert await tenant.run("remove", "box", "0", "1") == {"removed": 1}
    assert tenant.paths() == []


async def test_with_a_session_token(tenant, keys):
    issued = await session_of(keys)
    tenant.settings |= {
        "accessKeyId": issued["AccessKeyId"],
        "secretAccessKey": issued["SecretAccessKey"],
    }
    assert (await tenant.run("check", "box"))["reason"] == "StorageRefused"
    tenant.settings["sessionToken"] = issued["SessionToken"]
    await assert_a_whole_life(tenant)


async def test_with_neither_keys_nor_an_identity_it_does_not_look_for_the_nodes(tenant):
    outcome = await tenant.run("check", "box", **NO_KEYS)
    assert outcome["reason"] == "StorageNotConfigured"
    assert "gives no workload identity" in outcome["message"]


@contextlib.asynccontextmanager
async def as_aws(tenant, keys, *hosts):
    """MinIO under AWS's names, behind a proxy that allows only these."""
    authority = Authority(tenant.root / "pki")
    tls, listener = (
        serving_tls(authority, S3, DUAL_STACK, STS),
        socket.create_server(("127.0.0.1", 0)),
    )
    forwarding = asyncio.create_task(forward(listener, int(keys.endpoint.rpartition(":")[2]), tls))
    try:
        async with forward_proxy({f"{h}:443": listener.getsockname()[1] for h in hosts}) as proxy:
            tenant.settings |= {
                "url": f"https://{S3}/{BUCKET}",
                "proxy": proxy.address,
                "ca.crt": authority.certificate("ca").read_text(),
            }
            yield proxy, tls
    finally:
        forwarding.cancel()


async def test_with_a_web_identity_as_irsa_gives_it(tenant, keys):
    issued, callers = await session_of(keys), set()

    async def token_service(request):
        asked = {**request.query, **await request.post()}
        assert (asked["WebIdentityToken"], asked["RoleArn"]) == (
            "the pod's",
            "arn:aws:iam::1:role/a",
        )
        callers.add(request.headers["User-Agent"].partition("/")[0])
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in issued.items())
        result = f"{asked['Action']}Result"
        return web.Response(
            text=f'<{asked["Action"]}Response xmlns="https://sts.amazonaws.com/doc/2011-06-15/">'
            f"<{result}><Credentials>{fields}</Credentials></{result}></{asked['Action']}Response>"
        )

    (tenant.root / "token").write_text("the pod's")
    tenant.settings |= NO_KEYS
    tenant.process = {
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tenant.root / "token"),
        "AWS_ROLE_ARN": "arn:aws:iam::1:role/a",
    }
    async with (
        as_aws(tenant, keys, S3, DUAL_STACK) as (proxy, tls),
        serving(token_service, tls) as port,
    ):
        proxy.routes[f"{STS}:443"] = port
        await assert_a_whole_life(tenant)
    assert len(callers) == 2, "restic and our own client"
    assert set(proxy.asked) == {f"{host}:443" for host in (S3, DUAL_STACK, STS)}


async def test_with_credentials_from_an_agent_as_pod_identity_gives_them(tenant, keys):
    issued = await session_of(keys)

    async def agent(request):
        assert request.headers["Authorization"] == "the pod's"
        return web.json_response(issued | {"Token": issued["SessionToken"]})

    (tenant.root / "token").write_text("the pod's")
    tenant.settings |= NO_KEYS
    async with serving(agent) as port:
        tenant.process = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{port}/v1/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(tenant.root / "token"),
        }
        await assert_a_whole_life(tenant)


async def test_behind_a_list_of_hosts_that_lacks_the_dual_stack_one(tenant, keys):
    async with as_aws(tenant, keys, S3):
        await assert_a_whole_life(tenant)


@contextlib.asynccontextmanager
async def in_front_of(tenant, keys, refusal_for):
    """A store that is MinIO, except where `refusal_for(request)` gives a status."""

    async def relay(request):
        if status := refusal_for(request):
            return web.Response(status=status)
        body, url = await request.content.read(), keys.endpoint + request.raw_path
        async with session.request(request.method, url, headers=request.headers, data=body) as got:
            headers = {k: v for k, v in got.headers.items() if k != "Transfer-Encoding"}
            return web.Response(status=got.status, headers=headers, body=await got.read())

    session = aiohttp.ClientSession(skip_auto_headers=["Accept-Encoding"], auto_decompress=False)
    async with session, serving(relay) as port:
        tenant.settings["url"] = f"http://127.0.0.1:{port}/{BUCKET}"
        yield


async def test_a_store_that_cannot_delete_in_bulk(tenant, keys):
    async with in_front_of(tenant, keys, lambda request: "delete" in request.query and 501):
        await assert_a_whole_life(tenant)


async def test_the_check_fails_where_only_restic_is_refused(tenant, keys):
    def only_restic(request):
        return "minio-go" in request.headers["User-Agent"] and 403

    async with in_front_of(tenant, keys, only_restic):
        assert "restic" in (await tenant.run("check", "box"))["message"]
