"""Put back the comments that the YAML library loses along with a removed key."""

import difflib
import re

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
