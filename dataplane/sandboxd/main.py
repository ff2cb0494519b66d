"""`sandboxd`: the server in each sandbox, which runs commands and serves files."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from grpclib.config import Configuration
from grpclib.encoding.proto import ProtoCodec
from grpclib.protocol import H2Protocol
from grpclib.server import Server
from setproctitle import setproctitle

from api.sandboxd import MOST_COMMAND_ENV_BYTES
from api.supervision import NO_DETECTION
from controller.process.flags import CommandLine
from controller.process.program import FatalError, Service, run_program
from dataplane.aiohttp_patches import RequestHandler
from dataplane.sandboxd import pid1
from dataplane.sandboxd.cgroup import Memory
from dataplane.sandboxd.commands import (
    Command,
    Launcher,
    NativeLauncher,
    environment_at_start,
    take_prefixed_variables,
    usable_cpus,
)
from dataplane.sandboxd.core import Core
from dataplane.sandboxd.default_api import DefaultApi
from dataplane.sandboxd.e2b.api import E2bApi
from dataplane.sandboxd.errors import CallError
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.flags import FLAGS, token_digest
from dataplane.sandboxd.grpc_api import GrpcApi
from dataplane.sandboxd.home import with_home_in
from dataplane.sandboxd.landlock import NoLandlock, Rules, Unenforceable, confine
from dataplane.sandboxd.oom import guard_memory
from dataplane.sandboxd.processes import Processes
from dataplane.sandboxd.replacement import settle_or_warn
from dataplane.sandboxd.rest_api import RestApi
from dataplane.sandboxd.root import Root
from dataplane.sandboxd.transparent_proxy import Gateway, transparent_proxy
from dataplane.sandboxd.usage import Usage
from dataplane.sandboxd.wasi.launcher import WasiLauncher

if TYPE_CHECKING:
    from dataplane.sandboxd.supervisor.supervisor import Supervisor

_OLDER_ROOT = "/app"  # which the image links to the root
_STOP_TIMEOUT_SECONDS = 5
_LAST_RESPONSES_SECONDS = 1
_BUFFER_BYTES = 128 * 1024
# What a call that waits for memory may have sent. All of them together must fit in a connection's.
_GRPC_WINDOWS = Configuration(
    http2_stream_window_size=256 * 1024, http2_connection_window_size=64 * 2**20
)
_LONGEST_REQUEST_LINE = 16 * 1024  # the longest path, with every byte escaped


class _GrpcServer(Server):
    usage: Usage

    def _protocol_factory(self) -> H2Protocol:
        self.usage.note_accepted()
        return super()._protocol_factory()


class _HttpServer(web.Server):
    usage: Usage

    def __call__(self) -> RequestHandler:
        self.usage.note_accepted()
        return RequestHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=_BUFFER_BYTES,
            max_line_size=_LONGEST_REQUEST_LINE,
            max_field_size=2 * MOST_COMMAND_ENV_BYTES,
        )


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(FLAGS, Sandboxd, arguments, minimal=True)


class Sandboxd(Service):
    """The three APIs. It confines itself first, so every thread and command inherits the rules."""

    def __init__(self, command_line: CommandLine) -> None:
        super().__init__()
        options = self._options = FLAGS.read(command_line.given)
        self._command = list(command_line.operands)
        self._digest = token_digest(options["auth-token-file"], options["auth-token-sha256"])
        with _starting("read /proc"):
            self._environment = environment_at_start() if options["injected"] else dict(os.environ)
        setproctitle("sandboxd")  # or an agent's `pkill -f python` would end its sandbox
        self._root = _checked_root(options["root-dir"])
        own_folder = (
            os.getcwd() if options["injected"] else "/"
        )  # the runtime's, if an image has none
        self._start_folder = "" if own_folder == "/" else own_folder
        self._cpus, self._oom_score = usable_cpus(), pid1.OomScore()
        self._memory = Memory.open() if os.getpid() == 1 else None
        self._top_folders = [f"/{name}" for name in os.listdir("/")] if options["supervise"] else []
        pid1.protect()
        if options["filesystem"]:
            _confine(options["filesystem"])

    async def run(self) -> int:
        options, root, host = self._options, self._root, self._options["listen-host"] or None
        http, rest, grpc = (options[f"{api}-port"] for api in ("http", "rest", "grpc"))
        pid1.stop_only_from_outside(self.stop)
        settle_or_warn(root)  # before anything else looks at the files, or makes one
        files, variables = Files(root), take_prefixed_variables(options["command-env-prefix"])
        processes = Processes(
            root,
            options["max-processes"],
            self._launcher(),
            variables,
            self._start_folder,
            self._oom_score,
            self._memory,
        )
        proxy = options["transparent-proxy"] and os.environ.get("HTTPS_PROXY")
        gateway = Gateway(proxy) if proxy else None
        supervisor = self._supervise(processes, gateway) if options["supervise"] else None
        with _starting("read /proc"):
            core = Core(
                files,
                processes,
                self._digest,
                options["max-output-bytes"],
                {http, rest, grpc},
                options["services"],
                options["kernel-imports"],
                is_native=options["runtime"] == "native",
                supervisor=supervisor,
            )
        if options["snapshot-store"]:
            core.services.disable()
        async with contextlib.AsyncExitStack() as stack:
            if gateway:
                await stack.enter_async_context(transparent_proxy(gateway))
            await _listen(stack, host, grpc, _grpc(GrpcApi(core), host, grpc))
            await _listen(stack, host, rest, _http(RestApi(core, E2bApi(core)), host, rest))
            if supervisor:
                stack.push_async_callback(supervisor.record.drain)
            # Only now, so that none of the sandbox's code can take the port that the router trusts.
            core.services.start_all()
            if options["kernel-imports"] and core.is_native:
                await self.unless_stopped(_warm_up(core))
            # The probe's port opens last, so that Ready means that every API responds.
            default_api = DefaultApi(core, options["exec-timeout-seconds"])
            await _listen(stack, host, http, _http(default_api, host, http))
            print(f"sandboxd: serving {root.path}", file=sys.stderr, flush=True)
            stack.callback(asyncio.create_task(core.usage.keep_sampling()).cancel)
            if self._memory:
                stack.callback(asyncio.create_task(guard_memory(self._memory, processes)).cancel)
            own = asyncio.create_task(_run_own(self._command, processes, self.stopping))
            await self.stopping.wait()
            core.services.forget_all()
            if core.copies.sealed:
                os.kill(-1, signal.SIGKILL)
            core.kernels.close()
            await processes.stop(_STOP_TIMEOUT_SECONDS)
            return await own

    def _supervise(self, processes: Processes, gateway: Gateway | None) -> "Supervisor":
        from dataplane.sandboxd.supervisor.supervisor import Supervisor, Unsupervised

        supervisor = Supervisor(asked := self._options["supervise"], processes.freezer, gateway)
        try:
            supervisor.start(self._top_folders)
            processes.spawn = supervisor.spawn
        except Unsupervised as error:
            if asked.detect:  # without that, rules that name programs just allow nothing
                raise FatalError(NO_DETECTION.removeprefix("sandboxd: ") + str(error)) from None
        return supervisor

    def _launcher(self) -> Launcher:
        options = self._options
        if options["runtime"] == "native":
            ours = {flag.variable for flag in FLAGS.values()} if options["injected"] else set()
            theirs = self._environment.keys() & os.environ.keys() - ours
            variables = {name: value for name, value in self._environment.items() if name in theirs}
            if options["home-in-root"]:
                variables = with_home_in(self._root, variables)
            return NativeLauncher(self._root, variables, self._cpus)
        if importlib.util.find_spec("wasmtime") is None:
            raise FatalError("the wasm runtime needs the package wasmtime, which this image lacks")
        memory_bytes, seconds = options["wasm-memory-bytes"], options["exec-timeout-seconds"]
        return WasiLauncher(self._root, memory_bytes, seconds)


async def _listen(
    stack: contextlib.AsyncExitStack,
    host: str | None,
    port: int,
    server: contextlib.AbstractAsyncContextManager[None],
) -> None:
    if port:
        with _starting(f"listen on {host or ''}:{port}"):
            await stack.enter_async_context(server)


async def _warm_up(core: Core) -> None:
    """So that a pool's member is ready only with its imports done."""
    try:
        await core.kernels.default.start()
    except CallError as error:
        print(f"sandboxd: {error}", file=sys.stderr)


