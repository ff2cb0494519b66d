"""Runs the real `sandbox-archiver` as a process, on a folder laid out like its pod."""

import asyncio
import contextlib
import json
import os
import signal
import sys

from obstore.store import S3Store

from envtest.programs.conda import restic_program
from envtest.storage import BUCKET
from tests.support import ROOT


def objects_of(keys, tenant):
    return S3Store(
        BUCKET,
        prefix=tenant,
        endpoint=keys.endpoint,
        access_key_id=keys.settings["accessKeyId"],
        secret_access_key=keys.settings["secretAccessKey"],
        client_options={"allow_http": True},
    )


async def run_archiver(
    root, namespace, settings, *arguments, content="{}", at_step=None, prefix=(), **env
):
    """Return its exit code, termination message and outcome. Each step waits for `at_step`."""
    for folder in ("secret", "given"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    if not (writable := root / "writable").is_symlink():
        writable.symlink_to("volumes")
    for stale in (*(root / "secret").iterdir(), outcome := root / f"outcome-{arguments[0]}"):
        stale.unlink(missing_ok=True)
    for name, value in settings.items():
        (root / "secret" / name).write_bytes(value if isinstance(value, bytes) else value.encode())
    (root / "given/objects.json").write_text(content)
    module = "tests.support.stepping" if at_step else "dataplane.archiver.main"
    process = await asyncio.create_subprocess_exec(
        *prefix,
        *(sys.executable, "-m", module, f"--namespace={namespace}"),
        *(f"--root={root}", f"--outcome-file={outcome}", *arguments),
        env={"PATH": str((await restic_program()).parent), "PYTHONPATH": str(ROOT), **env},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    line = b""
    try:
        async for line in process.stdout:
            if at_step and line.startswith(b"step: "):
                await at_step(line.split()[1].decode(), process)
                if not process.stdin.is_closing():
                    process.stdin.write(b"\n")
        code = await process.wait()
    finally:
        kill(process)
    if code < 0:
        return 128 - code, "", {}
    return code, outcome.read_text(), json.loads(line)


def kill(process):
    """With its restic, as when a container ends."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
