"""Metrics, the alert rules and dashboard that use them, and traces."""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from api.sandboxes import names
from envtest import commands
from envtest.programs.debian import system_programs
from tests.support import (
    ROOT,
    claim,
    http_get,
    in_seconds,
    pod_of,
    pool,
    ready,
    sandbox,
    sandbox_of,
    template,
    until_reason,
)
from tests.support.hibernation import finish, request_wake, sleeper, until_state

MONITORING = ROOT / "config/monitoring"
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


def queries():
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel["targets"]]
    spans = re.compile(r"\$__(rate_interval|range)\b")  # Grafana fills these in
    return [spans.sub("1m", entry["expr"]) for entry in (*rules, *targets)]


async def scrape(running):
    _, text = await http_get(running.metrics)
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


async def live_a_life(env):
    await env.create(template())
    await env.until(await env.create(pool()), lambda p: p.status.ready_replicas)
    await env.create(pool("empty", replicas=0))
    stamps = {
        names.CLIENT_REQUESTED_AT: in_seconds(-1).isoformat(),
        names.WEBHOOK_OBSERVED_AT: "soon",
    }
    warm = await ready(
        env, claim("warm", meta={"annotations": stamps, "labels": {names.CREATED_BY: "go-client"}})
    )
    cold = await sandbox_of(env, await ready(env, claim("cold", "empty")))
    box = await env.patch(await sandbox_of(env, warm), {"spec": {"operatingMode": "Suspended"}})
    await env.until(box, lambda b: b.status.holds("Suspended"))
    await until_reason(env, warm, "SandboxSuspended")
    await env.patch(box, {"spec": {"operatingMode": "Running"}})
    await env.until(warm, lambda c: c.ready)
    await env.node.fail(await pod_of(env, cold))
    await until_reason(env, cold, "PodFailed")
    await until_reason(
        env, await env.create(sandbox("late", shutdown_time=in_seconds(-1))), "SandboxExpired"
    )
    await ready(env, sandbox("last"))


async def sleep_and_wake(env):
    box = await sleeper(env, "1s", "1s")
    await finish(env, "save", reason="StorageRefused", message="no", untouched=True)
    await env.until_event(box, "StorageRefused")
    await request_wake(env, box)
    await until_state(env, box, "Running")


async def test_the_leader_exports_what_happened_and_what_the_monitoring_files_ask_for(env, launch):
    election = ("--leader-elect", f"--leader-election-namespace={env.namespace}")
    leader = await launch(*election)
    standby = await launch(*election)
    await live_a_life(env)
    samples = await env.eventually(
        lambda: scrape(leader), lambda s: total(s, "agent_sandboxes", ready_condition="true") == 3
    )

    def count(name, **labels):
        return total(samples, f"agent_sandbox{name}", **labels)

    assert (
        count(
            "_claim_creation_total",
            launch_type="warm",
            pod_condition="ready",
            warmpool_name="pool",
            created_by="go-client",
        )
        == 1
    )
    assert (
        count(
            "_claim_creation_total",
            launch_type="cold",
            pod_condition="not_ready",
            sandbox_template="tpl",
        )
        == 1
    )
    assert count("_claim_controller_startup_latency_ms_count") == 2
    assert count("_client_claim_startup_latency_ms_sum") > 1000
    assert count("_claim_startup_latency_ms_count") == 0
    assert count("_creation_latency_ms_count") == 4
    assert (
        count("_suspend_total", result="success", owned_by="SandboxClaim")
        == count("_resume_latency_ms_count")
        == 1
    )
    assert (
        count("_finished_total", reason="PodFailed")
        == count("_expired_total", shutdown_policy="Retain")
        == 1
    )
    assert (
        count(
            "es",
            expired="true",
            owned_by="None",
            sandbox_template="unknown",
            operating_mode="Running",
        )
        == 1
    )
    assert count("_warmpool_size", warmpool_name="pool", sandbox_status="ready") == 1
    assert total(samples, "leader_election_master_status") == 1

    await sleep_and_wake(env)
    samples = await env.eventually(
        lambda: scrape(leader), lambda s: total(s, "agent_sandbox_wake_duration_seconds_count")
    )
    assert count("_wake_duration_seconds_count", state="Suspended") == 1
    assert count("_archive_failures_total", verb="save", reason="StorageRefused") == 1
    assert count("_hibernation_states", state="Running") == count("_hibernation_states") == 1
    assert 0 < count("_pod_seconds_saved_total") < env.timeout

    idle = await scrape(standby)
    assert total(idle, "agent_sandbox_hibernation_states") == 0
    assert total(idle, "agent_sandbox_pod_seconds_saved_total") == 0
    assert total(idle, "agent_sandboxes") == total(idle, "agent_sandbox_claim_creation_total") == 0

    exported = {word for sample in samples for word in (sample.name, *sample.labels)}
    for query in queries():
        bare = re.sub(r'"[^"]*"|\[\w+\]|\w+\(', " ", query)
        assert (
            set(re.findall(r"[a-z_]{2,}", bare))
            - {"sum", "by", "and", "on", "ignoring", "instance"}
            <= exported
        )


