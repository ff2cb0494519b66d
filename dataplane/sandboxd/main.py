"""`sandboxd`. Exit codes: 0 stopped, 1 could not start, 2 bad usage."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from aiohttp import web
from grpclib.encoding.proto import ProtoCodec
from grpclib.server import Server
from setproctitle import setproctitle

from dataplane.request_handler import RequestHandler
from dataplane.sandboxd.access import Access
from dataplane.sandboxd.default_api import DefaultApi
from dataplane.sandboxd.files import Files
from dataplane.sandboxd.grpc_api import GrpcApi
from dataplane.sandboxd.options import read_options
from dataplane.sandboxd.processes import SHELL, Processes
from dataplane.sandboxd.rest_api import RestApi
from dataplane.sandboxd.root import Root

_OLDER_ROOT = "/app"  # which the image links to the root
_GRACE_SECONDS = 5
_LAST_REPLIES_SECONDS = 1
_BUFFER_BYTES = 256 * 1024
_LONGEST_REQUEST_LINE = 16 * 1024  # the longest path, with every byte escaped


class CannotStart(Exception):
    pass


class _HttpServer(web.Server):
    def __call__(self) -> RequestHandler:
        return RequestHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            read_bufsize=_BUFFER_BYTES,
            max_line_size=_LONGEST_REQUEST_LINE,
        )


def main(arguments: Sequence[str] | None = None) -> int:
    options = read_options(arguments)
    setproctitle("sandboxd")  # or an agent's `pkill -f python` would end its sandbox
    try:
        # Not uvloop, which keeps SIGCHLD for itself.
        asyncio.run(_serve(options))
    except CannotStart as error:
        print(f"sandboxd: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(options: argparse.Namespace) -> None:
    stop, host = asyncio.Event(), options.listen_host or None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    root = _checked_root(options.root_dir)
    files, processes = Files(root), Processes(root, options.max_processes)
    access = Access(options.auth_token_file or options.auth_token_sha256)
    limit = options.max_output_bytes
    default_api = DefaultApi(files, processes, access, limit, options.exec_timeout_seconds)
    # The probe's port opens last, so that Ready means that every API answers.
    servers = [
        (
            options.grpc_port,
            _grpc(GrpcApi(root, processes, access, limit), host, options.grpc_port),
        ),
        (
            options.rest_port,
            _http(RestApi(files, processes, access).handle, host, options.rest_port),
        ),
        (options.http_port, _http(default_api.handle, host, options.http_port)),
    ]
    async with contextlib.AsyncExitStack() as stack:
        for port, server in servers:
            if port:
                with _starting(f"listen on {options.listen_host}:{port}"):
                    await stack.enter_async_context(server)
        print(f"sandboxd: serving {root.path}", file=sys.stderr, flush=True)
        await stop.wait()
        await processes.stop(_GRACE_SECONDS)


def _checked_root(path: str) -> Root:
    if not os.access(SHELL, os.X_OK):
        raise CannotStart(f"commands run in {SHELL}, which this image lacks")
    with _starting(f"use {path} as the root"):
        Path(path).mkdir(parents=True, exist_ok=True)
        os.chdir(path := str(Path(path).absolute()))
    return Root(path, aliases=[_OLDER_ROOT])


@contextlib.contextmanager
def _starting(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise CannotStart(f"cannot {action}: {cause}") from None


@contextlib.asynccontextmanager
async def _http(
    handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], host: str | None, port: int
) -> AsyncIterator[None]:
    # With cancellation, a caller that hangs up takes its command with it.
    server = _HttpServer(handle, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=_LAST_REPLIES_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def _grpc(api: GrpcApi, host: str | None, port: int) -> AsyncIterator[None]:
    server = Server([api], codec=ProtoCodec())
    await server.start(host, port)
    try:
        yield
    finally:
        server.close()


if __name__ == "__main__":
    sys.exit(main())
