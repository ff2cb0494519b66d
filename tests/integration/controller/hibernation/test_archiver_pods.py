"""Where an archiver pod runs, and as whom."""

import pytest

from api import (
    Pod,
    PodMetadata,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxTemplate,
    SetupError,
    ShortSandbox,
)
from api.client.apply import apply
from api.sandboxes.hibernation import ARCHIVER_ACCOUNT, Archive, record_of
from sandboxctl.archives.restore import Restore
from sandboxctl.connection import Session
from tests.support import (
    claim,
    pod_template,
    policy,
    sandbox,
    says,
    short_form,
    template,
    until_reason,
    whole,
)
from tests.support.hibernation import (
    SNAPSHOT,
    archived,
    archiver,
    finish,
    gone_idle,
    request_wake,
    until_record,
)

THEIRS = {"reason": "FilesUnreadable", "message": "they are 7's", "user": 7, "groups": [7, 8]}


async def test_a_restore_runs_where_the_sandboxs_runtime_class_does(sandboxes):
    env = sandboxes
    taint = {"key": "gvisor", "operator": "Exists", "effect": "NoSchedule"}
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": env.namespace},
        "handler": "runsc",
        "scheduling": {"nodeSelector": {"runtime": "gvisor"}, "tolerations": [taint]},
    }
    await apply(env.client, runtime)
    written = pod_template(runtimeClassName=env.namespace, nodeSelector={"zone": "a"})
    box = await archived(env, spec={"pod_template": written})
    await request_wake(env, box)
    restoring = (await whole(env, await archiver(env, "restore")))["spec"]
    await finish(env, "restore")
    own = (await whole(env, await env.until_exists(Pod, "box")))["spec"]

    assert restoring["nodeSelector"] == own["nodeSelector"] == {"runtime": "gvisor", "zone": "a"}
    assert sorted(map(str, restoring["tolerations"])) == sorted(map(str, own["tolerations"]))
    assert taint in restoring["tolerations"]
    assert "runtimeClassName" not in restoring


async def test_a_job_runs_once_more_as_the_user_whose_files_it_found(sandboxes):
    env = sandboxes
    box = await gone_idle(env, "1m", "1m")
    first = await archiver(env, "save")
    await finish(env, "save", **THEIRS, untouched=True)
    await env.until_gone(first)
    spec = (await whole(env, await archiver(env, "save")))["spec"]
    assert record_of(await env.get(box)).failure is None
    identity = {"runAsNonRoot": True, "runAsUser": 7, "supplementalGroups": [7, 8]}
    assert identity.items() <= spec["securityContext"].items()
    assert "add" not in spec["containers"][0]["securityContext"]["capabilities"]

    await finish(env, "save", **THEIRS | {"user": 9}, untouched=True)
    assert (await until_record(env, box, lambda r: r.failure)).failure.reason == "FilesUnreadable"


async def test_no_sandbox_gets_the_archivers_account(sandboxes):
    written = pod_template(serviceAccountName=ARCHIVER_ACCOUNT)
    box = await sandboxes.create(sandbox(pod_template=written))
    assert ARCHIVER_ACCOUNT in says(await until_reason(sandboxes, box, "InvalidConfiguration"))[2]
    assert await sandboxes.list(Pod) == []


async def test_a_restored_copy_is_not_left_for_a_gitops_tool_to_prune(sandboxes):
    env = sandboxes
    marks = {
        "labels": {
            "app.kubernetes.io/instance": "agents",
            "kustomize.toolkit.fluxcd.io/name": "agents",
            "team": "red",
        },
        "annotations": {
            "argocd.argoproj.io/tracking-id": "agents",
            "meta.helm.sh/release-name": "a",
        },
    }

    def tracked(*objects):
        return [obj.replace(metadata=obj.metadata.replace(**marks)) for obj in objects]

    restore = Restore(
        Session(env.client, env.namespace), Archive(id="a/1", snapshot=SNAPSHOT), {}, print
    )
    await restore.create(tracked(policy(), template(), claim(), sandbox()), "twin")
    await restore.create(tracked(short_form()), "short")
    made = [(SandboxPolicy, "tight"), (SandboxTemplate, "tpl"), (SandboxClaim, "twin")]
    for kind, name in (*made, (Sandbox, "twin"), (ShortSandbox, "short")):
        found = await env.find(kind, name)
        assert marks["labels"].keys() & found.labels.keys() == {"team"}
        assert not marks["annotations"].keys() & found.annotations.keys()


async def test_a_restore_that_is_undone_says_why_first(sandboxes, monkeypatch):
    env, archive = sandboxes, Archive(id="a/1", snapshot=SNAPSHOT)
    monkeypatch.setattr("sandboxctl.archives.restore._EXPANSION_SECONDS", 3)
    refused = short_form(additional_pod_metadata=PodMetadata(labels={"example.com/team": "red"}))
    with pytest.raises(SetupError, match=r"InvalidMetadata.*example\.com/team"):
        await Restore(Session(env.client, env.namespace), archive, {}, print).create(
            [refused], "twin"
        )
    assert await env.list(ShortSandbox) == []
