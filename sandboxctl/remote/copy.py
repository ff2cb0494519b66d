"""Copy files and folders into and out of a sandbox. What the sandbox says is never trusted."""

import contextlib
import os
import posixpath
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO
from urllib.parse import quote

import aiohttp
import msgspec

from api import SetupError
from sandboxctl.output import printable
from sandboxctl.remote.client import RefusedBySandboxd, SandboxdClient
from sandboxctl.remote.errors import Refused
from sandboxctl.remote.tar_pipe import TarPipe

_OWN_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/[0-9]+")
_RAW = {"Content-Type": "application/octet-stream"}
_DEEPEST = 100
_VOLUMES_OWN = "lost+found"  # only root may read it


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
    """As with `cp -r`, a destination that is a folder gets the source inside it.

    A folder goes through `tar`. Where the sandbox has none, as under wasm, each file is a request.
    """

    sandboxd: SandboxdClient
    warn: Callable[[str], None]
    failures: int = 0

    async def upload(self, source: str, destination: str) -> None:
        remote = await self._from_root(destination)
        there = await self._entry(remote)
        if destination.endswith("/") or (there and there.type == "directory"):
            remote = posixpath.join(remote, _last_name(source))
        if Path(source).is_dir():
            children = await self._make_folder(Path(source), remote)
            if await TarPipe(self.sandboxd, remote).send(Path(source), children):
                return
        await self._upload(Path(source), remote)

    async def download(self, source: str, destination: str) -> None:
        remote, local = await self._from_root(source), Path(destination)
        if (entry := await self._entry(remote)) is None:
            raise SetupError(f"the sandbox has no {source}", "List its files with `ls` in `exec`.")
        if destination.endswith("/") or local.is_dir():
            local /= _last_name(source)
        if entry.type == "directory":
            own = await self._entry(posixpath.join(remote, _VOLUMES_OWN))
            without = _VOLUMES_OWN if own else None
            with _locally(local):
                local.mkdir(int(entry.mode, 8) & 0o777 | 0o700, parents=True, exist_ok=True)
                if await TarPipe(self.sandboxd, remote).receive(local, without, self.warn):
                    return
        await self._download(remote, entry, local)
        if self.failures:
            raise SetupError(f"{self.failures} of the files could not be read", "The rest arrived.")

    async def _upload(self, source: Path, remote: str) -> None:
        with _locally(source):
            mode = source.stat().st_mode
        if stat.S_ISDIR(mode):
            await self._upload_folder(source, remote)
        elif stat.S_ISREG(mode):
            with _locally(source), source.open("rb") as file:
                await self._put(remote, f"mode={mode & 0o777:o}", file)
        else:
            raise SetupError(
                f"{source} is not a regular file", "Pipe it through `sandboxctl exec`."
            )

    async def _make_folder(self, source: Path, remote: str) -> list[Path]:
        """Returns what is to go in it."""
        with _locally(source):
            children, mode = sorted(source.iterdir()), source.stat().st_mode & 0o777
        await self._put(remote, f"type=directory&parents=true&mode={mode | 0o700:o}")
        return children

    async def _upload_folder(self, source: Path, remote: str) -> None:
        for child in await self._make_folder(source, remote):
            if child.is_symlink() or not (child.is_dir() or child.is_file()):
                self.warn(f"skipped {child}: a link or a special file")
            else:
                await self._upload(child, posixpath.join(remote, child.name))

    async def _put(self, remote: str, query: str, content: BinaryIO | None = None) -> None:
        async with self.sandboxd.request(
            "PUT", _path_of(remote, query), data=content, headers=_RAW
        ):
            pass

    async def _download(self, remote: str, entry: _Entry, local: Path) -> None:
        mode = int(entry.mode, 8) & 0o777
        if entry.type != "directory":
            await self._download_file(remote, mode, local)
            return
        if remote.count("/") > _DEEPEST:
            raise SetupError(f"folders are nested over {_DEEPEST} deep", "Copy an archive of them.")
        with _locally(local):
            local.mkdir(mode | 0o700, parents=True, exist_ok=True)
        for child in (await self._list(remote)).entries:
            inner = posixpath.join(remote, child.name)
            if "\N{REPLACEMENT CHARACTER}" in child.name and await self._entry(inner) is None:
                self.warn(f"{printable(inner)}: its name is not UTF-8")
                self.failures += 1
                continue
            if child.link or (local / child.name).is_symlink():
                self.warn(f"skipped {printable(inner)}: a link, there or here")
                continue
            try:
                await self._download(inner, child, local / child.name)
            except RefusedBySandboxd as error:
                self.warn(error.cause)
                self.failures += 1

    async def _download_file(self, remote: str, mode: int, local: Path) -> None:
        async with self.sandboxd.request("GET", _path_of(remote)) as response:
            with _locally(local), _replacing(local, mode) as file:
                async for chunk in response.content.iter_any():
                    file.write(chunk)

    async def _from_root(self, path: str) -> str:
        """`sandboxd` would put /tmp/a under its root, which is not what a person means."""
        relative = posixpath.normpath(re.sub("^~(/|$)", "./", path))
        if path.startswith("/"):
            relative = posixpath.relpath(path, await self._root_as_in(relative))
        if relative.partition("/")[0] == "..":
            raise SetupError(
                f"{path} is outside the sandbox's workspace",
                "Use a path in it, or pipe the file through `sandboxctl exec`.",
            )
        return "" if relative == "." else relative

    async def _root_as_in(self, path: str) -> str:
        """The root may have a second name, such as /app."""
        root, top = posixpath.join("/", (await self._list("")).path), "/" + path.split("/")[1]
        if top != "/" and not f"{root}/".startswith(f"{top}/"):
            with contextlib.suppress(RefusedBySandboxd, Refused):
                if (await self._list(top)).path == root:
                    return top
        return root

    async def _entry(self, remote: str) -> _Entry | None:
        try:
            return await self.sandboxd.json("GET", _path_of(remote, "stat=true"), _Entry)
        except RefusedBySandboxd as refused:
            if refused.status == 404:
                return None
            raise

    async def _list(self, remote: str) -> _Listing:
        return await self.sandboxd.json("GET", _path_of(remote), _Listing)


def _path_of(remote: str, query: str = "") -> str:
    return f"/v1/files/{quote(remote, errors='surrogateescape')}?{query}"


def _last_name(path: str) -> str:
    """Empty for `folder/.`, which means the folder's contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


@contextlib.contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    if _OWN_STREAM.fullmatch(str(path)) or (path.exists() and not path.is_file()):
        with path.open("ab") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".sandboxctl-{secrets.token_hex(4)}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _locally(path: Path) -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError:  # some of which are OSErrors too
        raise
    except OSError as error:
        raise SetupError(f"{printable(str(path))}: {error.strerror}", "Check the path.") from None
