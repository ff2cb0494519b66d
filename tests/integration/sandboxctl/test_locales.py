"""Our programs read and write UTF-8 under any locale."""

import os

import pytest
import yaml

from tests.support import BIN, pod_of, run, sandbox, until_message

ASCII = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

OLD_SANDBOX = """\
apiVersion: agents.x-k8s.io/v1alpha1
kind: Sandbox
metadata: {name: box, annotations: {owner: Zoë}}
spec: {replicas: %s}
"""


@pytest.fixture
def kubeconfig(env, tmp_path):
    config = yaml.safe_load(env.cluster.kubeconfig.read_bytes())
    config["current-context"] = config["contexts"][0]["name"] = "Zoë"
    (path := tmp_path / "zoë").write_bytes(yaml.safe_dump(config, allow_unicode=True).encode())
    return path


async def test_convert_keeps_the_text_and_names_the_file(tmp_path):
    (path := tmp_path / "zoë.yaml").write_bytes((OLD_SANDBOX % 1).encode())
    assert "owner: Zoë" in (await run(BIN / "sandboxctl", "convert", path, env=ASCII)).out
    path.write_bytes((OLD_SANDBOX % 2).encode())
    assert "zoë.yaml:4" in (await run(BIN / "sandboxctl", "convert", path, env=ASCII)).err


async def test_sandboxctl_reads_a_kubeconfig_and_its_arguments(env, kubeconfig):
    where = (f"--kubeconfig={kubeconfig}", "--context=Zoë", "-n", env.namespace)
    ran = await run(BIN / "sandboxctl", "status", *where, env=ASCII)
    assert (ran.code, ran.err) == (0, "")


@pytest.mark.parametrize(
    ("setting", "shown"),
    [(ASCII, "Zoë"), ({**os.environ, "PYTHONIOENCODING": "ascii"}, r"Zo\xeb")],
    ids=["locale", "PYTHONIOENCODING"],
)
async def test_explain_prints_what_a_pod_says(sandboxes, setting, shown):
    env = sandboxes
    async with env.node.hold():
        box = await env.create(sandbox())
        await env.node.stall(await pod_of(env, box), "ErrImagePull", "ask Zoë")
        await until_message(env, box, "Zoë")
        where = (f"--kubeconfig={env.cluster.kubeconfig}", "-n", env.namespace)
        ran = await run(BIN / "sandboxctl", "explain", "box", *where, env=setting)
    assert (ran.err, shown in ran.out) == ("", True)


@pytest.mark.parametrize(
    "program", ["agent-sandbox-controller", "sandbox-router", "sandbox-egress"]
)
async def test_a_server_names_a_file_as_it_was_given(tmp_path, program):
    off = ("--metrics-bind-address=0", "--health-probe-bind-address=0")
    alone = {
        "agent-sandbox-controller": ["--leader-elect=false"],
        "sandbox-egress": ["--home-namespace=a"],
    }.get(program, [])
    (path := tmp_path / "zoë").write_bytes("# Zoë's\nclusters: []\n".encode())
    ran = await run(program, f"--kubeconfig={path}", *off, *alone, env=ASCII)
    assert "zoë: it sets no current-context" in ran.err
