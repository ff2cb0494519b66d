"""`doctor`."""

import dataclasses

import click

from sandboxctl.connection import Target, cluster_command, ending_on_signals
from sandboxctl.doctor.findings import Finding, run_checks
from sandboxctl.doctor.install import install_checks
from sandboxctl.doctor.network import network_checks
from sandboxctl.doctor.platform import platform_checks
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
@click.option("--canaries/--no-canaries", default=True, help="Test the network with two pods.")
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
    """Check a cluster: its platform, the install, NetworkPolicy enforcement, DNS and Landlock.

    It exits 1 if a check failed or could not be made. The canaries run in the namespace of -n.
    """
    findings = []
    with ending_on_signals():
        async with target.connect() as session:
            checks = {
                **platform_checks(session.client),
                **install_checks(session.client, install_namespace),
                **(network_checks(session, install_namespace, image, timeout) if canaries else {}),
            }
            async for finding in run_checks(checks):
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
