"""Run one module under Wasmtime, in a process of its own."""

import contextlib
import os
import posixpath
import re
import signal
import stat
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import wasmtime

from dataplane.sandboxd.errors import CallError, Code
from dataplane.sandboxd.root import Root

INSTALLED = "/usr/local/lib/wasi"

_TIMED_OUT, _CANNOT_RUN, _NOT_FOUND, _TRAPPED = 124, 126, 127, 134
_SUFFIXES = ("", ".wasm", ".wat")
_LARGEST_MODULE_BYTES = 256 * 2**20
_MOST_TABLE_ENTRIES = 1_000_000
_STDERR = 2
_QUIET_COMPILE_SECONDS = 10
_COMPILING = "still compiling, for this first run only; if it is killed now, it needs more memory"


class _Failure(Exception):
    def __init__(self, exit_code: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass(frozen=True)
class Job:
    root: str
    arguments: list[str]
    env: dict[str, str]
    cwd: str
    memory_bytes: int
    seconds: float
    cache_config: str

    def run(self) -> int:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot stop a module
        _after(min(self.seconds, threading.TIMEOUT_MAX), self._time_out)
        try:
            return self._run(Root(self.root))
        except CallError as error:
            self._say(error.message)
            return _CANNOT_RUN
        except _Failure as failure:
            self._say(str(failure))
            return failure.exit_code

    def _run(self, root: Root) -> int:
        try:
            store, start = self._instantiate(root)
        except (wasmtime.Trap, wasmtime.WasmtimeError, UnicodeError) as error:
            raise _Failure(_CANNOT_RUN, f"cannot run it as a WASI module: {error}") from None
        try:
            start(store)
        except (wasmtime.Trap, wasmtime.WasmtimeError) as trap:
            raise _Failure(_TRAPPED, str(trap)) from None
        return 0

    def _instantiate(self, root: Root) -> tuple[wasmtime.Store, wasmtime.Func]:
        engine, source = self._engine(), self._source(root)
        notice = _after(_QUIET_COMPILE_SECONDS, lambda: self._say(_COMPILING))
        module = wasmtime.Module(engine, source)
        notice.cancel()
        store, linker = wasmtime.Store(engine), wasmtime.Linker(engine)
        store.set_limits(self.memory_bytes, _MOST_TABLE_ENTRIES, instances=1, tables=4, memories=1)
        store.set_wasi(self._view(root))
        linker.define_wasi()
        linker.allow_shadowing = True  # Wasmtime's own traps on an exit code above 125
        takes_a_code = wasmtime.FuncType([wasmtime.ValType.i32()], [])
        linker.define_func("wasi_snapshot_preview1", "proc_exit", takes_a_code, os._exit)
        start = linker.instantiate(store, module).exports(store).get("_start")
        if not isinstance(start, wasmtime.Func):
            raise _Failure(_CANNOT_RUN, "the module exports no function _start")
        return store, start

    def _engine(self) -> wasmtime.Engine:
        config = wasmtime.Config()
        config.parallel_compilation = False  # a thread for each core of the node, each with a heap
        config.wasm_threads = False  # shared memories escape the limit
        if self.cache_config:
            with contextlib.suppress(wasmtime.WasmtimeError):
                config.cache = self.cache_config
        return wasmtime.Engine(config)

    def _view(self, root: Root) -> wasmtime.WasiConfig:
        view = wasmtime.WasiConfig()
        view.argv = self.arguments
        view.env = list({"TMPDIR": root.path, **self.env, "PWD": self.cwd}.items())
        view.inherit_stdin()
        view.inherit_stdout()
        view.inherit_stderr()
        # By descriptor: another module could swap the folder for a link.
        with root.locate(root.interpret(self.cwd)) as place, place.entered() as folder:
            view.preopen_dir(f"/proc/self/fd/{folder}", ".")
        view.preopen_dir(root.path, root.path)
        return view

    def _source(self, root: Root) -> bytes:
        """A path in the workspace; or a name in its bin folder, in the image, or among ours."""
        name = self.arguments[0]
        bare = "/" not in name
        places = [posixpath.join(self.cwd, name), *([f"{root.path}/bin/{name}"] if bare else [])]
        for path in (place + suffix for place in places for suffix in _SUFFIXES):
            inner = root.within(path)
            is_named_as_module = not bare or path.endswith(_SUFFIXES[1:]) or "/bin/" in path
            if inner and is_named_as_module and (source := _read(root, inner)):
                return _checked(source)
        for folder in (Path(INSTALLED), Path(__file__).parent) if bare else ():
            for suffix in _SUFFIXES[1:]:
                with contextlib.suppress(OSError):
                    return _checked((folder / f"{name}{suffix}").read_bytes())
        raise _Failure(_NOT_FOUND, f"no such WASI module in {root.path}, its bin or {INSTALLED}")

    def _time_out(self) -> None:
        self._say(f"stopped at the time limit of {self.seconds:g} s")
        os._exit(_TIMED_OUT)

    def _say(self, message: str) -> None:
        os.write(_STDERR, f"{self.arguments[0]}: {message}\n".encode(errors="replace"))


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _read(root: Root, path: str) -> bytes | None:
    try:
        with root.locate(path) as place:
            status = place.stat()
            if status is None or not stat.S_ISREG(status.st_mode):
                return None
            with open(place.open(os.O_RDONLY), "rb") as file:
                return file.read(min(status.st_size, _LARGEST_MODULE_BYTES) + 1)
    except CallError as error:
        if error.code is Code.NOT_FOUND:
            return None
        raise


def _checked(source: bytes) -> bytes:
    if len(source) > _LARGEST_MODULE_BYTES:
        raise _Failure(_CANNOT_RUN, f"a module has at most {_LARGEST_MODULE_BYTES // 2**20} MiB")
    source = source.removeprefix(b"\xef\xbb\xbf")
    if not re.match(rb"\0asm|\s*[(;]", source):
        raise _Failure(
            _CANNOT_RUN, "not a WebAssembly module, and a wasm sandbox runs nothing else"
        )
    return source
