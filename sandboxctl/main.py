"""`sandboxctl`. Exit codes: 0 done, 1 failed, 2 bad usage, 130 interrupted."""

import logging
import os
import sys

import click
from click.shell_completion import get_completion_class

from api import ApiError, MalformedObject, SetupError
from api.encoding import use_utf8
from api.version import VERSION
from controller import configure_logging
from envtest import CommandFailed
from sandboxctl.commands.archive import archive, archives, restore, stay_awake
from sandboxctl.commands.audit import audit, thaw
from sandboxctl.commands.authoring import pack, scaffold, types
from sandboxctl.commands.claim import claim, release
from sandboxctl.commands.convert import convert
from sandboxctl.commands.doctor import doctor
from sandboxctl.commands.exec import cp, execute, run, shell
from sandboxctl.commands.extend import extend
from sandboxctl.commands.jobs import attach, jobs, kill, logs, port_forward
from sandboxctl.commands.keys import keys, link
from sandboxctl.commands.manifests import manifests, uninstall
from sandboxctl.commands.mcp import mcp
from sandboxctl.commands.services import service
from sandboxctl.commands.snapshot import fork, rollback, snapshot, upgrade
from sandboxctl.commands.status import explain, status
from sandboxctl.commands.suspend import resume, suspend
from sandboxctl.commands.token import token
from sandboxctl.commands.top import top
from sandboxctl.commands.up import demo, load, up
from sandboxctl.connection import CLUSTER_OPTIONS
from sandboxctl.remote.execution import STDERR

_COMPLETION_VARIABLE = "_SANDBOXCTL_COMPLETE"


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="sandboxctl")
def cli(**_: str | None) -> None:
    """Sandboxes for AI agents on Kubernetes. New here? Try `sandboxctl demo`."""


@cli.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a completion script: source <(sandboxctl completion bash)."""
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(cli, {}, "sandboxctl", _COMPLETION_VARIABLE).source())


cli.params += CLUSTER_OPTIONS
for command in (
    *(demo, up, load),
    *(manifests, uninstall, convert),
    *(status, explain, top, doctor),
    *(claim, release, suspend, resume, extend),
    *(archive, restore, archives, stay_awake),
    *(snapshot, fork, rollback, upgrade),
    *(run, execute, shell, cp, token),
    *(jobs, logs, attach, kill, port_forward, service),
    *(keys, link, mcp),
    *(audit, thaw),
    *(scaffold, types, pack),
):
    cli.add_command(command)


def main() -> int:
    use_utf8()
    _fill_closed_streams()
    configure_logging(logging.WARNING, json=False)
    try:
        return cli.main(standalone_mode=False, complete_var=_COMPLETION_VARIABLE) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "sandboxctl"
        return _fail(f"{error.format_message().rstrip('.?')}. See `{path} --help`.", 2)
    except (SetupError, ApiError, MalformedObject, CommandFailed) as error:
        return _fail(str(error), 1)
    except click.Abort:
        return 130


def _fill_closed_streams() -> None:
    """Or the next socket would take the place of one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(descriptor)


def _fail(message: str, code: int) -> int:
    click.echo(f"sandboxctl: {' '.join(message.split())}", err=True)
    return code


if __name__ == "__main__":
    sys.exit(main())
