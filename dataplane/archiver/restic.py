"""One archive's restic repository. Nothing else uses it, so it needs no locks."""

import collections
import contextlib
import json
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from dataplane.archiver import Failure
from dataplane.archiver.owners import Owners
from dataplane.archiver.storage import Storage

_PROBE_SECONDS = 3
_CHECK_SECONDS = 20
_MOST_FAILED_PROBES = 3  # restic itself may be why storage is slow
_NO_REPOSITORY, _WRONG_PASSWORD, _FILES_UNREAD = 10, 12, 3
_SIGNS_OF_DAMAGE = (
    "ciphertext verification failed",
    "invalid data returned",
    "wrong data returned",
    "does not exist",
    "not found in",
    "no matching ID",
    "repository contains errors",
    "is damaged",
    "too short",
)


class Repository:
    def __init__(
        self, storage: Storage, path: str, root: Path, check_storage: Callable[[], object]
    ) -> None:
        """restic would wait a quarter of an hour for storage that `check_storage` finds gone."""
        self._root, self._check_storage = root, check_storage
        place = f"{storage.endpoint}/{storage.bucket}/{storage.prefix}/{path}"
        self._command = ["restic", "--no-cache", "--no-lock", "--quiet", f"--repo=s3:{place}"]
        self._command += ["--option=s3.bucket-lookup=path"]
        if storage.certificate:
            self._command.append(f"--cacert={storage.certificate}")
        keys = {
            "AWS_ACCESS_KEY_ID": storage.key_id,
            "AWS_SECRET_ACCESS_KEY": storage.key,
            "AWS_SESSION_TOKEN": storage.session_token,
        }
        self._environment = {
            **os.environ,
            **(keys if storage.key_id else {}),
            "AWS_DEFAULT_REGION": storage.region,
            "AWS_REGION": storage.region,  # which chooses the token service
            "RESTIC_PASSWORD": storage.password,
        }

    def require_reachable(self) -> None:
        """For one that does not exist. restic has its own ways to find a host and to log in."""
        with self._output_of("cat", "config", expected=_NO_REPOSITORY, seconds=_CHECK_SECONDS):
            pass

    def create(self) -> None:
        self._run("init", "--repository-version=2")

    def back_up(self, *paths: str) -> tuple[str, int]:
        """Return the snapshot's ID, and its size."""
        output = self._run("backup", "--json", "--host=sandbox", "--", *paths)
        summary = json.loads(output.splitlines()[-1])
        return summary["snapshot_id"], summary["total_bytes_processed"]

    def verify(self) -> None:
        self._run("check", "--read-data")

    def restore(self, snapshot: str, folder: str) -> None:
        """Over whatever an earlier attempt left."""
        options = ("--delete", "--sparse", "--exclude-xattr=security.selinux")  # that is the node's
        self._run("restore", *options, f"--target={folder}", f"{snapshot}:/{folder}")

    def read(self, snapshot: str, file: str) -> bytes:
        return self._run("dump", snapshot, f"/{file}")

    def owners_in(self, snapshot: str, folder: str) -> dict[str, Owners]:
        """By the folders directly in this one."""
        found: dict[str, Owners] = collections.defaultdict(Owners)
        with self._output_of("ls", "--json", snapshot) as listing:
            for node in map(json.loads, listing):
                top, _, path = node.get("path", "").lstrip("/").partition("/")
                if top == folder and path:
                    is_device = node["type"] in ("dev", "chardev")
                    owners = found[path.partition("/")[0]]
                    owners.add(path, node["uid"], node["gid"], is_device=is_device)
        return found

    def _run(self, *arguments: str) -> bytes:
        with self._output_of(*arguments) as output:
            return output.read()

    @contextlib.contextmanager
    def _output_of(
        self, *arguments: str, expected: int = 0, seconds: float = math.inf
    ) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    [*self._command, *arguments],
                    cwd=self._root,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                )
            except FileNotFoundError:
                raise Failure("HelperFailed", "the archiver's image has no restic") from None
            if (code := self._wait(process, seconds)) is None:
                last = _ending(errors).strip().rpartition("\n")[2][-300:] or "no response"
                raise Failure("StorageUnavailable", f"restic cannot reach the storage: {last}")
            if code != expected:
                self._check_storage()
                raise _failure(arguments[0], code, _ending(errors))
            output.seek(0)
            yield output

    def _wait(self, process: subprocess.Popen[bytes], seconds: float) -> int | None:
        misses, deadline = 0, time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(_PROBE_SECONDS)
                try:
                    self._check_storage()
                    misses = 0
                except Failure:
                    if (misses := misses + 1) == _MOST_FAILED_PROBES:
                        raise
            return None
        finally:
            process.kill()
            process.wait()


def _ending(errors: IO[bytes]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 8192))
    text = errors.read().decode(errors="replace")
    print(text, flush=True)
    return text


def _failure(verb: str, code: int, errors: str) -> Failure:
    if code == _NO_REPOSITORY:
        return Failure("ArchiveDamaged", "the archive's repository is gone from storage")
    if code == _WRONG_PASSWORD:
        return Failure("WrongPassword", "the Secret's password does not open the archive")
    if code < 0:
        return Failure("HelperFailed", f"restic {verb} was killed by signal {-code}")
    lines = [_plain(line) for line in errors.splitlines() if line.strip()] or [f"exit code {code}"]
    if code == _FILES_UNREAD:
        return Failure("FilesUnreadable", f"some files cannot be read: {lines[0]}")
    for line in lines:
        if verb != "backup" and any(sign in line for sign in _SIGNS_OF_DAMAGE):
            return Failure("ArchiveDamaged", f"the archive is damaged: {line}")
    return Failure("HelperFailed", f"restic {verb} failed: {lines[0]}")


def _plain(line: str) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        report = json.loads(line)
        line = report.get("message") or report["error"]["message"]
    return line.strip()[:300]
