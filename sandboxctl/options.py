"""Arguments and options that several commands share."""

import re
from collections.abc import Callable

import click
from click.decorators import FC

from api import Sandbox, SandboxClaim, Selector
from controller.process.flags import duration
from sandboxctl.connection import names_of


def positive_duration(text: str) -> float:
    """As Go writes them, or starting with days, which a policy's times may have."""
    text = re.sub(r"^([0-9]{1,9})d", lambda days: f"{int(days[1]) * 24}h", text)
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


def label(text: str) -> tuple[str, str]:
    key, value = pair(text)
    Selector.of({key: value})  # which says what a label may not have
    return key, value


def _selector(text: str) -> Selector:
    if not text.strip():  # as from a variable that is not set
        raise ValueError("an empty selector would match everything.")
    return Selector.parse(text)


def duration_option(flag: str, default: str | None, meaning: str) -> Callable[[FC], FC]:
    return click.option(
        flag,
        type=positive_duration,
        default=default,
        show_default=True,
        metavar="DURATION",
        help=meaning,
    )


served_name = click.argument("name", shell_complete=names_of(SandboxClaim, Sandbox))
policy_option = click.option(
    "--policy", metavar="NAME", help="A SandboxPolicy that the template allows."
)
secret_option = click.option(
    "--secret", metavar="NAME", help="For its policy's fromClaim credentials."
)
selector_option = click.option(
    "-l", "--selector", type=_selector, metavar="SELECTOR", help="Choose by label, as in run=7."
)
timeout_option = duration_option("--timeout", "3m", "How long to wait for the sandbox.")


def waiting_options(command: Callable[..., object]) -> Callable[..., object]:
    wait_option = click.option("--wait/--no-wait", default=True, help="Wait until it is done.")
    return timeout_option(wait_option(command))
