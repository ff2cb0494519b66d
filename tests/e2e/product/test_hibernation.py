"""Real pods, volumes, restic and S3, under the shipped controller, router and gateway."""

import asyncio
import contextlib
import json
import os
import shlex
import sys

import pytest
from k8s_agent_sandbox import SandboxClient, models
from kubernetes import config

from api import (
    Egress,
    IdleRules,
    Key,
    Namespace,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    SandboxActivity,
    SandboxClaim,
    SandboxPolicySpec,
    SandboxStorage,
    Secret,
)
from api.client.apply import apply
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET
from envtest import Env, commands
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.install.sample import sample_pool
from tests.integration.dataplane.archiver.test_archiver import SAMPLE, SAMPLES
from tests.support import assert_one_line, ctl, policy, ready, ready_policy, said, short_form, under
from tests.support.hibernation import idle_policy, until_none, until_state

pytestmark = pytest.mark.usefixtures("at_home")

MAKE = "mkdir -m 2710 d; ln -s ../noise d/link; ln noise twin; echo x > locked; chmod 400 locked"
SURVEY = "find . -mindepth 1 | sort | xargs stat -c '%N %A %u %g %h %Y'"
KNOCK = """
import contextlib, time, urllib.request as web
for _ in range(20):
    with contextlib.suppress(OSError):
        web.urlopen("https://elsewhere.test")
    time.sleep(0.5)
"""
UPLOAD = """
import json, pathlib, sys
from obstore.store import S3Store
given, folder, prefix = json.loads(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]
endpoint, bucket = given["url"].rsplit("/", 1)
store = S3Store(bucket, prefix=prefix, endpoint=endpoint, access_key_id=given["accessKeyId"],
    secret_access_key=given["secretAccessKey"], client_options={"allow_http": True})
for path in filter(pathlib.Path.is_file, folder.rglob("*")):
    store.put(str(path.relative_to(folder)), path.read_bytes())
"""


@contextlib.asynccontextmanager
async def tenant(product):
    async with Env(product) as fresh:
        fresh.timeout = 120
        shared = await fresh.client.get(Secret, Key("default", ARCHIVE_SECRET))
        await fresh.create(shared.replace(metadata=ObjectMeta(name=ARCHIVE_SECRET)))
        yield fresh


async def one_sdk_handle_idles_down_to_an_archive_and_gets_the_same_bytes(env):
    await ready_policy(env, policy(idle=IdleRules(suspend_after="4s", archive_after="5s")))
    template, pool = sample_pool()
    template["metadata"] |= under()
    pool["spec"]["replicas"] = 0
    for manifest in (template, pool):
        await apply(env.client, manifest, env.namespace)
    api, noise = config.new_client_from_config(str(env.cluster.kubeconfig)), os.urandom(3 * 2**20)
    with SandboxClient(api_client=api) as sdk:
        handle = await asyncio.to_thread(sdk.create_sandbox, "python", env.namespace)
        await asyncio.to_thread(handle.files.write, "noise", noise)
        before = await asyncio.to_thread(handle.commands.run, f"{MAKE}; {SURVEY}")
        claim = await env.find(SandboxClaim, handle.claim_name)

        await env.until(claim, lambda c: c.status.reason("Ready") == "SandboxArchived")
        await until_none(env, PersistentVolumeClaim)
        await until_none(env, Pod)

        assert await asyncio.to_thread(handle.files.read, "noise") == noise
        after = await asyncio.to_thread(handle.commands.run, SURVEY)
        assert after.stdout == before.stdout
        assert "drwx--s--- 1000" in after.stdout

        await env.until(claim, lambda c: c.status.reason("Ready") == "SandboxIdle")
        over_grpc = models.SandboxdRouterTunnelConnectionConfig()
        with SandboxClient(api_client=api, connection_config=over_grpc) as other:
            again = await asyncio.to_thread(other.get_sandbox, claim.name, env.namespace)
            assert (await asyncio.to_thread(again.commands.run, "cat locked")).stdout == "x\n"
            again.close_connection()

    series = await metrics_of_the_leader(env)
    assert 'agent_sandbox_wake_duration_seconds_count{state="Archived"}' in series
    assert float(series.partition("\nagent_sandbox_pod_seconds_saved_total ")[2].split()[0]) > 1


