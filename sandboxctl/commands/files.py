"""`convert`."""

import sys
from pathlib import Path

import click

from api import SetupError
from sandboxctl.convert.documents import LARGEST_FILE_BYTES, read_documents
from sandboxctl.convert.rewrite import rewrite


@click.command()
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(allow_dash=True)
)
def convert(files: list[str]) -> None:
    """Print v1alpha1 manifests as v1beta1, keeping comments and other documents.

    Give related files together, so that claims find their pools. A FILE of - is standard input.
    """
    documents = [document for file in files for document in read_documents(file, _read(file))]
    text, notes = rewrite(documents)
    sys.stdout.buffer.write(text.encode())
    for note in notes:
        click.echo(f"Note: {note}.", err=True)


def _read(file: str) -> bytes:
    if file == "-":
        return sys.stdin.buffer.read(LARGEST_FILE_BYTES + 1)
    try:
        with Path(file).open("rb") as stream:
            return stream.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"cannot read {file}: {error.strerror}", "Nothing was converted."
        ) from None
