"""The benchmarks run and count correctly, at a size that proves nothing about speed."""

import json
import sys

import pytest

from hack.bench import __main__ as bench
from hack.bench import claims, framework, scale


@pytest.mark.slow
def test_the_benchmarks_report_a_table_json_and_a_plot(monkeypatch, tmp_path, capsys):
    sizes = {"BURST": 12, "SERIAL": 3, "_STREAM_SECONDS": 0.2, "_REST_SECONDS": 0.5}
    for name, size in sizes.items():
        monkeypatch.setattr(claims, name, size)
    for name, size in {"FEW": 50, "MANY": 100, "_CLAIMS": 3}.items():
        monkeypatch.setattr(scale, name, size)
    monkeypatch.setattr(framework, "OBJECTS", 20)
    parts = ["serial", "burst", "sustained", "scale", "framework"]
    monkeypatch.setattr(
        sys, "argv", ["bench", "--runs=1", f"--output={tmp_path}", "--only", *parts]
    )

    assert bench.main() == 0

    figures = json.loads((tmp_path / "results.json").read_text())["figures"]
    assert figures["Burst: writes per claim"]["runs"][0] >= 9
    assert figures["Burst: reads"]["runs"] == [0]
    assert figures["Restart: writes"]["runs"] == [0]  # so the copies in etcd are settled
    assert figures["20 objects, ours: writes per object"]["runs"] == [2]
    assert figures["20 objects, kopf: writes per object"]["runs"][0] >= 3
    table = capsys.readouterr().out
    assert [name for name in figures if f"| {name} |" not in table] == []
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
