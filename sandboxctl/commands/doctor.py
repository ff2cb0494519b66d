"""`doctor`."""

import dataclasses

import click

from sandboxctl.connection import Target, cluster_command, ending_on_signals
from sandboxctl.doctor import Finding, run_checks
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.options import duration_option
from sandboxctl.output import emit, output_option, printable

_MARKS = {
    "ok": ("ok", "green"),
    "note": ("--", None),
    "failed": ("!!", "red"),
    "unknown": ("??", "yellow"),
}
_CHECK_WIDTH = 19


@cluster_command()
@click.option(
    "--install-namespace", default=NAMESPACE, show_default=True, help="Where the controller runs."
)
@click.option("--canaries/--no-canaries", default=True, help="Test NetworkPolicy with two pods.")
@click.option("--image", help="Theirs, which needs python3; by default the controller's.")
@duration_option("--timeout", "1m", "How long each may take to start.")
@output_option
async def doctor(
    target: Target,
    install_namespace: str,
    canaries: bool,
    image: str | None,
    timeout: float,
    output: str | None,
) -> None:
    """Check a cluster: CRDs, RBAC, the router, RuntimeClasses, and NetworkPolicy enforcement.

    It exits 1 if a check failed or could not be made. The canaries run in the namespace of -n.
    """
    findings = []
    with ending_on_signals():
        async with target.connect() as session:
            async for finding in run_checks(session, install_namespace, canaries, image, timeout):
                findings.append(finding)
                if not output:
                    _show(finding)
    if output:
        emit({"checks": [dataclasses.asdict(finding) for finding in findings]}, output)
    if any(finding.verdict in ("failed", "unknown") for finding in findings):
        raise click.exceptions.Exit(1)


def _show(finding: Finding) -> None:
    mark, colour = _MARKS[finding.verdict]
    click.echo(
        f"{click.style(mark, colour)} {finding.check:<{_CHECK_WIDTH}}  {printable(finding.detail)}"
    )
    if finding.remedy:
        click.echo(" " * (_CHECK_WIDTH + 5) + finding.remedy)
