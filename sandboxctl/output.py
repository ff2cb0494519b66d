"""Text for people, and JSON or YAML for programs."""

import json
from datetime import timedelta

import click

from api.yaml import to_yaml

output_option = click.option(
    "-o", "--output", type=click.Choice(["json", "yaml"]), help="Print for a program to read."
)


def emit(document: object, output: str) -> None:
    text = json.dumps(document, indent=2) if output == "json" else to_yaml([document])
    click.echo(text.rstrip("\n"))


def printable(text: str) -> str:
    """Pods and users write these messages. Keep them from steering the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def short_duration(span: timedelta) -> str:
    seconds = max(0, int(span.total_seconds()))
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
