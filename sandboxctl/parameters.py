"""Arguments and options that several commands share."""

import click

from api import Sandbox, SandboxClaim
from controller.flag_syntax import duration
from sandboxctl.connection import names_of


def positive_duration(text: str) -> float:
    if (seconds := duration(text)) <= 0:
        raise ValueError("expected a duration above 0.")
    return seconds


def unicode_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!r} is not UTF-8.") from None
    return text


def pair(text: str) -> tuple[str, str]:
    key, equals, value = unicode_text(text).partition("=")
    if not (key and equals):
        raise ValueError(f"expected KEY=VALUE, not {text!r}.")
    return key, value


served_name = click.argument("name", shell_complete=names_of(SandboxClaim, Sandbox))
policy_option = click.option(
    "--policy", metavar="NAME", help="A SandboxPolicy that the template allows."
)
secret_option = click.option(
    "--secret", metavar="NAME", help="For its policy's fromClaim credentials."
)
timeout_option = click.option(
    "--timeout",
    type=positive_duration,
    default="3m",
    metavar="DURATION",
    help="How long to wait for the sandbox.",
    show_default=True,
)
