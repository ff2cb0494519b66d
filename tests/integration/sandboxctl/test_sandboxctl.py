"""`sandboxctl`, as a process."""

import asyncio
import json
import os
from subprocess import PIPE

import pytest
import yaml

from api import (
    NetworkPolicy,
    NetworkRules,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxTemplate,
    unpack,
)
from api.client.apply import apply
from api.mergepatch import merge
from api.yaml import to_yaml
from sandboxctl.install.manifests import Install
from tests.support import (
    BIN,
    assert_one_line,
    claim,
    in_seconds,
    members,
    pod_of,
    pool,
    ready,
    ready_pool,
    run,
    sandbox,
    template,
    until_message,
    volume,
)


def target(env):
    return f"--kubeconfig={env.cluster.kubeconfig}", "-n", env.namespace


async def ctl(env, *arguments):
    ran = await run("sandboxctl", *arguments, *target(env))
    assert (ran.code, ran.err) == (0, "")
    return ran.out


async def test_a_claims_life(sandboxes):
    env = sandboxes
    [member] = await env.owned_by(await ready_pool(env), Sandbox)
    said = await ctl(
        env, "claim", "pool", "--name=mine", "--ttl=1h", "--pod-label=sandbox.users.io/a=b"
    )
    assert said == f"claim/mine is ready with sandbox/{member.name}\n"
    before = (await env.find(SandboxClaim, "mine")).spec.lifecycle
    assert before.shutdown_policy == "Delete"

    assert (
        await ctl(env, "suspend", "mine", "--discard-files") == f"sandbox/{member.name} suspended\n"
    )
    assert await env.find(Pod, member.name) is None
    assert "sandboxctl resume" in await ctl(env, "explain", "mine")
    resumed = json.loads(await ctl(env, "resume", f"sandbox/{member.name}", "-o", "json"))
    assert resumed["status"]["podIPs"]

    await ctl(env, "extend", "claim/mine", "30m")
    after = (await env.find(SandboxClaim, "mine")).spec.lifecycle
    assert (after.shutdown_time - before.shutdown_time).total_seconds() == pytest.approx(
        1800, abs=1
    )
    assert (await ctl(env, "explain", "mine")).endswith("Nothing is wrong.\n")

    assert await ctl(env, "release", "mine") == "claim/mine released\n"
    await env.until_gone(member)


async def test_status(sandboxes):
    env = sandboxes
    assert "No pools, claims or sandboxes" in await ctl(env, "status")
    await ready_pool(env, 0)
    await ready(env, claim())
    await env.until(
        await env.create(sandbox(shutdown_time=in_seconds(-1))), lambda b: b.status.conditions
    )
    ran = await run("sandboxctl", *target(env), "--context=agent-sandbox", "status")
    rows = [line.split()[:3] for line in ran.out.splitlines()]
    assert rows == [
        ["POOL", "READY", "TEMPLATE"],
        ["pool", "0/0", "tpl"],
        [],
        ["CLAIM", "STATE", "POOL"],
        ["claim", "Ready", "pool"],
        [],
        ["SANDBOX", "STATE", "OWNER"],
        ["box", "SandboxExpired", "-"],
        ["claim", "Ready", "claim/claim"],
    ]
    assert env.namespace in await ctl(env, "status", "-A")
    listed = yaml.safe_load(await ctl(env, "status", "-o", "yaml"))
    assert [item["kind"] for item in listed["items"]] == [
        "SandboxWarmPool",
        "SandboxClaim",
        "Sandbox",
        "Sandbox",
    ]


