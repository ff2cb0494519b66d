"""Compare the end states of two runs, apart from what differs between any two."""

import difflib
import json
import re
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

# One text for each object, sorted.
EndState: TypeAlias = list[str]

_BOOKKEEPING = {
    *("apiVersion", "kind"),  # a list's items lack them
    *("generation", "managedFields", "resourceVersion"),
}
_ARBITRARY = {
    "<uid>": r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    "<time>": r"\b\d{4}-\d\d-\d\dT[\d:.]+Z",
    '"<digest of what was ensured>"': r'(?<=-controller": )"[0-9a-f]{16}"',  # it covers a UID
    "<address>": r"\b198\.1[89]\.\d+\.\d+\b",  # the simulated node's
}
_MOST_LINES = 60


def end_state_of(
    objects: Iterable[tuple[str, bytes]], namespace: str, incidental: Collection[str]
) -> EndState:
    """`incidental` names the fields, labels and annotations to leave out, at any depth."""
    decoded = [(kind, json.loads(encoded)) for kind, encoded in objects]
    placeholders = {pattern: text for text, pattern in _ARBITRARY.items()}
    placeholders[re.escape(namespace)] = "<namespace>"
    for _, obj in decoded:
        metadata = obj["metadata"]
        if stem := metadata.get("generateName"):
            placeholders[re.escape(metadata["name"])] = f"{stem}<generated>"
    ignored, texts = {*_BOOKKEEPING, *incidental}, []
    for kind, obj in decoded:
        text = f"{kind} {obj['metadata']['name']} "
        text += json.dumps(
            _plain(obj, ignored, obj["metadata"].get("generation")), indent=1, sort_keys=True
        )
        for pattern, placeholder in placeholders.items():
            text = re.sub(pattern, placeholder, text)
        texts.append(text)
    return sorted(texts)


def difference(expected: EndState, actual: EndState) -> str:
    if _headings(expected) != _headings(actual):
        return f"expected {_headings(expected)}, found {_headings(actual)}"
    lines = [
        line
        for wanted, found in zip(expected, actual, strict=True)
        for line in difflib.unified_diff(
            wanted.splitlines(), found.splitlines(), "clean", _headings([found])[0], lineterm=""
        )
    ]
    return "\n".join(lines[:_MOST_LINES])


def _headings(end_state: EndState) -> list[str]:
    return [text.partition(" {")[0] for text in end_state]


def _plain(node: Any, ignored: Collection[str], generation: int | None) -> Any:
    if isinstance(node, list):
        return [_plain(item, ignored, generation) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {k: _plain(v, ignored, generation) for k, v in node.items() if k not in ignored}
    if "observedGeneration" in kept:
        kept["observedGeneration"] = (
            "current" if node["observedGeneration"] == generation else "old"
        )
    return {key: value for key, value in kept.items() if value != {} or node[key] == {}}
