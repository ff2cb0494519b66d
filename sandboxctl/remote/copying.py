"""Copy files and folders into and out of a sandbox. What the sandbox says is never trusted."""

import contextlib
import os
import posixpath
import secrets
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from api import SetupError
from dataplane import ports
from dataplane.router.refusal import REASON_HEADER
from sandboxctl.output import printable
from sandboxctl.remote.door import Door, Refused

T = TypeVar("T")

_RAW = {"Content-Type": "application/octet-stream"}
_LARGEST_LISTING_BYTES = 64 * 2**20
_DEEPEST = 100


class _Entry(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"^(?!\.\.?\Z)[^/\x00]+\Z")]
    type: str
    mode: Annotated[str, msgspec.Meta(pattern=r"^[0-7]{1,4}\Z")] = "0644"
    link: bool = False


class _Listing(msgspec.Struct):
    path: str = ""
    entries: list[_Entry] = []


@dataclass
class Copier:
    """As with `cp -r`, a destination that is a folder gets the source inside it."""

    door: Door
    warn: Callable[[str], None]

    async def upload(self, source: Path, destination: str) -> None:
        remote = await self._from_root(destination)
        with _locally(source):
            source.stat()
        there = await self._entry(remote)
        if source.name != ".." and (
            destination.endswith("/") or (there and there.type == "directory")
        ):
            remote = posixpath.join(remote, source.name)
        await self._upload(source, remote)

    async def download(self, source: str, destination: str) -> None:
        remote, local = await self._from_root(source), Path(destination)
        if (entry := await self._entry(remote)) is None:
            raise SetupError(f"the sandbox has no {source}", "List its files with `ls` in `exec`.")
        if destination.endswith("/") or local.is_dir():
            local /= posixpath.basename(remote)
        await self._download(remote, entry, local)

    async def _upload(self, source: Path, remote: str) -> None:
        with _locally(source):
            mode = source.stat().st_mode
            children = sorted(source.iterdir()) if stat.S_ISDIR(mode) else None
            if children is None and not stat.S_ISREG(mode):
                raise OSError(0, "Not a regular file")
            file = source.open("rb") if children is None else None
        query = f"mode={mode & 0o777:o}" if file else "type=directory&parents=true"
        with file or contextlib.nullcontext():
            async with self._request("PUT", remote, query, data=file, headers=_RAW):
                pass
        for child in children or ():
            if child.is_symlink() or not (child.is_dir() or child.is_file()):
                self.warn(f"skipped {child}: a link or a special file")
            else:
                await self._upload(child, posixpath.join(remote, child.name))

    async def _download(self, remote: str, entry: _Entry, local: Path) -> None:
        if entry.type != "directory":
            await self._download_file(remote, int(entry.mode, 8) & 0o777, local)
            return
        if remote.count("/") > _DEEPEST:
            raise SetupError(f"folders are nested over {_DEEPEST} deep", "Copy an archive of them.")
        with _locally(local):
            local.mkdir(parents=True, exist_ok=True)
        for child in (await self._list(remote)).entries:
            inner = posixpath.join(remote, child.name)
            if child.link or (local / child.name).is_symlink():
                self.warn(f"skipped {printable(inner)}: a link, there or here")
            else:
                await self._download(inner, child, local / child.name)

    async def _download_file(self, remote: str, mode: int, local: Path) -> None:
        draft = local.with_name(f".sandboxctl-{secrets.token_hex(4)}")
        async with self._request("GET", remote) as response:
            try:
                with _locally(local):
                    local.parent.mkdir(parents=True, exist_ok=True)
                    with os.fdopen(
                        os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
                    ) as file:
                        async for chunk in response.content.iter_any():
                            file.write(chunk)
                    draft.replace(local)
            finally:
                with contextlib.suppress(OSError):
                    draft.unlink()

    async def _from_root(self, path: str) -> str:
        """`sandboxd` would put /tmp/a under its root, which is not what a person means."""
        relative = posixpath.normpath(path)
        if path.startswith("/"):
            relative = posixpath.relpath(path, posixpath.join("/", (await self._list("")).path))
        if relative.partition("/")[0] == "..":
            raise SetupError(
                f"{path} is outside the sandbox's workspace",
                "Use a path in it, or pipe the file through `sandboxctl exec`.",
            )
        return "" if relative == "." else relative

    async def _entry(self, remote: str) -> _Entry | None:
        try:
            return await self._read(remote, "stat=true", _Entry)
        except _NoSuchFile:
            return None

    async def _list(self, remote: str) -> _Listing:
        return await self._read(remote, "", _Listing)

    async def _read(self, remote: str, query: str, shape: type[T]) -> T:
        async with self._request("GET", remote, query) as response:
            try:
                return msgspec.json.decode(await _bounded(response), type=shape)
            except (ValueError, msgspec.DecodeError) as error:
                raise Refused(
                    f"the sandbox gave a bad listing: {error}", about_access=False
                ) from None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, remote: str, query: str = "", **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        encoded = quote(remote, errors="surrogateescape")
        url = URL(f"{self.door.base.origin()}/v1/files/{encoded}?{query}", encoded=True)
        options["headers"] = self.door.headers(ports.SANDBOXD_REST) | options.get("headers", {})
        async with self.door.http.request(
            method, url, allow_redirects=False, **options
        ) as response:
            if response.status >= 300:
                raise await _error_from(response)
            yield response


class _NoSuchFile(SetupError):
    pass


async def _bounded(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _LARGEST_LISTING_BYTES:
            raise Refused("the sandbox's answer is over 64 MiB", about_access=False)
    return bytes(body)


async def _error_from(response: aiohttp.ClientResponse) -> Exception:
    message = f"HTTP {response.status}"
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        told = msgspec.json.decode(await _bounded(response), type=dict[str, str])
        message = told.get("detail") or told.get("message") or message
    if REASON_HEADER in response.headers or response.status == 401:
        return Refused(message, about_access=response.status in (401, 403))
    kind = _NoSuchFile if response.status == 404 else SetupError
    return kind(f"in the sandbox, {printable(message)}", "That file is unchanged.")


@contextlib.contextmanager
def _locally(path: Path) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError:  # some of which are OSErrors too
        raise
    except OSError as error:
        raise SetupError(f"{printable(str(path))}: {error.strerror}", "Check the path.") from None
