"""Runs `sandboxctl` in a fork of a process that has imported it. Imports are most of a call."""

import asyncio
import gc
import multiprocessing
import os
import sys
from multiprocessing import connection
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["sandboxctl.main", "kubernetes.config"])


async def run_forked(arguments, env=None, cwd=None):
    """With an empty input. Return its exit code, output and errors."""
    (its_input, ours), (output, its_output), (errors, its_errors) = (
        _FORKS.Pipe(duplex=False) for _ in range(3)
    )
    streams = (its_input, its_output, its_errors)
    given = (arguments, dict(os.environ if env is None else env), cwd or Path.cwd(), streams)
    process = _FORKS.Process(target=_be_it, args=given)
    process.start()  # not in a thread: it polls the other children, without a lock
    for end in (ours, *streams):
        end.close()
    try:
        printed = await asyncio.gather(_read(output), _read(errors))
        await asyncio.to_thread(connection.wait, [process.sentinel])
        process.join()
    finally:
        process.kill()
    return process.exitcode, *printed


async def _read(pipe):
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    return await reader.read()


def _be_it(arguments, environment, folder, streams):
    from sandboxctl.main import main

    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv, sys.stdin = ["sandboxctl", *arguments], os.fdopen(0)
    sys.modules["__main__"].__package__ = None  # or click would call it `python -m`
    gc.freeze()
    code = main()
    gc.collect()  # so that what it left open complains, as it would at a real exit
    sys.exit(code)
