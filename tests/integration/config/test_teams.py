"""What someone can do who has a built-in role in one namespace, and nothing else."""

import pytest
import yaml

from api import Pod, PodMetadata, Sandbox
from api.client.apply import apply
from api.sandboxes import names
from hack.bench.accounts import account_token
from sandboxctl.install.manifests import Install
from tests.support import (
    assert_one_line,
    claim,
    ctl,
    pod_of,
    pod_template,
    ready,
    ready_pool,
    restricted_kubeconfig,
    run,
    said,
    sandbox,
    sandbox_of,
    short_form,
    template,
    until_reason,
    volume,
)

WITH_A_WORKSPACE = {
    "pod_template": pod_template(
        container={"volumeMounts": [{"name": "data", "mountPath": "/workspace"}]}
    ),
    "volume_claim_templates": (volume(),),
}


@pytest.fixture
async def member(env, tmp_path):
    """Gives the kubeconfig of a new member of the team, once the role has been aggregated."""
    for manifest in Install().everything():
        if any("aggregate-to" in label for label in manifest["metadata"].get("labels", ())):
            await apply(env.client, manifest)

    async def join(role):
        await account_token(env.client, env.namespace, role, role)
        for verb, resource in (
            ("list", "sandboxclaims"),
            *[("create", "sandboxclaims")] * (role != "view"),
        ):
            await env.eventually(lambda v=verb, r=resource: may(env, role, v, r))
        return await restricted_kubeconfig(env, tmp_path, role)

    return join


async def may(env, account, verb, path, group=names.EXTENSIONS_GROUP):
    resource, _, subresource = path.partition("/")
    asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
    spec = {
        "user": f"system:serviceaccount:{env.namespace}:{account}",
        "resourceAttributes": {**asked, "namespace": env.namespace},
    }
    reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return (await env.client.request("POST", reviews, {"spec": spec}))["status"]["allowed"]


async def test_each_built_in_role_gains_its_share(env, member):
    roles = ("view", "edit", "admin", "agent-sandbox-edit")
    for role in roles:
        await member(role)
    await env.eventually(lambda: may(env, "admin", "create", "sandboxtemplates"))
    editors = {"edit", "admin", "agent-sandbox-edit"}
    for right, expected in {
        ("watch", "sandboxes", names.GROUP): {*roles},
        ("delete", "sandboxclaims", names.EXTENSIONS_GROUP): editors,
        ("create", "sandboxes", names.OUR_GROUP): editors,
        ("create", "sandboxes/proxy", names.GROUP): editors,
        ("patch", "sandboxes", names.GROUP): {"admin"},
        ("create", "sandboxpolicies", names.OUR_GROUP): {"admin"},
        ("patch", "sandboxwarmpools/scale", names.EXTENSIONS_GROUP): {"admin"},
        ("create", "pods/portforward", ""): {"edit", "admin"},  # their own, not ours
    }.items():
        assert {role for role in roles if await may(env, role, *right)} == expected, right


async def test_a_claim_is_suspended_and_resumed_with_no_right_to_write_sandboxes(sandboxes, member):
    env = sandboxes
    await ready_pool(env, 1, template(**WITH_A_WORKSPACE))
    as_member = (
        "sandboxctl",
        f"--kubeconfig={await member('agent-sandbox-edit')}",
        "-n",
        env.namespace,
    )
    assert (await run(*as_member, "claim", "pool", "--name=mine")).code == 0
    [box] = [each for each in await env.list(Sandbox) if names.CLAIM_UID in each.labels]

    assert await run(*as_member, "suspend", "mine") == (0, f"sandbox/{box.name} suspended\n", "")
    assert await env.find(Pod, box.name) is None
    assert (await run(*as_member, "resume", "mine")).code == 0
    assert (await env.get(box)).ready

    await env.patch(box, {"spec": {"operatingMode": "Suspended"}})  # as the SDK's snapshots do
    await until_reason(env, box, "SandboxSuspended")
    await env.settled()
    assert (await env.get(box)).spec.operating_mode == "Suspended"


