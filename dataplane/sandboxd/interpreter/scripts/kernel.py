"""What bridge.py loads into a kernel: a cell's variables, and tables and charts as data."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.core.getipython import get_ipython

_MOST_VALUES = 100_000  # of a table or a list that is also given as data


class Variables:
    """Sets a cell's environment variables, and puts back what those of the last one replaced."""

    def __init__(self) -> None:
        self._set: dict[str, str] = {}
        self._replaced: dict[str, str | None] = {}

    def __call__(self, wanted: dict[str, str]) -> None:
        for name in self._set.keys() - wanted.keys():
            os.environ.pop(name, None)
            if (earlier := self._replaced.pop(name)) is not None:
                os.environ[name] = earlier
        for name, value in wanted.items() - self._set.items():
            self._replaced.setdefault(name, os.environ.get(name))
            os.environ[name] = value
        self._set = wanted


class _Formatter(BaseFormatter):
    """It takes every object, since matplotlib clears what is registered for a figure's type."""

    convert: Callable[[Any], Any]

    def __call__(self, obj: Any) -> Any:
        with contextlib.suppress(Exception):  # the object's other forms must still be shown
            return self.convert(obj)
        return None


def _is_a(obj: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(obj, getattr(sys.modules[module], name))


def _table(obj: Any) -> Any:
    obj = obj.to_frame() if _is_a(obj, "pandas", "Series") else obj
    if not (_is_a(obj, "pandas", "DataFrame") and obj.size <= _MOST_VALUES):
        return None
    if any(obj.index.names) or obj.index.dtype.kind != "i":  # its rows have labels
        obj = obj.reset_index()
    if not obj.columns.is_unique:
        return None
    return _plain(obj.astype(object).where(obj.notna(), None).to_dict("list"))


def _chart(obj: Any) -> Any:
    if not _is_a(obj, "matplotlib.figure", "Figure"):
        return None
    return _plain(importlib.import_module("e2b_charts").chart_figure_to_dict(obj))


def _json(obj: Any) -> Any:
    is_small = type(obj) in (dict, list) and len(obj) <= _MOST_VALUES
    return json.loads(json.dumps(obj, allow_nan=False)) if is_small else None


def _plain(value: Any) -> Any:
    """As JSON can say it."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, (str, int, float)):
        return value
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def load(imports: list[str]) -> None:
    shell: Any = get_ipython()
    shell.set_variables = Variables()
    display = shell.display_formatter
    own_json = display.formatters["application/json"]
    for mime, convert in {
        "application/vnd.sandboxd.data+json": _table,
        "application/vnd.sandboxd.chart+json": _chart,
        "application/json": lambda obj: own_json(obj) or _json(obj),
    }.items():
        display.formatters[mime] = formatter = _Formatter(parent=display)
        formatter.convert = convert
    for name in imports:
        importlib.import_module(name)
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # the first figure loads much more
        figure, axes = pyplot.subplots()
        axes.plot([0, 1])
        figure.savefig(io.BytesIO(), format="png")
        _chart(figure)
        pyplot.close(figure)
