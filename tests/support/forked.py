"""Runs our programs in forks of a process that has imported them. Imports are most of a start."""

import asyncio
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from multiprocessing import reduction
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["sandboxctl.main", "controller.cmd.main", "kubernetes.config", "tests.support.forked"]
)
_CHUNK_BYTES = 64 * 1024


async def run_forked(arguments, env=None, cwd=None):
    """Run `sandboxctl` with an empty input. Return its exit code, output and errors."""
    (its_input, ours), (output, its_output), (errors, its_errors) = (
        _FORKS.Pipe(duplex=False) for _ in range(3)
    )
    with output, errors:
        with ours, its_input, its_output, its_errors:
            streams = [end.fileno() for end in (its_input, its_output, its_errors)]
            process = _fork(_sandboxctl, arguments, streams, env, cwd)
        try:
            printed = await asyncio.gather(_read(output.fileno()), _read(errors.fileno()))
            await _readable(process.sentinel)
            process.join()
        finally:
            process.kill()
    return process.exitcode, *printed


async def _read(descriptor):
    """Not by `connect_read_pipe`: uvloop closes the descriptor, and then has its owner close it."""
    content = b""
    while True:
        await _readable(descriptor)
        if not (chunk := os.read(descriptor, _CHUNK_BYTES)):
            return content
        content += chunk


async def _readable(descriptor):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def forking_popen(command, *, stdout, cwd, **options):
    """For `Campaign(popen=...)`. It forks for `[env NAME=VALUE...] python -m MODULE ...`."""
    words = [*map(str, command)]
    if sys.executable not in words or words[(at := words.index(sys.executable)) + 1] != "-m":
        return subprocess.Popen(command, stdout=stdout, cwd=cwd, **options)
    env = os.environ | dict(word.split("=", 1) for word in words[1:at])
    return _ForkedModule(words[at + 2 :], stdout.fileno(), env, cwd)


class _ForkedModule:
    """The part of `subprocess.Popen` that envtest uses."""

    def __init__(self, arguments, log, env, cwd):
        with Path(os.devnull).open() as nothing:
            self._process = _fork(_module, arguments, [nothing.fileno(), log, log], env, cwd)
        self.pid = self._process.pid
        # envtest kills by process group, so the fork must lead one before we return.
        while self.returncode is None and os.getpgid(self.pid) != self.pid:
            time.sleep(0.001)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self):
        self._process.join()
        self._process.close()


class _Descriptor:
    """Arrives in the fork as a file descriptor of its own."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detach, (reduction.DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


def _fork(program, arguments, streams, env, cwd):
    environment = dict(os.environ if env is None else env)
    given = (program, arguments, [*map(_Descriptor, streams)], environment, cwd or Path.cwd())
    process = _FORKS.Process(target=_become, args=given)
    process.start()  # not in a thread: it polls the other children, without a lock
    return process


def _become(program, arguments, streams, environment, folder):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.stdin = os.fdopen(0)
    gc.freeze()
    program(arguments)


def _module(arguments):
    os.setsid()
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")


def _sandboxctl(arguments):
    from sandboxctl.main import main

    sys.argv = ["sandboxctl", *arguments]
    sys.modules["__main__"].__package__ = None  # or click would call it `python -m`
    code = main()
    gc.collect()  # so that what it left open complains, as it would at a real exit
    sys.exit(code)
