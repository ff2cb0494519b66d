"""Take apart JSON that is nested too deeply to decode.

The API server stores 10,000 levels, and Python decodes fewer than 1,000. One such object must not
make its whole list, or its watch, unreadable.
"""

import re

import msgspec

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


def split_below(encoded: bytes, depth: int) -> tuple[bytes, list[msgspec.Raw]]:
    """Replace each array or object below `depth` levels with null, and return those too."""
    kept, cut = [], []
    level = start = 0
    for token in _TOKEN.finditer(encoded):
        if token[1]:
            level += 1
            if level == depth + 1:
                kept += [encoded[start : token.start()], b"null"]
                start = token.start()
        elif token[2]:
            level -= 1
            if level == depth:
                cut.append(msgspec.Raw(encoded[start : token.end()]))
                start = token.end()
    return b"".join([*kept, encoded[start:]]), cut
