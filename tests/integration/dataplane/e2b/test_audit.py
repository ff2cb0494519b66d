"""Who ran what, and what each sandbox has used."""

import gzip
import json

import aiohttp
from k8s_agent_sandbox.commands._process_stubs import process_pb2, process_pb2_grpc
from structlog.testing import capture_logs

from api import Key
from dataplane.router.kubelets import Reading, readings_in
from sandboxctl.commands.top import usage_in
from tests.support.e2b import team_in
from tests.support.sandboxd import channel_to, shell


async def test_each_command_and_transfer_is_recorded_with_its_caller(env):
    with capture_logs() as logs:
        async with team_in(env) as team:
            router = team.api = await team.add_replica()
            box = await team.create(envs={"A": "hidden-1"})
            name = (await team.claim_of(box)).status.sandbox.name
            forgery = json.dumps({"msg": "audit", "action": "forged"})
            await box.commands.run(f"echo '{forgery}'", envs={"B": "hidden-2"})
            mail = 'Content-Disposition: attachment; filename="hidden-3"\r\n\r\n' * 5000
            await box.files.write_files([{"path": p, "data": mail} for p in ("a", "b c")])
            await box.files.read("a")
            await box.files.exists("a")
            await box.run_code("6 * 7")

            long = {"command": f": {'x' * 5000}"}
            await router.send("POST", "//execute/", data=json.dumps(long), name=name, port=8888)
            packed = gzip.compress(b'{"command": ["true", "a b"]}')
            await router.send(
                "POST", "/v1/jobs", data=packed, name=name, port=8080, content_encoding="gzip"
            )
            (form := aiohttp.FormData()).add_field("file", b"hidden-4", filename="up")
            await router.send("POST", "/upload", data=form, name=name, port=8888)
            await router.send("DELETE", "/v1/files/up", name=name, port=8080)
            # The sandbox never gets this encoding, so it must not blind the log.
            hop = {"content_encoding": "gzip", "connection": "content-encoding"}
            await router.send(
                "POST", "/execute", data='{"command": ": b"}', name=name, port=8888, **hop
            )
            unread = await router.send("POST", "/execute", data="{", name=name, port=8888)
            assert unread.status == 400
            async with channel_to(router.port) as channel:
                request = process_pb2.ExecuteRequest(config=shell("echo $A"))
                where = tuple(router.headers(name, 9090).items())
                ran = await process_pb2_grpc.ProcessServiceStub(channel).Execute(
                    request, metadata=where
                )
            assert ran.stdout == b"hidden-1\n"
            metrics = await router.metrics()
            await box.kill()

    records = [each for each in logs if each["event"] == "audit"]
    assert {(each["namespace"], each["claim"]) for each in records} == {
        (env.namespace, box.sandbox_id)
    }
    key, forwarder = f"key:{env.namespace}/main", "port-forward"
    assert [(r["user"], r["action"], r.get("text") or r.get("paths")) for r in records] == [
        (key, "create", None),
        (key, "command", f"/bin/bash -l -c 'echo '\"'\"'{forgery}'\"'\"''"),
        (key, "upload", ["a", "b c"]),
        (key, "download", ["a"]),
        (key, "cell", "6 * 7"),
        (forwarder, "command", long["command"][:4096]),
        (forwarder, "command", "true 'a b'"),
        (forwarder, "upload", ["up"]),
        (forwarder, "change", ["up"]),
        (forwarder, "command", ": b"),
        (forwarder, "command", None),
        (forwarder, "command", "/bin/sh -c 'echo $A'"),
        (key, "kill", None),
    ]
    assert (records[3]["bytes"], records[5]["length"]) == (len(mail), 5002)
    assert "hidden" not in str(logs)
    assert team.key not in str(logs)
    assert f'audit_records_total{{action="command",namespace="{env.namespace}"}} 6' in metrics

    [(who, used)] = usage_in(metrics, env.namespace).items()
    [last] = [each for each in logs if each["event"] == "usage"]
    assert (
        who
        == (env.namespace, name, box.sandbox_id)
        == tuple(last[f] for f in ("namespace", "sandbox", "claim"))
    )
    assert 0 < used["seconds"] < last["seconds"] + 0.001


def test_a_kubelets_figures_are_read_for_whole_pods():
    text = """\
# TYPE pod_cpu_usage_seconds_total counter
container_cpu_usage_seconds_total{container="c",namespace="n",pod="p"} 9 1700000000000
pod_cpu_usage_seconds_total{namespace="n",pod="p"} 1.5 1700000000500
pod_cpu_usage_seconds_total{namespace="n",pod="new"} 0.1 1700000000500
pod_memory_working_set_bytes{namespace="n",pod="p"} 2.5e+07 1700000000500
"""
    assert readings_in(text) == {Key("n", "p"): Reading(1700000000.5, 1.5, 25_000_000)}
