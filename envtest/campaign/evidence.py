"""Describe a trial, for whoever must find out why it failed."""

import json
import time
from datetime import UTC, datetime
from typing import Any

from api.mergepatch import diff
from api.model import to_json
from envtest.campaign.history import Step
from envtest.campaign.trial import Trial
from envtest.proxy import Call

_LONGEST_DETAIL = 500


def evidence_of(trial: Trial) -> str:
    lines = ["Faults", *(f"{_clock(at)} {what}" for at, what in trial.strikes)]
    lines += ["", "History", *map(_change, trial.observer.steps())]
    for process in trial.controllers:
        lines += ["", f"Writes of {process.name}", *map(_write, process.proxy.writes)]
        lines += ["", f"Log of {process.name}", process.log]
    return "\n".join(lines)


def _change(step: Step[Any]) -> str:
    if not (step.old and step.new):
        return str(step)
    return f"{step}: {json.dumps(diff(to_json(step.old), to_json(step.new)))[:_LONGEST_DETAIL]}"


def _write(call: Call) -> str:
    body = call.body[:_LONGEST_DETAIL].decode(errors="replace")
    return f"{_clock(call.received)} {call} {call.name} -> {call.code or 'not delivered'} {body}"


def _clock(monotonic: float) -> str:
    moment = datetime.fromtimestamp(time.time() - time.monotonic() + monotonic, UTC)
    return moment.time().isoformat("milliseconds")