@pytest.mark.parametrize(("setting", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
async def test_no_color(sandboxes, setting, coloured):
    await ready(sandboxes, sandbox())
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", **setting}
    ran = await run("sandboxctl", "status", *target(sandboxes), env=terminal)
    assert ("\x1b[32m" in ran.out) is coloured


async def test_status_watch_follows_changes(sandboxes):
    env = sandboxes
    process = await asyncio.create_subprocess_exec(
        BIN / "sandboxctl", "status", "-w", *target(env), stdout=PIPE
    )
    try:
        await process.stdout.readuntil(b"No pools")
        await env.create(sandbox())
        assert b"box" in await process.stdout.readuntil(b"Ready")
    finally:
        process.kill()
        await process.wait()


async def advice(env, name):
    diagnosis = json.loads(await ctl(env, "explain", name, "-o", "json"))
    assert not diagnosis["healthy"]
    return diagnosis["advice"], [link["object"] for link in diagnosis["chain"]]


async def test_explain_follows_the_chain_to_the_cause(env):
    stuck = await env.create(claim())
    assert "controller is running" in (await advice(env, "claim"))[0]
    await env.start_sandbox_controllers()
    await env.settled()
    assert (await advice(env, "claim"))[0].startswith("Create pool/pool")
    await env.create(pool(replicas=0))
    await env.settled()
    assert (await advice(env, "claim"))[0].startswith("Create template/tpl")

    tpl = await env.create(
        template(network_policy=NetworkRules(egress=({"to": [{"ipBlock": {"cidr": "x"}}]},)))
    )
    await env.settled()
    assert (await advice(env, "claim"))[0].startswith("Fix the template. InvalidNetworkPolicy")

    async with env.node.hold():
        await env.patch(tpl, {"spec": {"networkPolicy": None}})
        await env.node.stall(await pod_of(env, stuck), "ImagePullBackOff", "\x1b[2Jnot found")
        await until_message(env, stuck, "ImagePullBackOff")
        text, chain = await advice(env, "claim")
        assert text.startswith("Correct the image's name")
        assert text.endswith("release it and claim again.")
        assert chain == ["claim/claim", "pool/pool", "template/tpl", "sandbox/claim", "pod/claim"]
        assert "\x1b" not in await ctl(env, "explain", "claim")

        short = await env.create(pool("short"))
        await env.node.refuse(await pod_of(env, (await members(env, short, len))[0]))
        assert (await advice(env, "pool/short"))[0].startswith("No node fits")
        assert "Unschedulable" in await ctl(env, "status")


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["claim", "absent"], 1, "there is no pool 'absent'"),
        (["claim", "pool", "--env", "A=b"], 1, "EnvVarsInjectionRejected"),
        (["claim", "pool", "--name", "Not A Name"], 1, "RFC 1123"),
        (["claim", "pool", "--ttl", "soon"], 2, "expected a duration"),
        (["release", "../pods"], 2, "is not a claim"),
        (["extend", "box", "1h"], 1, "has no shutdownTime"),
        (["status", "--context", "absent"], 1, "absent"),
        (["uninstall", "--namespaced", "--delete-sandboxes"], 2, "add --yes"),
    ],
)
async def test_a_mistake_is_one_line(sandboxes, arguments, code, text):
    await ready_pool(sandboxes, 0)
    await sandboxes.create(sandbox())
    assert_one_line(await run("sandboxctl", *arguments, *target(sandboxes)), code, text)
    assert await sandboxes.list(SandboxClaim) == []


async def test_completion_offers_names_from_the_cluster(env):
    await env.create(pool("python"))
    words = ["sandboxctl", *target(env), "claim", "py"]
    request = {
        "_SANDBOXCTL_COMPLETE": "bash_complete",
        "COMP_WORDS": " ".join(words),
        "COMP_CWORD": str(len(words) - 1),
    }
    assert (await run("sandboxctl", env={**os.environ, **request})).out == "plain,python\n"
    assert "_SANDBOXCTL_COMPLETE" in (await run("sandboxctl", "completion", "zsh")).out


