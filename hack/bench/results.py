"""What the benchmarks found, and its table, JSON and plot."""

import json
import os
import platform
import re
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

_MANUAL = Path(__file__).parents[2] / "docs/performance.md"


@dataclass
class Figure:
    part: str
    """Of the benchmark. It names the method."""
    unit: str
    most: float | None = None
    """Its target, if it has one."""
    in_every_run: bool = False
    """A limit that no run may pass, rather than a target for the median."""
    runs: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.runs)

    @property
    def met(self) -> bool:
        return (
            self.most is None or (max(self.runs) if self.in_every_run else self.median) <= self.most
        )


@dataclass
class Results:
    figures: dict[str, Figure] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Single times in seconds, for the plot."""
    part: str = ""
    """The one that is running."""

    def add(self, name: str, value: float, unit: str = "", most: float | None = None) -> None:
        """Record one run's value."""
        self.figures.setdefault(name, Figure(self.part, unit, most)).runs.append(value)

    def add_limited(self, name: str, value: float, most: float, unit: str = "") -> None:
        self.figures.setdefault(name, Figure(self.part, unit, most, in_every_run=True)).runs.append(
            value
        )

    def keep(self, name: str, seconds: Sequence[float]) -> None:
        self.samples.setdefault(name, []).extend(seconds)


def percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def table(results: Results) -> str:
    rows = ["| Measure | Median | Range | Runs | Target | Method |", "| --- " * 6 + "|"]
    for name, figure in results.figures.items():
        low, high = _number(min(figure.runs)), _number(max(figure.runs))
        spread = f"{low} to {high}" if low != high else ""
        median = _amount(figure.median, figure.unit)
        cells = (name, median, spread, len(figure.runs), _verdict(figure), f"`{figure.part}`")
        rows.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(rows)


def methods(parts: Iterable[str]) -> str:
    """From the manual, so that there is one text of each."""
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", _MANUAL.read_text(), re.MULTILINE))
    return "\n\n".join(textwrap.fill(f"{part}: {rows[part]}", 100) for part in dict.fromkeys(parts))


def save(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = {
        "cores": os.cpu_count(),
        "cpu": platform.machine(),
        "python": platform.python_version(),
    }
    (folder / "results.json").write_text(json.dumps({"machine": machine, **asdict(results)}))
    canvas = Canvas(figsize=(13, 3.4), layout="constrained")
    serial, burst, drained = canvas.subplots(1, 3)
    _plot(serial, results, "serial", 1000, "Warm claims, one at a time", "ms from create to Ready")
    _plot(burst, results, "burst", 1, "300 claims at once", "s from the first create to Ready")
    _plot(
        drained,
        results,
        "drained",
        1000,
        "Eight clients on a pool of 30",
        "ms from create to Ready",
    )
    canvas.savefig(folder / "plot.png", dpi=100, metadata={"Software": None})


def _plot(axes: Axes, results: Results, name: str, scale: int, title: str, unit: str) -> None:
    axes.set(title=title, xlabel=unit, ylabel="share of claims")
    if name not in results.samples:
        return
    for key, label, style in ((name, "controller", "-"), (f"{name} floor", "floor", "--")):
        if key in results.samples:
            axes.ecdf([seconds * scale for seconds in results.samples[key]], label=label, ls=style)
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")


def _verdict(figure: Figure) -> str:
    if figure.most is None:
        return ""
    bound = "never over" if figure.in_every_run else "at most"
    return f"{bound} {_amount(figure.most, figure.unit)}{'' if figure.met else ': MISSED'}"


def _amount(value: float, unit: str) -> str:
    return f"{_number(value)}{'' if unit in ('', 'x') or unit[0] == '%' else ' '}{unit}"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
