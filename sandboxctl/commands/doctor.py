"""`doctor`."""

import dataclasses
from collections.abc import AsyncIterator

import click

from api import ApiError, Key, SetupError
from sandboxctl.connection import Target, asynchronous, cluster_options, ending_on_signals
from sandboxctl.doctor import (
    ENFORCEMENT,
    PROGRAMS,
    ROUTER_ACCESS,
    Finding,
    check_crds,
    check_enforcement,
    check_program,
    check_router_access,
    check_runtimes,
)
from sandboxctl.install.manifests import NAME, NAMESPACE
from sandboxctl.options import timeout_of
from sandboxctl.output import emit, output_option, printable

_MARKS = {
    "ok": ("ok", "green"),
    "note": ("--", None),
    "failed": ("!!", "red"),
    "unknown": ("??", "yellow"),
}
_CHECK_WIDTH = 19


@click.command()
@click.option(
    "--install-namespace", default=NAMESPACE, show_default=True, help="Where the controller runs."
)
@click.option(
    "--canaries/--no-canaries",
    "with_canaries",
    default=True,
    help="Test NetworkPolicy with two pods.",
)
@click.option("--image", help="Theirs, which needs python3; by default the controller's.")
@timeout_of("1m", "How long each may take to start.")
@output_option
@cluster_options
@asynchronous
async def doctor(
    target: Target,
    install_namespace: str,
    with_canaries: bool,
    image: str | None,
    timeout: float,
    output: str | None,
) -> None:
    """Check a cluster: CRDs, RBAC, the router, RuntimeClasses, and NetworkPolicy enforcement.

    It exits 1 if a check failed or could not be made. The canaries run in the namespace of -n.
    """
    findings, controller = [], Key(install_namespace, NAME)
    with ending_on_signals():
        async with target.connect() as session:
            checks = {
                "CRDs": check_crds(session.client),
                **{
                    title: check_program(session.client, Key(install_namespace, name))
                    for name, title in PROGRAMS.items()
                },
                ROUTER_ACCESS: check_router_access(session.client, install_namespace),
                "Runtimes": check_runtimes(session.client, controller),
            }
            if with_canaries:
                checks[ENFORCEMENT] = check_enforcement(session, controller, image, timeout)
            for name, check in checks.items():
                async for finding in _errors_as_findings(name, check):
                    findings.append(finding)
                    if not output:
                        _show(finding)
    if output:
        emit({"checks": [dataclasses.asdict(finding) for finding in findings]}, output)
    if any(finding.verdict in ("failed", "unknown") for finding in findings):
        raise click.exceptions.Exit(1)


async def _errors_as_findings(name: str, check: AsyncIterator[Finding]) -> AsyncIterator[Finding]:
    try:
        async for finding in check:
            yield finding
    except SetupError as error:
        yield Finding(name, "unknown", error.cause, error.remedy)
    except ApiError as error:
        yield Finding(name, "unknown", f"could not be checked: {error}")


def _show(finding: Finding) -> None:
    mark, colour = _MARKS[finding.verdict]
    click.echo(
        f"{click.style(mark, colour)} {finding.check:<{_CHECK_WIDTH}}  {printable(finding.detail)}"
    )
    if finding.remedy:
        click.echo(" " * (_CHECK_WIDTH + 5) + finding.remedy)
