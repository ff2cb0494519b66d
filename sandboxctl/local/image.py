"""Our images for the local node, from the packages that are running us."""

import asyncio
import compileall
import re
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata, resources
from importlib.util import cache_from_source
from pathlib import Path

import certifi

from api.sandboxes.egress import GATEWAY
from api.sandboxes.images import (
    CONTROL_USER,
    INTERPRETER_IMAGE,
    PORTABLE_RUNTIME,
    RUNTIME_IMAGE,
    RUNTIME_USER,
    WORKSPACE,
)
from envtest.commands import run
from envtest.node.images import (
    DEFAULT_PATH,
    PYTHON_LIBRARY,
    Files,
    Folder,
    files_under,
    python_files,
    shared_libraries,
    shell_files,
    write_image,
)
from envtest.programs.debian import system_programs
from sandboxctl.install.manifests import IMAGE
from sandboxctl.install.proxies import ROUTER
from sandboxctl.local.packages import packages_path
from sandboxctl.local.tools import ensurepip_files, tool_files, tool_programs

_CONTROL_PACKAGES = ("api", "controller", "dataplane", "informers", "workqueue")
CONTROL_DEPENDENCIES = (
    "aiohttp",
    "aiohttp-socks",
    "cachetools",
    "certifi",
    "cryptography",
    "dnspython",
    "h11",
    "h2",
    "kubernetes",
    "lazy-loader",
    "msgspec",
    "obstore",
    "prometheus-client",
    "protobuf",
    "python-socks",
    "pyyaml",
    "structlog",
    "uvloop",
    "wsproto",
)
RUNTIME_DEPENDENCIES = (
    "aiohttp",
    "asyncinotify",
    "grpclib",
    "lazy-loader",
    "msgspec",
    "protobuf",
    "setproctitle",
    "wasmtime",
)
INTERPRETER_DEPENDENCIES = ("e2b-charts", "ipykernel", "matplotlib", "pandas")
# Of the official client we use only the kubeconfig loaders.
_UNUSED = re.compile(
    r"\.\./|(pandas|numpy|matplotlib|mpl_toolkits)/(\w+/)*tests/|debugpy/"
    r"|kubernetes/(aio/|client/(api|models)/(?!__init__))|.*\.(c|h|pyc|pyi|pyx|pxd|pxi)$"
)

# Isolated, so that no file in the working folder can stand in for a module.
_LAUNCHER = """#!/usr/local/bin/python3 -I
import sys
sys.path.insert(0, "/{site}")
from {module} import main
sys.exit(main())
"""
_PIP = b'#!/bin/sh\nexec python3 -m pip "$@"\n'


def build_control_image(archive: Path, restic: Path | None = None) -> None:
    """The controller, the proxies and the archiver. Like the Dockerfile's, but it lacks tracing."""
    site = f"{PYTHON_LIBRARY}/site-packages"
    config = {
        "Entrypoint": ["python3", "-m", "controller.cmd.main"],
        "Env": [DEFAULT_PATH, f"PYTHONPATH=/{site}"],
        "User": f"{CONTROL_USER}:{CONTROL_USER}",
    }
    ours = {
        **_our_files(_CONTROL_PACKAGES, site),
        **_command(ROUTER, "dataplane.router.main", site),
        **_command(GATEWAY, "dataplane.egress.main", site),
        **_command("sandbox-dns", "dataplane.dns.main", site),
        **_command("sandbox-archiver", "dataplane.archiver.main", site),
        "etc/ssl/certs/ca-certificates.crt": Path(certifi.where()),
        **({"usr/local/bin/restic": restic} if restic else {}),
    }
    write_image(
        archive, IMAGE, [python_files(), library_files(CONTROL_DEPENDENCIES, site), ours], config
    )


def build_operator_image(
    archive: Path, name: str, module: Path, dependencies: Sequence[str]
) -> None:
    """An image that runs an author's package or file with `python -m`."""
    site = f"{PYTHON_LIBRARY}/site-packages"
    config = {
        "Entrypoint": ["python3", "-m", module.stem],
        "Env": [DEFAULT_PATH, f"PYTHONPATH=/{site}"],
        "User": f"{CONTROL_USER}:{CONTROL_USER}",
    }
    paths = files_under(module) if module.is_dir() else [module]
    ours = {
        **_our_files(_CONTROL_PACKAGES, site),
        **{f"{site}/{path.relative_to(module.parent)}": path for path in paths},
        "etc/ssl/certs/ca-certificates.crt": Path(certifi.where()),
    }
    libraries = library_files([*CONTROL_DEPENDENCIES, *dependencies], site)
    write_image(archive, name, [python_files(), libraries, ours], config)


