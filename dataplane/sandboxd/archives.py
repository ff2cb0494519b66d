"""Unpack a tar archive. Each member goes through `Files`, and so stays in the root."""

import contextlib
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import BinaryIO

from dataplane.sandboxd.errors import Code, Refused
from dataplane.sandboxd.files import Files

_CHUNK_BYTES = 512 * 1024
_MOST_MEMBERS = 200_000


@contextlib.contextmanager
def unpacking(files: Files, folder: str) -> Iterator[Callable[[bytes], object]]:
    """Blocks. Nothing is unpacked until the whole archive has come and been checked."""
    with files.scratch() as archive:
        yield archive.write
        archive.seek(0)
        with _checked(archive) as tar:
            files.make_folder(folder, parents=True, mode=None)
            for member in tar.getmembers():
                _unpack(tar, member, files, folder)


def _checked(archive: BinaryIO) -> tarfile.TarFile:
    try:
        tar = tarfile.open(fileobj=archive)  # noqa: SIM115
        _check_members(tar)
        # tarfile takes a damaged header for the end, and stops short of a compressor's checksum.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("its end is missing or damaged")
        while tar.fileobj.read(_CHUNK_BYTES):
            pass
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).partition(":")[0]
        raise Refused(Code.INVALID_ARGUMENT, f"not a whole tar archive: {cause}") from None
    return tar


def _check_members(tar: tarfile.TarFile) -> None:
    links: set[PurePosixPath] = set()
    regular: set[PurePosixPath] = set()
    for count, member in enumerate(tar, 1):
        path = PurePosixPath(member.name)
        if count > _MOST_MEMBERS:
            raise Refused(Code.INVALID_ARGUMENT, f"an archive has {_MOST_MEMBERS} members at most")
        if path.is_absolute() or ".." in path.parts or links.intersection([path, *path.parents]):
            raise Refused(Code.PERMISSION_DENIED, f"{path}: outside the folder, or behind a link")
        if member.isdev() or (member.islnk() and PurePosixPath(member.linkname) not in regular):
            raise Refused(Code.INVALID_ARGUMENT, f"{path}: a device, a pipe or a stray hard link")
        if member.issym():
            links.add(path)
            regular.discard(path)
        elif member.isfile():
            regular.add(path)


def _unpack(tar: tarfile.TarFile, member: tarfile.TarInfo, files: Files, folder: str) -> None:
    path, mode = posixpath.join(folder, member.name), member.mode & 0o777
    if member.isdir():
        files.make_folder(path, parents=True, mode=mode | 0o700)  # its files are still to come
    elif member.issym():
        files.make_link(path, member.linkname)
    elif member.islnk():
        files.copy(posixpath.join(folder, member.linkname), path, overwrite=True)
    elif content := tar.extractfile(member):
        with files.writing(path, mode) as write:
            while chunk := content.read(_CHUNK_BYTES):
                write(chunk)
