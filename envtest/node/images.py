"""Build container images from this machine's own files, with no Docker and no registry."""

import asyncio
import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeAlias

from api.errors import SetupError
from api.model import Json
from envtest.commands import CommandFailed, run
from envtest.node.plan import PAUSE_IMAGE, PYTHON_IMAGE
from envtest.programs.cache import cache_dir, cached
from envtest.programs.kubernetes import ARCHITECTURES


class Folder(NamedTuple):
    owner: int


# By path in the image: a file to copy, the bytes of a new one, a link's target, or an empty folder.
Files: TypeAlias = Mapping[str, Path | bytes | str | Folder]

PYTHON_NAME = f"python{sysconfig.get_python_version()}"
PYTHON_LIBRARY = f"usr/local/{sys.platlibdir}/{PYTHON_NAME}"
DEFAULT_PATH = "PATH=/usr/local/bin:/usr/bin:/bin"

_RECIPE_VERSION = 3
_CONTAINERD_NAME, _OCI_NAME = "io.containerd.image.name", "org.opencontainers.image.ref.name"
_NOT_NEEDED = re.compile(
    r"(site|dist)-packages|test|idlelib|tkinter|turtledemo|ensurepip|config-.*|EXTERNALLY-MANAGED"
)
_SAVE_BY_NAME = (
    "Save it by name, as in `docker save -o FILE NAME:TAG`"
    " or `buildah push IMAGE oci-archive:FILE:NAME:TAG`."
)
_IDLE = ["/bin/sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"]


async def base_images(busybox: Path) -> list[Path]:
    """The pause image, and one with a shell and the Python that is running us."""
    sources = [(path, path.stat().st_mtime) for path in (busybox, _interpreter())]
    digest = hashlib.sha256(repr((_RECIPE_VERSION, sources)).encode()).hexdigest()[:8]
    folder = await cached(
        f"images-{digest}", lambda into: asyncio.to_thread(_build_base_images, busybox, into)
    )
    return [folder / "pause.tar", folder / "python.tar"]


async def import_image(ctr: Path, socket: str, archive: Path) -> list[str]:
    """Load a Docker or OCI archive into the node, and return the names by which pods find it."""
    images = (ctr, "--address", socket, "--namespace", "k8s.io", "images")
    try:
        with tempfile.TemporaryDirectory() as folder:
            plain = await asyncio.to_thread(_uncompressed, archive, Path(folder, "image.tar"))
            if not (names := [*filter(None, await asyncio.to_thread(_names_in, plain))]):
                raise SetupError(f"the image in {archive} has no name", _SAVE_BY_NAME)
            if tag := next((name for name in names if not re.search("[/:@]", name)), None):
                raise SetupError(f'the image in {archive} has only the tag "{tag}"', _SAVE_BY_NAME)
            await run(*images, "import", plain)
        # containerd takes an OCI archive's name as it is, and the kubelet asks for the full one.
        stored = (await run(*images, "list", "--quiet")).split()
        for name in names:
            if name in stored and name != _in_full(name):
                await run(*images, "tag", "--force", name, _in_full(name))
    except (CommandFailed, tarfile.TarError, EOFError, KeyError, ValueError) as error:
        remedy = "It must be an archive from `docker save`, Podman or buildah, not an export."
        raise SetupError(
            f"cannot import {archive}: {str(error).partition(chr(10))[0].rstrip(':')}", remedy
        ) from None
    return [_in_full(name) for name in names]


def _uncompressed(archive: Path, spare: Path) -> Path:
    """`docker save | gzip` is usual, and containerd 1.6 reads only a plain archive."""
    with tarfile.open(archive) as image:
        if isinstance(image.fileobj, io.BufferedReader):
            return archive
        with tarfile.open(spare, "w") as plain:
            for member in image:
                plain.addfile(member, image.extractfile(member) if member.isfile() else None)
    return spare


def _in_full(name: str) -> str:
    first, slash, _ = name.partition("/")
    if not (slash and (first == "localhost" or re.search("[.:]", first))):
        name = f"docker.io/{name if slash else f'library/{name}'}"
    return name if re.search("[:@]", name.rpartition("/")[2]) else f"{name}:latest"


def _names_in(archive: Path) -> list[str]:
    """A recent `docker save` writes both files. containerd then goes by the OCI index."""
    with tarfile.open(archive) as image:
        files = {PurePosixPath(member.name): member for member in image if member.isfile()}

        def read(name: str) -> Any:
            content = image.extractfile(files[PurePosixPath(name)])
            assert content
            return json.load(content)

        if PurePosixPath("index.json") not in files:
            return [tag for each in read("manifest.json") for tag in each.get("RepoTags") or ()]
        notes = (each.get("annotations", {}) for each in read("index.json")["manifests"])
        return [each.get(_CONTAINERD_NAME) or each.get(_OCI_NAME, "") for each in notes]


