"""Read manifest files as people save them, and write them back with their comments."""

import codecs
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import click
from ruamel.yaml import YAML
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from api import SetupError
from api.yaml import to_yaml

LARGEST_FILE_BYTES = 4 * 1024 * 1024

_SEPARATOR = re.compile(r"(---|\.\.\.)(\s|$)")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def bad_input(file: str, line: int, cause: str) -> SetupError:
    return SetupError(f"{file}:{line}: {cause}", "Nothing was written.")


class _Constructor(RoundTripConstructor):
    """Times stay text. Parsing and printing them would change their form."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", RoundTripConstructor.construct_scalar)


@dataclass
class Document:
    """One YAML or JSON document of a file: its text, and the objects in it."""

    file: str
    first_line: int
    text: str
    from_json: bool = False

    def __post_init__(self) -> None:
        self._yaml = _yaml_styled_like(self.text)
        try:
            self.root: Any = self._yaml.load(self.text)
        except MarkedYAMLError as error:
            raise self.error(error.problem_mark.line, error.problem or error.context) from None
        except (YAMLError, RecursionError, TypeError, ValueError) as error:
            line = self.text.count("\n", 0, getattr(error, "position", 0))
            raise self.error(line, str(error).partition("\n")[0]) from None
        if not all(isinstance(obj, MutableMapping) for obj in self.objects):
            raise self.error(0, "expected a Kubernetes object")

    @property
    def is_list(self) -> bool:
        root = self.root if isinstance(self.root, MutableMapping) else {}
        return str(root.get("kind")).endswith("List") and isinstance(root.get("items"), list)

    @property
    def objects(self) -> list[Any]:
        if self.is_list:
            return list(self.root["items"])
        if self.from_json and isinstance(self.root, list):
            return list(self.root)
        return [] if self.root is None else [self.root]

    def error(self, line: int, cause: str) -> SetupError:
        return bad_input(self.file, self.first_line + line, cause)

    def rewritten(self) -> list[str]:
        """One text for each object."""
        if self.from_json:
            return [to_yaml([json.loads(json.dumps(obj))]) for obj in self.objects]
        return restore_comments(self.text, [self._dump(obj) for obj in self.objects] or [""])

    def _dump(self, obj: object) -> str:
        stream = io.StringIO()
        self._yaml.dump(obj, stream)
        return stream.getvalue()


def read_files(files: Iterable[str]) -> list[Document]:
    """A file of - is standard input."""
    return [document for file in files for document in read_documents(file, _read(file))]


def _read(file: str) -> bytes:
    try:
        with click.open_file(file, "rb") as stream:
            return bytes(stream.read(LARGEST_FILE_BYTES + 1))
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}", "Nothing was written.") from None


def read_documents(file: str, content: bytes) -> list[Document]:
    text = _decode(file, content)
    if not text.strip():
        raise bad_input(file, 1, "the file is empty")
    try:
        return _from_json(file, text)
    except json.JSONDecodeError as error:
        as_json = bad_input(file, error.lineno, error.msg)
    except RecursionError:
        raise bad_input(file, 1, "it is nested too deeply") from None
    try:
        return [Document(file, line, part) for line, part in _split(text) if part.strip()]
    except SetupError:
        if re.match(r'[\s\[]*\{\s*"', text):  # it was meant to be JSON
            raise as_json from None
        raise


def _decode(file: str, content: bytes) -> str:
    if len(content) > LARGEST_FILE_BYTES:
        raise SetupError(f"{file} is over the limit of {LARGEST_FILE_BYTES >> 20} MiB", "Split it.")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    try:
        text = content.decode(next(marked, "utf-8"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise bad_input(file, line, "this is not UTF-8 text; save it as that") from None
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    return re.sub(r"^\ufeff", "", re.sub(r"\r+\n|\r", "\n", text), flags=re.MULTILINE)


def _split(text: str) -> Iterator[tuple[int, str]]:
    start, lines = 1, list[str]()
    for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        if _SEPARATOR.match(line):
            yield start, "".join(lines)
            rest = line[3:].strip()
            start, lines = (number, [f"{rest}\n"]) if rest else (number + 1, [])
        elif lines or not line.startswith("%YAML"):
            lines.append(f"{line}\n")
    yield start, "".join(lines)


def _from_json(file: str, text: str) -> list[Document]:
    """One object, an array, or a stream of them. Each is loaded as YAML, which keeps its lines."""
    spans, end = [], 0
    while (start := re.compile(r"\S").search(text, end)) is not None:
        _, end = json.JSONDecoder().raw_decode(text, start.start())
        spans.append((start.start(), end))
    return [
        Document(
            file, text.count("\n", 0, start) + 1, text[start:end].expandtabs(1), from_json=True
        )
        for start, end in spans
    ]


def _yaml_styled_like(text: str) -> YAML:
    yaml = YAML()
    yaml.Constructor = _Constructor
    yaml.preserve_quotes, yaml.width = True, 1 << 20
    indent = len(found[1]) if (found := re.search(r"^\w.*:\n( +)\w", text, re.MULTILINE)) else 2
    listed = re.search(r"^( *)[\w\"].*:\n\1( *)- ", text, re.MULTILINE)
    offset = len(listed[2]) if listed else 0
    yaml.indent(mapping=indent, sequence=offset + 2, offset=offset)
    return yaml


_COMMENT = re.compile(r"(?:^|\s)(#.*?)\s*$")


def restore_comments(source: str, texts: list[str]) -> list[str]:
    """`texts` were made from `source`. Each lost comment goes where its line would have been."""
    kept, old = "".join(texts), source.split("\n")
    found = {
        number: match[1] for number, line in enumerate(old) if (match := _COMMENT.search(line))
    }
    lost = {number: comment for number, comment in found.items() if comment not in kept}
    if not lost:
        return texts
    new = [(part, line) for part, text in enumerate(texts) for line in text.split("\n")[:-1]]
    new.append((len(texts) - 1, ""))  # somewhere to put what comes last
    ahead: dict[int, list[str]] = {}
    aligned = difflib.SequenceMatcher(
        None, [_bare(line) for line in old], [_bare(line) for _, line in new]
    )
    for _, start, end, new_start, new_end in aligned.get_opcodes():
        for number in filter(lost.__contains__, range(start, end)):
            following = end - number - 1  # a comment is about the lines after it
            position = min(max(new_start, new_end - following), len(new) - 1)
            ahead.setdefault(position, []).append(lost[number])
    restored = [""] * len(texts)
    for position, (part, line) in enumerate(new):
        indent = line[: len(line) - len(line.lstrip())]
        restored[part] += "".join(f"{indent}{comment}\n" for comment in ahead.get(position, ()))
        restored[part] += f"{line}\n" if position < len(new) - 1 else ""
    return restored


def _bare(line: str) -> str:
    return line.lstrip(" -")
