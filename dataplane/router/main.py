"""`sandbox-router`. Exit codes: 0 stopped, 1 could not start, 2 bad usage."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import sys
from collections.abc import Sequence

import uvloop

from api import SetupError
from api.version import VERSION, revision
from controller import configure_logging
from controller.flag_syntax import UsageError, asks_for_help, split_arguments, usage
from dataplane.router.server import Router
from dataplane.router.settings import FLAGS, SECTIONS, Settings, read_settings

PROGRAM = "sandbox-router"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if asks_for_help(arguments):
            print(usage(PROGRAM, SECTIONS))
            return 0
        settings = read_settings(split_arguments(arguments, FLAGS), os.environ)
        if settings.version:
            print(f"{PROGRAM}, version v{VERSION} (revision: {revision()})")
            return 0
        configure_logging()
        _allow_many_connections()
        uvloop.run(_run(settings))
    except UsageError as error:
        print(f"{PROGRAM}: {error}. See --help.", file=sys.stderr)
        return 2
    except SetupError as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        return 1
    return 0


async def _run(settings: Settings) -> None:
    router = Router(settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, router.stop)
    gc.freeze()  # or each full collection would search all the modules, in the middle of a request
    await router.run()


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    sys.exit(main())
