"""Hide secrets in what comes back. A mask is as long as what it hides, so lengths stay right."""

import base64
import functools
import json
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

_SHORTEST_FORM = 8
_PRINTABLE = bytes(range(0x20, 0x7F))
_PUNCTUATION = b' "<>[]{},;'


class Mask:
    def __init__(self, secrets: Iterable[bytes], exactly: Iterable[bytes] = ()) -> None:
        forms = {*exactly, *(form for secret in secrets for form in _forms_of(secret))}
        self._forms = sorted(forms, key=len, reverse=True)
        ends = set(_PUNCTUATION) - set(b"".join(forms))
        self._could_be_part = bytes(set(_PRINTABLE) - ends)
        self._held = b""

    def __bool__(self) -> bool:
        return bool(self._forms)

    def whole(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        return data

    def feed(self, chunk: bytes) -> bytes:
        """Keeps back a last unfinished word, which the next chunk might make a secret.

        It does so whatever the word is: a delay only for a right guess would give the secret away.
        """
        if not self._forms:
            return chunk
        data = self.whole(self._held + chunk)
        tail = data[1 - len(self._forms[0]) :]
        cut = len(data) - len(tail) + len(tail.rstrip(self._could_be_part))
        self._held = data[cut:]
        return data[:cut]

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return held


@functools.lru_cache(maxsize=1024)
def _forms_of(secret: bytes) -> frozenset[bytes]:
    """As it is, and as URLs, JSON and base64 would show it."""
    in_json = json.dumps(secret.decode())[1:-1]
    texts = (
        quote(secret),
        quote(secret, ""),
        quote_plus(secret),
        in_json,
        in_json.replace("/", r"\/"),
    )
    forms = {secret, *(text.encode() for text in texts)}
    for offset, shared in enumerate((0, 2, 3)):  # leave out the letters that neighbours affect
        padded = bytes(offset) + secret
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.add(encode(padded)[shared : len(padded) * 4 // 3])
    return frozenset(form for form in forms if len(form) >= _SHORTEST_FORM)
