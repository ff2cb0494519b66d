"""The REST API's background jobs, under /v1/jobs."""

import contextlib
import signal
from dataclasses import dataclass

import msgspec
from aiohttp import web

from dataplane.sandboxd.commands import Command, words_of
from dataplane.sandboxd.core import Core, with_claim_variables
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.jobs import Job
from dataplane.sandboxd.transfers import flag, json_body, json_response, small_body

_LARGEST_INPUT_BYTES = 2**20


class _Start(msgspec.Struct, forbid_unknown_fields=True):
    command: str | list[str]
    env: dict[str, str] = {}
    cwd: str = ""


class _Signal(msgspec.Struct, forbid_unknown_fields=True):
    signal: str


@dataclass(frozen=True)
class JobsApi:
    core: Core

    async def serve(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """`path` is what follows /v1/jobs."""
        jobs, budget = self.core.jobs, self.core.transfers
        match request.method, [name for name in path.split("/") if name]:
            case "GET", []:
                return json_response({"jobs": [_described(job) for job in jobs.all()]})
            case "POST", []:
                asked = await json_body(request, budget, _Start)
                command = Command(words_of(asked.command), asked.env, asked.cwd)
                job = jobs.start(with_claim_variables(command, request.headers))
                return json_response(_described(job))
            case "GET", [job_id]:
                return json_response(_described(jobs.find(job_id)))
            case "GET", [job_id, "log"]:
                return await _send_log(request, jobs.find(job_id))
            case "POST", [job_id, "stdin"]:
                await self._write(request, jobs.find(job_id))
            case "POST", [job_id, "signal"]:
                _send_signal(jobs.find(job_id), (await json_body(request, budget, _Signal)).signal)
            case _:
                raise CallError(Code.NOT_FOUND, f"there is no {request.method} {request.path}")
        return web.Response(status=204)

    async def _write(self, request: web.BaseRequest, job: Job) -> None:
        closing = flag(request, "close")
        data = await small_body(request, self.core.transfers, _LARGEST_INPUT_BYTES)
        if data is None:
            raise invalid("one request can carry 1 MiB of input")
        with contextlib.ExitStack() as waiting:
            await self.core.inputs.hold(len(data), waiting)
            await job.process.write(bytes(data))
        if closing:
            await job.process.end_input()


def _send_signal(job: Job, name: str) -> None:
    number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
    if number is None:
        raise invalid(f"{name[:20]!r} is not the name of a signal, such as TERM or KILL")
    if job.process.exit_code is not None:
        raise CallError(Code.FAILED_PRECONDITION, f"job {job.id} has ended already")
    if number == signal.SIGKILL:
        job.process.kill()
    else:
        job.process.signal(number)


async def _send_log(request: web.BaseRequest, job: Job) -> web.StreamResponse:
    text, follow = request.query.get("offset", "0"), flag(request, "follow")
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise invalid(f"offset must be a whole number, not {text!r}")
    offset = max(int(text), job.log.start)
    headers = {"Content-Type": "application/octet-stream", "X-Log-Offset": str(offset)}
    response = web.StreamResponse(headers=headers)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        async for _, chunk in job.output(offset, follow):
            await response.write(chunk)
    return response


def _described(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        "command": job.title,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "exit_code": job.process.exit_code if job.ended_at else None,
        "log_bytes": job.log.end,
    }
