"""`convert`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator

import click

from api.yaml import to_yaml
from sandboxctl.convert.documents import Document, read_files
from sandboxctl.convert.rules import Converter, Fault, is_old, require_known, unshare


@click.command()
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(allow_dash=True)
)
def convert(files: list[str]) -> None:
    """Print v1alpha1 manifests as v1beta1, keeping comments and other documents.

    Give related files together, so that claims find their pools. A FILE of - is standard input.
    """
    documents = read_files(files)
    text, notes = rewrite(documents)
    sys.stdout.buffer.write(text.encode())
    for note in notes:
        click.echo(f"Note: {note}.", err=True)


def rewrite(documents: list[Document]) -> tuple[str, list[str]]:
    """Return the YAML, and notes on the choices that were made."""
    converter, texts = Converter(), []
    for document in documents:
        for obj in document.objects:
            with _located_in(document):
                require_known(obj)
            if is_old(obj):
                unshare(obj)
            with contextlib.suppress(Fault):  # a partial pool, such as a kustomize patch
                converter.learn(obj)
    for document in documents:
        if not (document.from_json or document.is_list or any(map(is_old, document.objects))):
            texts.append(document.text)
            continue
        with _located_in(document):
            needs = [converter.convert(obj) if is_old(obj) else [] for obj in document.objects]
        for added, text in itertools.zip_longest(needs, document.rewritten()):
            # A new pool goes ahead of its claim, which would otherwise report it missing.
            texts += [to_yaml(added or []), text]
    return "---\n".join(filter(None, texts)), converter.notes


@contextlib.contextmanager
def _located_in(document: Document) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise document.error(fault.line, str(fault)) from None
