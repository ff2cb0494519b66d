"""Unpack a tar archive. Each member goes through `Files`, and so stays in the root."""

import contextlib
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator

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
        try:
            with tarfile.open(fileobj=archive) as tar:
                for count, member in enumerate(tar, 1):
                    _check(member, count)
                files.make_folder(folder, parents=True, mode=None)
                for member in tar.getmembers():
                    _unpack(tar, member, files, folder)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            cause = str(error).partition(":")[0]
            raise Refused(Code.INVALID_ARGUMENT, f"not a whole tar archive: {cause}") from None


def _check(member: tarfile.TarInfo, count: int) -> None:
    if count > _MOST_MEMBERS:
        raise Refused(Code.INVALID_ARGUMENT, f"an archive may have {_MOST_MEMBERS} members at most")
    for name in (member.name, member.linkname if member.islnk() else ""):
        if name.startswith("/") or ".." in name.split("/"):
            raise Refused(Code.PERMISSION_DENIED, f"{name}: outside the folder to unpack into")
    if member.isdev():
        raise Refused(Code.INVALID_ARGUMENT, f"{member.name}: a device or a pipe")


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
