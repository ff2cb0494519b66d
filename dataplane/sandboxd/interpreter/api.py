"""The REST API's cells and contexts, under /v1/interpreter. They are E2B's port 49999."""

import contextlib
import os
from dataclasses import dataclass

import msgspec
from aiohttp import web

from dataplane.sandboxd.commands import check_variables
from dataplane.sandboxd.core import Core, claim_variables
from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.interpreter.kernels import Cell, Kernel, stderr_line
from dataplane.sandboxd.transfers import json_body, json_response

_LANGUAGE = "python"


class _Execute(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class _NewContext(msgspec.Struct):
    language: str | None = None
    cwd: str | None = None


@dataclass(frozen=True)
class InterpreterApi:
    core: Core

    async def serve(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """`path` is what follows the prefix."""
        self.core.require_native("the code interpreter")
        kernels, budget = self.core.kernels, self.core.transfers
        match request.method, [name for name in path.split("/") if name]:
            case "POST", ["execute"]:
                return await self._execute(request, await json_body(request, budget, _Execute))
            case "GET", ["contexts"]:
                return json_response([_described(each) for each in kernels.all()])
            case "POST", ["contexts"]:
                asked = await json_body(request, budget, _NewContext)
                _require_python(asked.language)
                cwd = self.core.files.root.as_home(asked.cwd or "")
                if not os.path.isdir(cwd):
                    raise invalid(f"{cwd}: no such directory")
                return json_response(_described(await kernels.add(cwd)))
            case "POST", ["contexts", context_id, "restart"]:
                await kernels.find(context_id).restart()
            case "DELETE", ["contexts", context_id]:
                kernels.remove(context_id)
            case _:
                raise CallError(Code.NOT_FOUND, f"there is no {request.method} {path[:100]}")
        return web.Response(status=204)

    async def _execute(self, request: web.BaseRequest, asked: _Execute) -> web.StreamResponse:
        _require_python(asked.language)
        kernels = self.core.kernels
        kernel = kernels.find(asked.context_id) if asked.context_id else kernels.default
        check_variables(env := claim_variables(request.headers) | (asked.env_vars or {}))
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

        async def send(lines: bytes) -> None:
            if not response.prepared:
                await response.prepare(request)
                if restart := self.core.restart_notice(request.headers):
                    lines = stderr_line(restart) + lines
            await response.write(lines)

        with contextlib.ExitStack() as waiting:
            await self.core.inputs.hold(len(asked.code), waiting)
            await kernel.run(Cell(asked.code, env), send)
        return response


def _require_python(language: str | None) -> None:
    if (language or _LANGUAGE).strip().lower() not in (_LANGUAGE, "python3", "py"):
        raise invalid(
            f"cells are in Python, and not in {str(language)[:30]!r}. Run other languages as"
            " commands, or start a cell with %%bash"
        )


def _described(kernel: Kernel) -> dict[str, str]:
    return {"id": kernel.id, "language": _LANGUAGE, "cwd": kernel.cwd}
