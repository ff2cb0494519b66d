"""Text for people, and JSON or YAML for programs."""

import json
import re
from collections.abc import Iterable
from datetime import timedelta

import click
import yaml

output_option = click.option(
    "-o", "--output", type=click.Choice(["json", "yaml"]), help="Print for a program to read."
)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# Kubernetes reads these as booleans and numbers, though PyYAML does not. This has them quoted.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:bool",
    re.compile(r"^([yYnN]|[-+]?[0-9._]+[eE][-+]?[0-9]+|0o[0-7]+|[-+]?0[0-9_]+)$"),
    None,
)


def to_yaml(documents: Iterable[object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100, allow_unicode=True)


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
