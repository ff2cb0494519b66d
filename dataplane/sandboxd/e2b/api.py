"""Routes what the router's E2B API sends: the calls of E2B's port 49983, and two of its own."""

from aiohttp import web

from api.sandboxd import E2B_HEADER
from dataplane.sandboxd.core import Core
from dataplane.sandboxd.e2b.connect import Call, Method
from dataplane.sandboxd.e2b.filesystem_service import FilesystemService
from dataplane.sandboxd.e2b.metrics import Metrics
from dataplane.sandboxd.e2b.process_service import ProcessService
from dataplane.sandboxd.e2b.users import require_own_user
from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.transfers import json_response


class E2bApi:
    def __init__(self, core: Core) -> None:
        self._core, self._metrics = core, Metrics(core.files.root.path)
        self._files = FilesystemService(core)
        services = {
            "process.Process": ProcessService(core).methods,
            "filesystem.Filesystem": self._files.methods,
        }
        self._methods: dict[str, Method] = {
            f"/{service}/{name}": method
            for service, methods in services.items()
            for name, method in methods.items()
        }

    async def serve(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """`path` is what follows the prefix."""
        if request.method == "POST" and path in self._methods:

            async def checked(call: Call) -> object:
                self._admit(request)
                return await self._methods[path](call)

            return await Call(request, self._core.transfers).serve(checked)
        try:
            self._admit(request)
            return await self._serve_plain(request, path)
        except CallError as error:
            return json_response({"code": error.code.value, "message": error.message}, error)

    def _admit(self, request: web.BaseRequest) -> None:
        if E2B_HEADER not in request.headers:
            raise CallError(Code.PERMISSION_DENIED, "these paths are for the router's E2B API")
        self._core.require_native("E2B's protocol")
        require_own_user(request)

    async def _serve_plain(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        match request.method, path:
            case "GET", "/health":
                self._core.processes.refuse_if_stopping()
                return web.Response(status=204)
            case "GET" | "HEAD", "/files":
                return await self._files.download(request)
            case "POST", "/files":
                return await self._files.upload(request)
            case "GET", "/history":
                return json_response(await self._metrics.history())
            case "GET", "/memory":  # whether a copy of its files would leave anything behind
                own_command = self._core.processes.own_session
                return json_response(self._core.usage.has_jobs_beside(own_command))
        raise CallError(Code.UNIMPLEMENTED, f"{request.method} {path[:100]} is not served here")
