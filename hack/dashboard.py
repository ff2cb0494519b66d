"""The Grafana dashboard."""

from api.model import Json

_RATE = "[$__rate_interval]"
_OURS = '{controller=~"sandbox.*|networkpolicy|hibernation"}'
_OF_US = "and on (instance) agent_sandbox_build_info"
_CLAIM_LATENCY = "agent_sandbox_claim_controller_startup_latency_ms"
_PANEL_WIDTH, _PANEL_HEIGHT, _PANELS_IN_A_ROW = 8, 8, 3


def _quantile(percent: int, histogram: str, by: str) -> str:
    buckets = f"rate({histogram}_bucket{_RATE})"
    return f"histogram_quantile({percent / 100}, sum by (le, {by}) ({buckets}))"


def _p90_by_template(verb: str) -> str:
    return _quantile(90, f"agent_sandbox_{verb}_latency_ms", "sandbox_template")


# By title and unit, the queries by legend.
_PANELS = {
    ("Claims", "ops"): {
        "{{launch_type}}": f"sum by (launch_type) (rate(agent_sandbox_claim_creation_total{_RATE}))"
    },
    ("Claim to Ready", "ms"): {
        "{{launch_type}} p50": _quantile(50, _CLAIM_LATENCY, "launch_type"),
        "{{launch_type}} p99": _quantile(99, _CLAIM_LATENCY, "launch_type"),
    },
    ("Pools", "short"): {
        "{{warmpool_name}} ready": 'sum by (warmpool_name) (agent_sandbox_warmpool_size{sandbox_status="ready"})',
        "{{warmpool_name}} desired": "sum by (warmpool_name) (agent_sandbox_warmpool_desired)",
    },
    ("Sandboxes", "short"): {
        "{{owned_by}} {{operating_mode}}, ready {{ready_condition}}": "sum by (owned_by, operating_mode, ready_condition) (agent_sandboxes)"
    },
    ("Sandbox start, p90", "ms"): {"{{sandbox_template}}": _p90_by_template("creation")},
    ("Hibernation", "short"): {
        "{{state}}": "sum by (state) (agent_sandbox_hibernation_states)",
        "pod-hours saved": "sum(increase(agent_sandbox_pod_seconds_saved_total[$__range])) / 3600",
    },
    ("Wake, p90", "s"): {
        "from {{state}}": _quantile(90, "agent_sandbox_wake_duration_seconds", "state")
    },
    ("Suspend and resume, p90", "ms"): {
        "suspend {{sandbox_template}}": _p90_by_template("suspend"),
        "resume {{sandbox_template}}": _p90_by_template("resume"),
    },
    ("Reconciles", "ops"): {
        "{{controller}} {{result}}": f"sum by (controller, result) (rate(controller_runtime_reconcile_total{_OURS}{_RATE}))"
    },
    ("Leader's queues", "short"): {
        "{{name}}": f"workqueue_depth{_OURS} and on (instance) leader_election_master_status == 1"
    },
    ("Event loop lag, p99", "s"): {
        "{{instance}}": _quantile(99, "event_loop_lag_seconds", "instance")
    },
    ("API requests", "reqps"): {
        "{{method}} {{code}}": f"sum by (method, code) (rate(rest_client_requests_total{_RATE}) {_OF_US})"
    },
    ("Memory", "bytes"): {"{{instance}}": f"process_resident_memory_bytes {_OF_US}"},
    ("CPU", "percentunit"): {"{{instance}}": f"rate(process_cpu_seconds_total{_RATE}) {_OF_US}"},
}


def dashboard() -> Json:
    source = {
        "name": "datasource",
        "label": "Data source",
        "type": "datasource",
        "query": "prometheus",
    }
    return {
        "uid": "agent-sandbox-py",
        "title": "Agent sandboxes",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": [source]},
        "panels": [_panel(number, *panel) for number, panel in enumerate(_PANELS)],
    }


def _panel(number: int, title: str, unit: str) -> Json:
    row, column = divmod(number, _PANELS_IN_A_ROW)
    return {
        "id": number + 1,
        "type": "timeseries",
        "title": title,
        "datasource": {"type": "prometheus", "uid": "${datasource}"},
        "gridPos": {
            "x": column * _PANEL_WIDTH,
            "y": row * _PANEL_HEIGHT,
            "w": _PANEL_WIDTH,
            "h": _PANEL_HEIGHT,
        },
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": [
            {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
            for index, (legend, query) in enumerate(_PANELS[title, unit].items())
        ],
    }
