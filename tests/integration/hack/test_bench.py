"""The benchmarks run and count correctly, at a size that proves nothing about speed."""

import json
import sys

import pytest

from hack.bench import __main__ as bench
from hack.bench import churn, claims, framework, scale
from hack.bench.results import methods


def test_the_manual_has_the_method_of_every_part():
    assert methods(bench.PARTS).count("\n\n") == len(bench.PARTS) - 1


@pytest.mark.slow
def test_the_benchmarks_report_a_table_json_and_a_plot(monkeypatch, tmp_path, capsys):
    sizes = {
        "BURST": 12,
        "SERIAL": 3,
        "_STREAM_SECONDS": 0.2,
        "_REST_SECONDS": 0.5,
        "_DRAINING_CLAIMS": 20,
        "_DRAINED_POOL": 3,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(claims, name, size)
    for name, size in {"FEW": 50, "MANY": 100, "MOST": 60, "_CLAIMS": 3}.items():
        monkeypatch.setattr(scale, name, size)
    monkeypatch.setattr(framework, "OBJECTS", 20)
    monkeypatch.setattr(churn, "CLAIMS", 10)
    (trace := tmp_path / "trace").write_text("2026-01-01T00:00:01Z\n2026-01-01T00:00:00Z\n")
    parts = ["serial", "burst", "drained", "sustained", *bench._ON_A_CLUSTER_OF_ITS_OWN]
    monkeypatch.setattr(
        sys,
        "argv",
        ["bench", "--runs=1", f"--output={tmp_path}", f"--trace={trace}", "--only", *parts],
    )

    assert bench.main() == 0

    figures = json.loads((tmp_path / "results.json").read_text())["figures"]
    assert figures["Burst: writes per claim"]["runs"][0] >= 9
    assert figures["Burst: reads"]["runs"] == [0]
    assert figures["Restart: writes"]["runs"] == [0]  # so the copies in etcd are settled
    assert figures["20 objects, ours: writes per object"]["runs"] == [2]
    assert figures["20 objects, kopf: writes per object"]["runs"][0] >= 3
    assert figures["Trace, fixed at 5: warm starts"]["runs"] == [100]
    table = capsys.readouterr().out
    assert [name for name in figures if f"| {name} |" not in table] == []
    assert all(f"\n{part}: " in table for part in parts)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