async def _run_own(arguments: list[str], processes: Processes, stop: asyncio.Event) -> int:
    """The container's command, if it has one. Its output is the container's log."""
    if not arguments:
        return 0
    try:
        with processes.started(Command(arguments)) as process:
            processes.own_session = process.pid
            async for channel, chunk in process.output():
                stream = getattr(sys, channel).buffer
                stream.write(chunk)
                stream.flush()
    except CallError as error:
        raise FatalError(f"cannot run {error.message}") from None
    finally:
        stop.set()
    code = process.exit_code or 0
    return code if code >= 0 else 128 - code


def _confine(rules: Rules) -> None:
    try:
        confine(rules)
    except (Unenforceable, OSError) as error:
        raise FatalError(f"the filesystem rules do not fit this image: {error}") from None
    except NoLandlock as error:
        if not rules.best_effort:  # the controller looks for these words
            raise FatalError(f"cannot enforce the filesystem rules: {error}") from None
        print(f"sandboxd: running without the filesystem rules: {error}", file=sys.stderr)


def _checked_root(path: str) -> Root:
    with _starting(f"use {path} as the root"):
        Path(path).mkdir(parents=True, exist_ok=True)
        root = Root(str(Path(path).absolute()), aliases=[_OLDER_ROOT])
        os.close(root.open())
        os.scandir(path).close()
    return root


@contextlib.contextmanager
def _starting(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise FatalError(f"cannot {action}: {cause}") from None


@contextlib.asynccontextmanager
async def _http(api: DefaultApi | RestApi, host: str | None, port: int) -> AsyncIterator[None]:
    # With cancellation, a caller that hangs up takes its command with it.
    server = _HttpServer(api.handle, handler_cancellation=True)
    server.usage = api.core.usage
    runner = web.ServerRunner(server, shutdown_timeout=_LAST_RESPONSES_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def _grpc(api: GrpcApi, host: str | None, port: int) -> AsyncIterator[None]:
    server = _GrpcServer([api], codec=ProtoCodec(), config=_GRPC_WINDOWS)
    server.usage = api.core.usage
    await server.start(host, port)
    try:
        yield
    finally:
        server.close()
