"""The node programs that conda-forge lacks: from PATH, or else unpacked from apt's packages.

Packages are downloaded and unpacked, never installed, so no service is enabled and dpkg's
database is untouched.
"""

import functools
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from api.errors import SetupError
from envtest.commands import CommandFailed, run
from envtest.programs.cache import cached, progress_bar

Packages: TypeAlias = Mapping[str, tuple[str, ...]]  # and the programs wanted from each

_NODE_PACKAGES = {
    "containerd": ("containerd", "containerd-shim-runc-v2", "ctr"),
    "nftables": ("nft",),
    "busybox-static": ("busybox",),
}
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_APT_CONFIG = """\
Dir::State::Lists "{scratch}/lists";
Dir::Cache "{scratch}/cache";
Debug::NoLocking "true";
APT::Sandbox::User "root";
APT::Install-Recommends "false";
Acquire::Languages "none";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
"""


async def system_programs(packages: Packages = _NODE_PACKAGES) -> dict[str, Path]:
    """Paths by program name: by default of containerd and its helpers, nft and busybox."""
    found: dict[str, Path] = {}
    lacking = {}
    for package, names in packages.items():
        paths = {name: shutil.which(name, path=_SYSTEM_PATH) for name in names}
        if all(paths.values()):
            found |= {name: Path(path) for name, path in paths.items() if path}
        else:
            lacking[package] = names
    if lacking:
        folder = await cached("apt-" + "-".join(lacking), functools.partial(_unpack, lacking))
        found |= {name: folder / "bin" / name for names in lacking.values() for name in names}
    return found


async def _unpack(packages: Packages, folder: Path) -> None:
    wanted = ", ".join(packages)
    if not shutil.which("apt-get"):
        raise SetupError(f"this machine lacks {wanted}, and has no apt", "Install them.")
    with progress_bar() as bar, tempfile.TemporaryDirectory(dir=folder) as scratch:
        task = bar.add_task(f"Fetching {wanted}", total=3)
        try:
            apt = _private_apt(Path(scratch))
            await run(*apt, "update")
            bar.advance(task)
            await run(*apt, "install", "--download-only", "--reinstall", "--yes", *packages)
            bar.advance(task)
            for archive in Path(scratch).glob("cache/archives/*.deb"):
                await run("dpkg-deb", "--extract", archive, folder / "root")
            bar.advance(task)
        except CommandFailed as error:
            raise SetupError(f"cannot fetch {wanted}: {error}", "Install them.") from None
    (folder / "bin").mkdir()
    for names in packages.values():
        for name in names:
            _expose(name, folder)


def _private_apt(scratch: Path) -> list[str | Path]:
    for subfolder in ("lists/partial", "cache/archives/partial"):
        (scratch / subfolder).mkdir(parents=True)
    (scratch / "apt.conf").write_text(_APT_CONFIG.format(scratch=scratch))
    return ["apt-get", "--quiet", "--config-file", scratch / "apt.conf"]


def _expose(name: str, folder: Path) -> None:
    """Put a program in bin/. nft needs the libraries that were unpacked beside it."""
    root, link = folder / "root", folder / "bin" / name
    candidates = (root / place / name for place in ("usr/bin", "usr/sbin", "bin", "sbin"))
    program = next((path for path in candidates if path.is_file()), None)
    if program is None:
        raise SetupError(f"this system's packages do not include {name}", "Install it.")
    if name != "nft":
        link.symlink_to(program)
        return
    libraries = ":".join(str(path) for path in root.glob("**/lib/*-linux-*"))
    command = f"LD_LIBRARY_PATH={shlex.quote(libraries)} exec {shlex.quote(str(program))}"
    link.write_text(f'#!/bin/sh\n{command} "$@"\n')
    link.chmod(0o755)
