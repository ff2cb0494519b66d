"""Unpack a tar archive. Each member goes through `Files`, and so stays in the root."""

import bz2
import contextlib
import gzip
import io
import lzma
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any, BinaryIO, cast

from dataplane.sandboxd.errors import CallError, Code, invalid
from dataplane.sandboxd.files import Files

_CHUNK_BYTES = 512 * 1024
_MODE_BITS = 0o1777  # no set-ID bits
_MOST_MEMBERS = 200_000
_LONGEST_NAME = 4096
_MOST_FOLDER_NAME_BYTES = 16 * 2**20  # they are kept until the end
_MOST_HEADER_BYTES = 2**20
_MOST_XZ_BYTES = 66 * 2**20  # what `xz -9` needs


def unpack(archive: BinaryIO, files: Files, folder: str) -> None:
    """Blocks. Nothing is unpacked until the whole archive has been checked."""
    try:
        _check(_Reader(archive))
    except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).partition(":")[0]
        raise invalid(f"not a whole tar archive: {cause}") from None
    files.make_folder(folder, parents=True, mode=None)
    folders = []
    for tar, member in _Reader(archive).members():
        path = posixpath.join(folder, member.name)
        _unpack(tar, member, files, folder)
        if member.isdir():
            folders.append((path, member.mode, member.mtime))
    for path, mode, modified in reversed(folders):  # last, as either would be in its files' way
        with contextlib.suppress(CallError):  # it may be a volume's top folder, which is root's
            files.set_attributes(path, mode & _MODE_BITS, modified)
    files.unlock(folder)  # whatever mode the archive gives "."


class _Reader:
    """The file that tarfile reads. Left alone, it keeps every header, however large."""

    def __init__(self, archive: BinaryIO) -> None:
        self._content = _decompressed(archive)
        self._position = 0
        self._header_bytes: int | None = None
        self.last_read = b""

    def members(self) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        self._header_bytes = 0
        with tarfile.open(fileobj=cast(IO[bytes], self), mode="r:") as tar:
            while member := tar.next():
                self._header_bytes = None
                yield tar, member
                cast(Any, tar).members.clear()
                self._header_bytes = sum(len(k) + len(v) for k, v in tar.pax_headers.items())
        self._header_bytes = None

    def read(self, size: int) -> bytes:
        if self._header_bytes is not None:
            self._header_bytes += size
            if size < 0 or self._header_bytes > _MOST_HEADER_BYTES:
                raise invalid("a member's header is over 1 MiB")
        self.last_read = self._content.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("its members overlap")
        while skipped := self._content.read(min(position - self._position, _CHUNK_BYTES)):
            self._position += len(skipped)


class _Xz(io.RawIOBase):
    """As LZMAFile, which cannot be given a limit on its dictionary."""

    def __init__(self, archive: BinaryIO) -> None:
        self._archive = archive
        self._stream = lzma.LZMADecompressor(memlimit=_MOST_XZ_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data or self._archive.read(_CHUNK_BYTES)
                if not (data := data.lstrip(b"\0")):
                    return 0
                self._stream = lzma.LZMADecompressor(memlimit=_MOST_XZ_BYTES)
            elif self._stream.needs_input and not (data := self._archive.read(_CHUNK_BYTES)):
                raise EOFError("its end is missing")
            if piece := self._stream.decompress(data, len(buffer)):
                buffer[: len(piece)] = piece
                return len(piece)


def _decompressed(archive: BinaryIO) -> io.BufferedIOBase | BinaryIO:
    archive.seek(0)
    start = archive.read(10)
    archive.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=archive, mode="rb")
    if re.fullmatch(b"BZh[1-9]1AY&SY", start):
        return bz2.BZ2File(archive)
    if start.startswith((b"\xfd7zXZ", b"\x5d\x00\x00\x80")):
        return io.BufferedReader(_Xz(archive))
    return archive


def _check(reader: _Reader) -> None:
    # By hash, to keep them small. `Files` holds each path to the root whatever this lets by.
    links: set[int] = set()
    regular: set[int] = set()
    folder_name_bytes = 0
    for count, (_, member) in enumerate(reader.members(), 1):
        if count > _MOST_MEMBERS or max(len(member.name), len(member.linkname)) > _LONGEST_NAME:
            limits = f"{_MOST_MEMBERS} members at most, and names of {_LONGEST_NAME} bytes"
            raise invalid(f"an archive has {limits}")
        folder_name_bytes += len(member.name) if member.isdir() else 0
        if folder_name_bytes > _MOST_FOLDER_NAME_BYTES:
            raise invalid("the names of an archive's folders have 16 MiB at most")
        path = PurePosixPath(member.name)
        behind_link = links and links.intersection(map(hash, (path, *path.parents)))
        if path.is_absolute() or ".." in path.parts or behind_link:
            raise CallError(Code.PERMISSION_DENIED, f"{path}: outside the folder, or behind a link")
        stray = member.islnk() and hash(PurePosixPath(member.linkname)) not in regular
        if member.ischr() or member.isblk() or stray:
            raise invalid(f"{path}: a device, or a stray hard link")
        if member.issym():
            links.add(hash(path))
            regular.discard(hash(path))
        elif member.isfile():
            regular.add(hash(path))
    # tarfile takes a damaged header for the end, and stops short of a compressor's checksum.
    if reader.last_read != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("its end is missing or damaged")
    while reader.read(_CHUNK_BYTES):
        pass


def _unpack(tar: tarfile.TarFile, member: tarfile.TarInfo, files: Files, folder: str) -> None:
    path, mode = posixpath.join(folder, member.name), member.mode & _MODE_BITS
    if member.isdir():
        files.make_folder(path, parents=True, mode=0o700)
        files.unlock(path)  # an earlier archive may have left it read-only
    elif member.issym():
        files.make_link(path, member.linkname)
    elif member.islnk():
        files.make_hard_link(path, posixpath.join(folder, member.linkname))
    elif member.isfifo():
        files.make_pipe(path)
        files.set_attributes(path, mode, member.mtime)
    elif content := tar.extractfile(member):
        with files.writing(path, mode) as write:
            while chunk := content.read(_CHUNK_BYTES):
                write(chunk)
        files.set_attributes(path, None, member.mtime)