async def test_a_request_for_no_mode_is_dropped_with_a_warning(sandboxes):
    env = sandboxes
    await ready_pool(env)
    bound = await ready(env, claim(meta={"annotations": {names.REQUESTED_MODE: "suspended"}}))
    await env.until_event(bound, "InvalidRequest")
    await env.until(bound, lambda c: names.REQUESTED_MODE not in c.annotations)
    assert (await sandbox_of(env, bound)).spec.operating_mode == "Running"


async def test_suspend_discards_files_only_when_told_to(sandboxes):
    env = sandboxes
    await ready(env, sandbox("lasting", **WITH_A_WORKSPACE))
    assert await said(env, "suspend", "lasting") == "sandbox/lasting suspended\n"
    for made in (sandbox("unmounted", volume_claim_templates=(volume(),)), short_form("short")):
        pod = await pod_of(env, await ready(env, made))
        refused = await ctl(env, "suspend", made.name)
        assert_one_line(refused, 1, "no volume holds /workspace", "--discard-files")
        assert not (await env.get(pod)).deleting
        await said(env, "suspend", made.name, "--discard-files")
        assert await env.find(Pod, made.name) is None


async def test_a_mount_that_the_running_pod_lacks_keeps_no_files(sandboxes):
    box = await ready(sandboxes, sandbox(volume_claim_templates=(volume(),)))
    await sandboxes.patch(box, {"spec": {"podTemplate": WITH_A_WORKSPACE["pod_template"]}})
    for command in ("suspend", "archive"):
        assert_one_line(await ctl(sandboxes, command, "box"), 1, "--discard-files")


async def test_a_claim_keeps_an_annotation_that_it_was_given_before_it_was_refused(env):
    manager = await env.start_sandbox_controllers()
    await ready_pool(env)
    bound = await ready(env, claim())
    await env.settled()
    await env.stop(manager)
    earlier = {"annotations": {"example.com/note": "1"}}
    await env.patch(bound, {"spec": {"additionalPodMetadata": earlier}})
    await env.patch(await sandbox_of(env, bound), {"spec": {"podTemplate": {"metadata": earlier}}})

    await env.start_sandbox_controllers()
    await env.until(
        bound, lambda c: c.ready and c.status.condition("Ready").observed_generation == 2
    )
    await env.patch(
        bound, {"spec": {"additionalPodMetadata": {"annotations": {"example.com/note": "2"}}}}
    )
    await until_reason(env, bound, "InvalidMetadata")
    fresh = claim("fresh", additional_pod_metadata=PodMetadata(**earlier))
    await until_reason(env, await env.create(fresh), "InvalidMetadata")


async def test_a_member_can_show_the_router_their_own_token(env, member):
    kubeconfig = await member("view")
    printed = await run("sandboxctl", f"--kubeconfig={kubeconfig}", "token", "--own")
    assert f"token: {printed.out}" in kubeconfig.read_text()
    config = yaml.safe_load(kubeconfig.read_text())
    config["users"][0]["user"]["as"] = "someone"
    await env.cluster.kubectl(
        "create", "clusterrole", env.namespace, "--verb=impersonate", "--resource=users"
    )
    await env.cluster.kubectl(
        "create",
        "clusterrolebinding",
        env.namespace,
        f"--clusterrole={env.namespace}",
        f"--group=system:serviceaccounts:{env.namespace}",
    )
    kubeconfig.write_text(yaml.dump(config))
    acting = await run("sandboxctl", f"--kubeconfig={kubeconfig}", "token", "--own")
    assert (acting.code, acting.out) == (1, "")
    assert "acts `as` another user" in acting.err
    assert_one_line(await ctl(env, "token", "--own"), 1, "by certificate")
    assert_one_line(await ctl(env, "token"), 2, "NAME, or --own")