async def test_promtool_accepts_every_query_and_the_alerts_fire(tmp_path):
    promtool = (await system_programs({"prometheus": ("promtool",)}))["promtool"]
    recorded = [{"record": f"query:{n}", "expr": query} for n, query in enumerate(queries())]
    (tmp_path / "all.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "all", "rules": recorded}]})
    )
    checked = await commands.run(
        promtool, "check", "rules", MONITORING / "alerts.yaml", tmp_path / "all.yaml"
    )
    assert checked.count("SUCCESS") == 2

    series = {
        'leader_election_master_status{name="a3317529.agent-sandbox.x-k8s.io"}': "1+0x15 0+0x15",
        'agent_sandbox_warmpool_size{warmpool_name="p",sandbox_status="ready"}': "0+0x30",
        'agent_sandbox_warmpool_desired{warmpool_name="p"}': "0+0x15 2+0x15",
    }
    firing = 'count(ALERTS{alertstate="firing"}) or vector(0)'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": firing, "eval_time": at, "exp_samples": [{"labels": "{}", "value": alerts}]}
            for at, alerts in (("14m", 0), ("30m", 2))
        ],
    }
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]})
    )
    assert "SUCCESS" in await commands.run(promtool, "test", "rules", tmp_path / "test.yaml")


@pytest.fixture
def collector():
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def __init__(self):
            self.spans, self.services = [], set()

        def Export(self, request, context):
            for batch in request.resource_spans:
                self.services |= {
                    a.value.string_value
                    for a in batch.resource.attributes
                    if a.key == "service.name"
                }
                self.spans += [span for scope in batch.scope_spans for span in scope.spans]
            return trace_service_pb2.ExportTraceServiceResponse()

    server, servicer = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(servicer, server)
    servicer.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(0)


async def test_spans_continue_the_clients_trace(env, launch, collector):
    environment = {**os.environ, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint}
    running = await launch("--enable-tracing", environment=environment)
    await env.create(template())
    await env.create(pool(replicas=0))
    context = {
        names.TRACE_CONTEXT: json.dumps({"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"})
    }
    box = await sandbox_of(env, await ready(env, claim(meta={"annotations": context})))
    assert names.TRACE_CONTEXT not in (await pod_of(env, box)).annotations
    assert "traceparent" in (await ready(env, sandbox())).annotations[names.TRACE_CONTEXT]
    await ready(env, sandbox("garbled", meta={"annotations": {names.TRACE_CONTEXT: "[1"}}))
    await env.until(
        await env.create(claim("plain")), lambda c: names.TRACE_CONTEXT in c.annotations
    )
    running.process.terminate()
    assert await asyncio.wait_for(running.process.wait(), 30) == 0

    in_trace = {span.name for span in collector.spans if span.trace_id.hex() == TRACE_ID}
    assert in_trace == {
        "ReconcileSandboxClaim",
        "ReconcileSandbox",
        "reconcilePVCs",
        "reconcilePod",
    }
    assert "ReconcileSandboxTemplate" in {span.name for span in collector.spans}
    assert collector.services == {"agent-sandbox-controller"}


async def test_series_go_some_time_after_their_pool_and_template(env):
    manager = await env.start_sandbox_controllers()
    sources = {}
    for name in ("stays", "goes"):
        sources[name] = [
            await env.create(o) for o in (template(name), pool(name, name, replicas=0))
        ]
        await ready(env, claim(name, name))
    for source in sources["goes"]:
        await env.delete(source)
    await env.settled()

    def templates_after_a_sweep():
        manager.metrics.retirement.sweep()
        families = (f for f in manager.metrics.registry.collect() if f.type != "gauge")
        return {s.labels.get("sandbox_template") for f in families for s in f.samples} - {None}

    assert [templates_after_a_sweep() for _ in range(3)] == [
        {"stays", "goes"},
        {"stays", "goes"},
        {"stays"},
    ]
