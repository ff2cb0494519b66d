"""Starts commands from one thread, which alone has the filter. The rest of sandboxd stays free."""

import ctypes
import os
import select
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dataplane.sandboxd.process import FileAction

T = TypeVar("T")

_OPAQUE_BYTES = 1024  # more than any C library's actions or attributes take
_DEFAULT_SIGNALS, _SIGNAL_MASK, _NEW_SESSION = 0x04, 0x08, 0x80

_libc = ctypes.CDLL(None)


class Spawner:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._done = os.eventfd(0, os.EFD_CLOEXEC)

    def set_up(self, confine: Callable[[], T]) -> T:
        return self._thread.submit(confine).result()

    def spawn(
        self,
        path: str,
        arguments: Sequence[str],
        env: Mapping[str, str],
        actions: Sequence[FileAction],
        listener: int,
        serve_one: Callable[[], None],
    ) -> int:
        """The child's execve waits for us too, so `listener` is served meanwhile."""
        spawning = self._thread.submit(_posix_spawn, path, arguments, env, actions)
        spawning.add_done_callback(lambda _: os.eventfd_write(self._done, 1))
        waiting = select.poll()
        for descriptor in (listener, self._done):
            waiting.register(descriptor, select.POLLIN)
        while self._done not in dict(waiting.poll()):
            serve_one()
        os.eventfd_read(self._done)
        return spawning.result()


def _posix_spawn(
    path: str, arguments: Sequence[str], env: Mapping[str, str], actions: Sequence[FileAction]
) -> int:
    """As `process.spawn` does. os.posix_spawn would hold the GIL, and we could not respond."""
    files, attributes, signals = (ctypes.create_string_buffer(_OPAQUE_BYTES) for _ in range(3))
    _libc.posix_spawn_file_actions_init(files)
    _libc.posix_spawnattr_init(attributes)
    try:
        for kind, *given in actions:
            is_open = kind == os.POSIX_SPAWN_OPEN
            add = getattr(_libc, f"posix_spawn_file_actions_add{'open' if is_open else 'dup2'}")
            add(files, *(os.fsencode(each) if isinstance(each, str) else each for each in given))
        _libc.posix_spawnattr_setsigmask(attributes, signals)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            _libc.sigaddset(signals, int(number))
        _libc.posix_spawnattr_setsigdefault(attributes, signals)
        _libc.posix_spawnattr_setflags(attributes, _DEFAULT_SIGNALS | _SIGNAL_MASK | _NEW_SESSION)
        pid, variables = ctypes.c_int(), [f"{name}={value}" for name, value in env.items()]
        lists = (_strings(arguments), _strings(variables))
        if failure := _libc.posix_spawn(
            ctypes.byref(pid), os.fsencode(path), files, attributes, *lists
        ):
            raise OSError(failure, os.strerror(failure))
        return pid.value
    finally:
        _libc.posix_spawn_file_actions_destroy(files)
        _libc.posix_spawnattr_destroy(attributes)


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts), None)
