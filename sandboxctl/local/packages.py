"""Python packages that only some of the local cluster's parts need."""

import hashlib
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import click

from api import SetupError
from envtest.commands import CommandFailed, run
from envtest.programs.cache import cached


async def packages_path(names: Sequence[str]) -> list[str]:
    """Where to import them from: this environment if it has them all, or else the cache."""
    if all(any(metadata.distributions(name=name)) for name in names):
        return sys.path
    return [str(await downloaded(names))]


async def downloaded(requirements: Sequence[str]) -> Path:
    async def install(folder: Path) -> None:
        click.echo(f"Downloading {', '.join(requirements)}", err=True)
        try:
            await run(
                sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *requirements
            )
        except CommandFailed as error:
            remedy = "Install them yourself, where sandboxctl is."
            raise SetupError(f"cannot download them: {error}", remedy) from None

    wanted = " ".join([str(sysconfig.get_config_var("SOABI")), *requirements])
    return await cached(f"pip-{hashlib.sha256(wanted.encode()).hexdigest()[:12]}", install)
