"""What keeps sandboxd alive as process 1, beside commands that run as the same user.

The kernel drops a signal that the container sends to its process 1, unless there is a handler for
it. So SIGKILL and SIGSTOP do nothing, and only the two signals that we stop for need a check.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator

_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_STOPPING = {signal.SIGINT, signal.SIGTERM}
_SENT_BY_KILL = 0  # with any other code, the sender chooses the PID that we see
_FIRST_TO_GO = b"1000"


def protect() -> None:
    """Call it before any thread starts. Then nothing can trace us, or write to our /proc."""
    _prctl(_SET_CHILD_SUBREAPER, 1)
    if os.getpid() == 1:
        _prctl(_SET_DUMPABLE, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)


def stop_only_from_outside(stop: Callable[[], None]) -> None:
    """The container runtime is outside our PID namespace, so it shows as process 0."""
    loop = asyncio.get_running_loop()

    def wait() -> None:
        while (sent := signal.sigwaitinfo(_STOPPING)).si_pid or sent.si_code != _SENT_BY_KILL:
            pass
        loop.call_soon_threadsafe(stop)

    if os.getpid() == 1:
        threading.Thread(target=wait, daemon=True).start()


class OomScore:
    """Makes the kernel prefer commands to us. Create it before `protect` and filesystem rules."""

    def __init__(self) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._own = os.pread(self._file, 16, 0)

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        """Around a spawn: a child that inherits the score has it before it can fork."""
        if self._file is None:
            yield
            return
        os.pwrite(self._file, _FIRST_TO_GO, 0)
        try:
            yield
        finally:
            os.pwrite(self._file, self._own, 0)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))