async def build_interpreter_image(archive: Path) -> None:
    path, site = await packages_path(INTERPRETER_DEPENDENCIES), f"{PYTHON_LIBRARY}/site-packages"
    libraries = await asyncio.to_thread(library_files, INTERPRETER_DEPENDENCIES, site, path)
    await build_runtime_image(archive, INTERPRETER_IMAGE, libraries)


async def build_runtime_image(archive: Path, name: str = RUNTIME_IMAGE, *more: Files) -> None:
    """Like the Dockerfile's, but of this machine's own tools, with busybox for the rarer ones."""
    busybox, tools = (await system_programs())["busybox"], await tool_programs()
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        await run(sys.executable, "-m", "dataplane.sandboxd.portable", folder)
        portable = {
            f"{PORTABLE_RUNTIME.lstrip('/')}/{path.relative_to(folder)}": path
            for path in files_under(Path(folder))
        }
        layers = [shell_files(busybox), tool_files(tools), portable]
        await asyncio.to_thread(_write_runtime_image, archive, name, layers, more)


def _write_runtime_image(
    archive: Path, name: str, tools: Sequence[Files], more: Sequence[Files]
) -> None:
    site, user = "opt/sandboxd", RUNTIME_USER  # where the sandbox's own Python does not look
    config = {
        "Entrypoint": ["sandboxd"],
        "Env": [f"{DEFAULT_PATH}:{WORKSPACE}/.local/bin", f"HOME={WORKSPACE}", "LANG=C.UTF-8"],
        "User": f"{user}:{user}",
        "WorkingDir": WORKSPACE,
    }
    accounts = f"root:x:0:0::/:/bin/sh\nagent:x:{user}:{user}::{WORKSPACE}:/bin/bash\n"
    ours: Files = {
        **_our_files(["api", "controller", "dataplane"], site),
        **_command("sandboxd", "dataplane.sandboxd.__main__", site),
        WORKSPACE.lstrip("/"): Folder(owner=user),
        "app": WORKSPACE,
        "home/user": WORKSPACE,
        "etc/passwd": accounts.encode(),
        "etc/group": f"root:x:0:\nagent:x:{user}:\n".encode(),
        **library_files(["pip"], f"{PYTHON_LIBRARY}/site-packages"),
        **ensurepip_files(),
        **dict.fromkeys(("usr/local/bin/pip", "usr/local/bin/pip3"), _PIP),
        "etc/ssl/certs/ca-certificates.crt": Path(certifi.where()),
        "usr/lib/ssl/cert.pem": "/etc/ssl/certs/ca-certificates.crt",
    }
    layers = [python_files(), *tools, library_files(RUNTIME_DEPENDENCIES, site), ours]
    write_image(archive, name, [*layers, *more], config)


def _command(name: str, module: str, site: str) -> Files:
    return {f"usr/local/bin/{name}": _LAUNCHER.format(site=site, module=module).encode()}


def _our_files(packages: Sequence[str], site: str) -> Files:
    files: dict[str, Path] = {}
    for package in packages:
        folder = Path(str(resources.files(package)))
        files |= {f"{site}/{path.relative_to(folder.parent)}": path for path in files_under(folder)}
    return _with_bytecode(files)


def library_files(names: Sequence[str], site: str, search: list[str] = sys.path) -> Files:
    files: dict[str, Path] = {}
    pending, seen = list(names), set()
    while pending:
        distribution = next(iter(metadata.distributions(name=pending.pop(), path=search)), None)
        # One that is absent is needed only on another platform or Python.
        if distribution is None or distribution.name in seen:
            continue
        seen.add(distribution.name)
        needs = (need for need in distribution.requires or () if not re.search(r"extra\s*==", need))
        pending += [re.split(r"[^-\w.]", need, maxsplit=1)[0] for need in needs]
        wanted = (file for file in distribution.files or () if not _UNUSED.match(str(file)))
        files |= {
            f"{site}/{file}": path for file in wanted if (path := Path(file.locate())).is_file()
        }
    needed = shared_libraries([path for path in files.values() if path.suffix == ".so"])
    return {**needed, **_with_bytecode(files)}


def _with_bytecode(files: dict[str, Path]) -> Files:
    """Not every installer makes it, and a pod that lacks it compiles at each start."""
    compiled = {}
    for name, path in files.items():
        if path.suffix == ".py" and compileall.compile_file(path, quiet=2):
            cached = Path(cache_from_source(path))
            compiled[f"{name.rpartition('/')[0]}/__pycache__/{cached.name}"] = cached
    return files | compiled