def _build_base_images(busybox: Path, folder: Path) -> None:
    shell = shell_files(busybox)
    config = {"Cmd": _IDLE, "Env": [DEFAULT_PATH]}
    write_image(folder / "pause.tar", PAUSE_IMAGE, [shell], config)
    write_image(folder / "python.tar", PYTHON_IMAGE, [python_files(), shell], config)


def shell_files(busybox: Path) -> Files:
    listed = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True)
    links: Files = {f"bin/{applet}": "busybox" for applet in listed.stdout.split()}
    return {**links, "bin/busybox": busybox, **shared_libraries([busybox])}


def python_files() -> Files:
    """The interpreter and standard library, moved to /usr/local.

    As an image's first layer it is unpacked only once on a node.
    """
    library = Path(sysconfig.get_path("stdlib"))
    tops = (top for top in library.iterdir() if not _NOT_NEEDED.fullmatch(top.name))
    sources = [path for top in tops for path in files_under(top) if ".opt-" not in path.name]
    modules = {f"{PYTHON_LIBRARY}/{path.relative_to(library)}": path for path in sources}
    return {
        **modules,
        **shared_libraries([_interpreter(), *(path for path in sources if path.suffix == ".so")]),
        f"usr/local/bin/{PYTHON_NAME}": _interpreter(),
        "usr/local/bin/python3": PYTHON_NAME,
        "usr/local/bin/python": PYTHON_NAME,
    }


def files_under(path: Path) -> Iterator[Path]:
    return (found for found in (path, *path.rglob("*")) if found.is_file())


def shared_libraries(programs: list[Path], *, with_unpacked: bool = False) -> Files:
    """What `programs` load: the loader at its own path, and the rest beside the C library."""
    unpacked = ":".join(map(str, cache_dir().glob("apt-*/root/usr/lib/*-linux-*")))
    env = os.environ | ({"LD_LIBRARY_PATH": unpacked} if with_unpacked and unpacked else {})
    ldd = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False, env=env)
    report = ldd.stdout
    by_name = dict(re.findall(r"^\t([^/\s]+) => (/.+) \(0x", report, re.MULTILINE))
    loaders = re.findall(r"^\t(/\S+)(?: => \S+)? \(0x", report, re.MULTILINE)
    searched = Path(by_name.get("libc.so.6", "/lib/libc.so.6")).parent.relative_to("/")
    libraries = {f"{searched}/{name}": Path(path) for name, path in by_name.items()}
    return libraries | {loader.lstrip("/"): Path(loader) for loader in loaders}


def write_image(archive: Path, tag: str, layers: Iterable[Files], config: Json) -> None:
    """Write what `docker save` would."""
    with (
        tarfile.open(archive, "w") as image,
        tempfile.TemporaryDirectory(dir=archive.parent) as tmp,
    ):
        digests = []
        for files in layers:
            layer = Path(tmp, "layer.tar")
            _write_layer(layer, files)
            with layer.open("rb") as content:
                digests.append(hashlib.file_digest(content, "sha256").hexdigest())
            image.add(layer, f"{digests[-1]}.tar")
        description = {
            "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]},
        }
        names = [f"{digest}.tar" for digest in digests]
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": names}]
        _add(image, "config.json", json.dumps(description).encode())
        _add(image, "manifest.json", json.dumps(manifest).encode())


def _write_layer(path: Path, files: Files) -> None:
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as layer:
        for name in sorted(folders | {"tmp"}):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755
            layer.addfile(entry)
        for name, source in sorted(files.items()):
            _add(layer, name, source)


def _add(tar: tarfile.TarFile, name: str, source: Path | bytes | str | Folder) -> None:
    entry = tarfile.TarInfo(name)
    entry.mode = 0o755
    if isinstance(source, Folder):
        entry.type, entry.uid, entry.gid = tarfile.DIRTYPE, source.owner, source.owner
    elif isinstance(source, str):
        entry.type, entry.linkname = tarfile.SYMTYPE, source
    elif isinstance(source, Path):
        entry.mtime = int(source.stat().st_mtime)  # or Python would distrust its .pyc files
        entry.mode = 0o755 if os.access(source, os.X_OK) else 0o644
        source = source.read_bytes()
    content = source if isinstance(source, bytes) else b""
    entry.size = len(content)
    tar.addfile(entry, io.BytesIO(content))


def _interpreter() -> Path:
    return Path(sys.executable).resolve()
