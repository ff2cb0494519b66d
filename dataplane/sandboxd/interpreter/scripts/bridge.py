"""Starts a Jupyter kernel, and carries cells between it and sandboxd. The image's Python runs this.

Its arguments are modules to import. A line of input is a cell as JSON, and an empty line interrupts
the cell that runs. It prints a line of JSON for each output. A NUL says that it is ready for more.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any, NoReturn

import zmq
from jupyter_client.blocking.client import BlockingKernelClient

_STDIN = 0
_EXTENSION = "sandboxd_kernel"
# With -m, a file such as re.py in the working folder would stand in for Python's own.
_LAUNCH = "import sys; del sys.path[0]; import ipykernel.kernelapp as k; k.launch_new_instance()"
_KEPT_ERROR_BYTES = 2000
_LAST_ERRORS_SECONDS = 1
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.sandboxd.data+json": "data",
    "application/vnd.sandboxd.chart+json": "chart",
}

_writing = threading.Lock()


class Bridge:
    def __init__(self, folder: str) -> None:
        # Sockets in a folder, so that no port of the sandbox leads to the kernel.
        self._client: Any = BlockingKernelClient(transport="ipc", ip=f"{folder}/socket")
        self._client.connection_file = f"{folder}/connection.json"
        self._client.context.setsockopt(zmq.RCVHWM, 0)  # or a slow reader would lose output
        self._client.write_connection_file()
        self._kernel = subprocess.Popen(
            [
                *(sys.executable, "-c", _LAUNCH, "-f", self._client.connection_file),
                *("--HistoryManager.enabled=False", f"--ipython-dir={folder}"),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "JPY_PARENT_PID": str(os.getpid())},
            preexec_fn=os.setpgrp,  # an interrupt is for it and its children, as in a terminal
        )
        self._folder, self._last_errors = folder, b""
        self._input, self._cell = b"", ""
        self._variables: dict[str, str] = {}
        self._has_begun = self._is_interrupted = False
        # Not a SIGCHLD handler: Python never runs one whose signal comes just before a poll.
        threading.Thread(target=self._end_with_kernel, daemon=True).start()

    def serve(self, imports: list[str]) -> None:
        client, poller = self._client, zmq.Poller()
        self._prepare(imports)
        handlers = {
            _STDIN: self._read_input,
            client.shell_channel.socket: client.shell_channel.get_msg,
            client.iopub_channel.socket: lambda: self._pass_on(client.iopub_channel.get_msg()),
        }
        for source in handlers:
            poller.register(source, zmq.POLLIN)
        _write(b"\0")
        while True:
            for source, _ in poller.poll():
                handlers[source]()

    def _prepare(self, imports: list[str]) -> None:
        self._client.start_channels(stdin=False, hb=False, control=False)
        self._client.wait_for_ready()
        path = os.path.join(os.path.dirname(__file__), "kernel.py")
        load = (
            f"__import__('runpy').run_path({path!r}, run_name={_EXTENSION!r})['load']({imports!r})"
        )
        reply = self._client.execute(load, silent=True, reply=True)["content"]
        if reply["status"] != "ok":
            self._end(f"{reply['ename']}: {reply['evalue']}")

    def _end_with_kernel(self) -> None:
        reading = threading.Thread(target=self._read_errors, daemon=True)
        reading.start()
        code, said = self._kernel.wait(), ""
        if code == 1:
            reading.join(_LAST_ERRORS_SECONDS)  # a child of the kernel's may keep the pipe open
            said = self._last_errors.decode(errors="replace").strip()
        self._end(said or (signal.strsignal(-code) if code < 0 else f"it exited with {code}"))

    def _read_errors(self) -> None:
        assert self._kernel.stderr
        while chunk := os.read(self._kernel.stderr.fileno(), 65536):
            self._last_errors = (self._last_errors + chunk)[-_KEPT_ERROR_BYTES:]

    def _end(self, why: str | None) -> NoReturn:
        _writing.acquire()  # so that the last line is whole
        try:
            shutil.rmtree(self._folder, ignore_errors=True)
            print(why or "", file=sys.stderr, flush=True)
        finally:
            os._exit(1)  # ZeroMQ would wait to deliver what no kernel will take

    def _read_input(self) -> None:
        if not (chunk := os.read(_STDIN, 2**20)):
            self._end(None)
        *lines, self._input = (self._input + chunk).split(b"\n")
        for line in lines:
            if line:
                self._execute(**json.loads(line))
            else:
                self._is_interrupted = True
                self._interrupt_if_due()

    def _execute(self, code: str, env: dict[str, str]) -> None:
        if env != self._variables:
            self._variables = env
            change = f"__import__('IPython').get_ipython().set_variables({env!r})"
            self._client.execute(change, silent=True)
        self._has_begun = self._is_interrupted = False
        self._cell = self._client.execute(code, allow_stdin=False, stop_on_error=False)

    def _interrupt_if_due(self) -> None:
        """A kernel ignores the signal until it has begun the cell."""
        if self._cell and self._has_begun and self._is_interrupted:
            with contextlib.suppress(ProcessLookupError):  # it has just died
                os.killpg(self._kernel.pid, signal.SIGINT)

    def _pass_on(self, message: dict[str, Any]) -> None:
        if not self._cell or message["parent_header"].get("msg_id") != self._cell:
            return
        kind, content = message["msg_type"], message["content"]
        if kind == "execute_input":
            self._has_begun = True
            self._interrupt_if_due()
        if output := _output_of(kind, content):
            _write(json.dumps(output).encode() + b"\n")
        elif content.get("execution_state") == "idle":
            self._cell = ""
            _write(b"\0")


def _output_of(kind: str, content: dict[str, Any]) -> dict[str, Any] | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        trace = _COLOURS.sub("", "\n".join(content["traceback"]))
        return {
            "type": kind,
            "name": content["ename"],
            "value": content["evalue"],
            "traceback": trace,
        }
    if kind in ("execute_result", "display_data", "update_display_data"):
        bundle = content["data"]
        known = {name: bundle.pop(mime) for mime, name in _FORMATS.items() if mime in bundle}
        is_main = kind == "execute_result"
        return {"type": "result", **known, "extra": bundle, "is_main_result": is_main}
    return None


def _write(data: bytes) -> None:
    with _writing:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    Bridge(tempfile.mkdtemp(prefix=".kernel-")).serve(sys.argv[1:])