async def test_uninstall_removes_our_router_but_not_anothers_of_the_same_name(env):
    objects = Install(env.namespace, namespaced=True, router_auth="tokenreview").router()
    [service] = (each for each in objects if each["kind"] == "Service")
    service["metadata"]["labels"] = {"app": "sandbox-router"}
    await env.apply(to_yaml(each for each in objects if each["kind"] != "Deployment"))
    said = await ctl(env, "uninstall", "--namespaced")
    assert f"deleted clusterrolebinding/sandbox-router-reviews-{env.namespace}\n" in said
    assert "deleted role/sandbox-router\n" in said
    assert "service/sandbox-router-svc" in await env.cluster.kubectl(
        "get", "services", "-n", env.namespace, "-o", "name"
    )


async def test_uninstall_keeps_sandboxes_confined_and_deletes_them_only_when_told(env):
    manager = await env.start_sandbox_controllers()
    await env.apply(to_yaml(Install(env.namespace, namespaced=True).rbac()))
    await ready_pool(env, 1, template(volume_claim_templates=(volume(),)))
    await ready(env, claim())
    await env.settled()
    assert_one_line(
        await run("sandboxctl", "uninstall", "--namespaced", "--finalizers-only", *target(env)),
        1,
        "still running",
    )
    await env.settled()
    await env.stop(manager)
    [policy] = await env.list(NetworkPolicy)
    await env.delete(await env.find(SandboxTemplate, "tpl"))
    await env.until(policy, lambda p: p.deleting)
    kept = [await env.list(kind) for kind in (Sandbox, Pod, PersistentVolumeClaim)]

    assert "deleted role/agent-sandbox-controller\n" in await ctl(env, "uninstall", "--namespaced")
    assert [await env.list(kind) for kind in (Sandbox, Pod, PersistentVolumeClaim)] == kept
    [stand_in] = await env.list(NetworkPolicy)
    assert (stand_in.spec, stand_in.metadata.finalizers) == (policy.spec, ())

    unreadable = {"spec": {"lifecycle": {"shutdownTime": "0000-01-01T00:00:00Z"}}}
    await env.cluster.kubectl(
        "patch",
        "sandboxclaim/claim",
        "-n",
        env.namespace,
        "--type=merge",
        "-p",
        json.dumps(unreadable),
    )
    assert "deleted 2 sandboxes" in await ctl(
        env, "uninstall", "--namespaced", "--delete-sandboxes", "--yes"
    )
    for kind in (SandboxClaim, Sandbox, Pod, PersistentVolumeClaim, NetworkPolicy):
        assert await env.list(kind) == []


async def test_uninstall_revives_no_outdated_successor(env):
    manager = await env.start_sandbox_controllers()
    await ready_pool(env)
    await env.stop(manager)
    [original] = await env.list(NetworkPolicy)
    metadata = ObjectMeta(name=f"{original.name}-kept", finalizers=original.metadata.finalizers)
    looser = unpack(original.spec) | {"egress": [{}]}
    await env.delete(await env.create(NetworkPolicy(metadata=metadata, spec=looser)))

    await ctl(env, "uninstall", "--namespaced", "--finalizers-only")
    assert [each.spec for each in await env.list(NetworkPolicy)] == [original.spec]


async def test_the_doctor_names_what_an_install_lacks(env):
    async def checks():
        flags = ("--no-canaries", f"--install-namespace={env.namespace}", "-o", "json")
        ran = await run("sandboxctl", "doctor", f"--kubeconfig={env.cluster.kubeconfig}", *flags)
        assert ran.code == 1
        return {
            check["check"]: (check["verdict"], check["detail"])
            for check in json.loads(ran.out)["checks"]
        }

    found = await checks()
    assert [found[name][0] for name in ("CRDs", "Controller", "Router")] == ["ok", "failed", "note"]
    install = Install(env.namespace, namespaced=True)
    deployment = merge(install.workload()[0], {"spec": {"replicas": 0}})
    for manifest in (*install.rbac(), deployment):
        if not manifest["metadata"]["name"].endswith("-policies"):
            await apply(env.client, manifest)
    found = await checks()
    assert found["Controller"] == ("failed", "no replica is ready")
    assert "create sandboxpolicies (sandbox.k8s.io)" in found["Controller's RBAC"][1]
