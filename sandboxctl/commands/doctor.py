"""`doctor`."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

import click

from api import ApiError, Forbidden, Key, SetupError
from sandboxctl.connection import Session, Target, asynchronous, cluster_options, ending_on_signals
from sandboxctl.doctor import canaries, open_router
from sandboxctl.doctor.finding import Finding
from sandboxctl.doctor.installation import (
    PROGRAMS,
    Deployment,
    check_crds,
    check_program,
    check_runtimes,
)
from sandboxctl.install.manifests import IMAGE, NAME, NAMESPACE
from sandboxctl.output import emit, output_option, printable
from sandboxctl.parameters import timeout_of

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
                open_router.CHECK: open_router.check_router_access(
                    session.client, install_namespace
                ),
                "Runtimes": check_runtimes(session.client, controller),
            }
            if with_canaries:
                checks[canaries.CHECK] = _check_enforcement(session, controller, image, timeout)
            for name, check in checks.items():
                async for finding in _even_if_refused(name, check):
                    findings.append(finding)
                    if not output:
                        _show(finding)
    if output:
        emit({"checks": [dataclasses.asdict(finding) for finding in findings]}, output)
    if any(finding.verdict in ("failed", "unknown") for finding in findings):
        raise click.exceptions.Exit(1)


async def _check_enforcement(
    session: Session, controller: Key, image: str | None, seconds: float
) -> AsyncIterator[Finding]:
    with contextlib.suppress(Forbidden):
        if not image and (deployment := await session.client.find(Deployment, controller)):
            image = deployment.pod["containers"][0]["image"]
    yield await canaries.Canaries(
        session.client, session.namespace, image or IMAGE, seconds
    ).check()


async def _even_if_refused(name: str, check: AsyncIterator[Finding]) -> AsyncIterator[Finding]:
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