async def metrics_of_the_leader(env):
    pods = [p for p in await env.client.list(Pod, NAMESPACE) if p.labels["app"] == NAME]
    paths = [f"/api/v1/namespaces/{NAMESPACE}/pods/{p.name}:8080/proxy/metrics" for p in pods]
    pages = [(await env.client.request("GET", path, raw=True)).decode() for path in paths]
    return next(page for page in pages if "wake_duration_seconds_count" in page)


async def jobs_and_outward_traffic_keep_it_up(env):
    quiet, jobs = (idle_policy("3s", wait_for_jobs=each).spec.idle for each in (False, True))
    policies = {
        "calling": SandboxPolicySpec(idle=quiet, egress=Egress()),
        "working": SandboxPolicySpec(idle=jobs),
    }
    work = {"calling": shlex.join(["python", "-c", KNOCK]), "working": "sleep 10"}

    async def seconds_up(name):
        box = await ready(env, short_form(name, policy=policies[name]))
        await said(env, "exec", name, "--", "sh", "-c", f"({work[name]}) > /dev/null 2>&1 &")
        began = asyncio.get_running_loop().time()
        await until_state(env, box, "Suspended")
        return asyncio.get_running_loop().time() - began

    assert min(await asyncio.gather(*map(seconds_up, policies))) > 9


async def archive_and_restore_where_pod_security_forbids_root(env):
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    await env.client.patch(Namespace, Key("", env.namespace), restricted)
    box = await ready(env, short_form(storage=SandboxStorage(size="1Gi")))
    before = await env.exec("agent", "sh", "-c", f"echo hi > noise; {MAKE}; {SURVEY}")

    archive = (await said(env, "archive", "agent", "--delete")).strip()
    await env.until_gone(box)
    assert await said(env, "restore", archive, "--name=copy") == "sbx/copy restored\n"

    assert await env.exec("copy", "sh", "-c", SURVEY) == before
    assert await said(env, "archives", "--delete", archive) == f"archive {archive} deleted\n"


async def an_archive_from_another_cluster_comes_back_as_its_claim(env):
    secret = await env.find(Secret, ARCHIVE_SECRET)
    given = json.dumps({name: value.decode() for name, value in secret.data.items()})
    upload = ("-c", UPLOAD, given, SAMPLES / "v1/archive", f"elsewhere/{SAMPLE}")
    await commands.run(*env.cluster.on_node(sys.executable, *upload))
    await env.patch(secret, {"stringData": {"password": "sample password\n"}})
    assert_one_line(await ctl(env, "restore", SAMPLE), 1, "there is no archive")

    await env.patch(secret, {"stringData": {"tenant": "elsewhere"}})
    assert (await said(env, "restore", SAMPLE)).endswith("claim/sample restored\n")

    claim = await env.find(SandboxClaim, "sample")
    assert (claim.ready, claim.pool_key.name) == (True, "pool")
    assert (await env.find(Pod, "sample")).labels[names.POLICY] == "tight"
    listing = await env.exec("sample", "stat", "-c", "%A %u %g", "/data/run me")
    assert listing.strip() == "-rwsr-s--x 1234 5678"
    assert (await env.find(SandboxActivity, "sample")).awake


@pytest.mark.parametrize(
    "stories",
    [
        [jobs_and_outward_traffic_keep_it_up],
        [
            one_sdk_handle_idles_down_to_an_archive_and_gets_the_same_bytes,
            archive_and_restore_where_pod_security_forbids_root,
            an_archive_from_another_cluster_comes_back_as_its_claim,
        ],
    ],
    ids=["staying up", "archives"],
)
async def test_hibernation(product, stories):
    """Side by side, each in its own namespace, because they mostly wait."""

    async def tell(story):
        async with tenant(product) as env:
            await story(env)

    async with asyncio.TaskGroup() as tasks:
        for story in stories:
            tasks.create_task(tell(story))
