"""Hide secrets in what comes back. A mask is as long as what it hides, so lengths stay right."""

import base64
import bisect
import functools
import re
from collections.abc import Iterable

_SHORTEST_FORM = 8
_LONGEST_START = 4
_PRINTABLE = bytes(range(0x20, 0x7F))
_PUNCTUATION = b' "<>[]{},'
_ENTITIES = {b"amp": b"&", b"lt": b"<", b"gt": b">", b"quot": b'"', b"apos": b"'"}
# One ASCII character, as JSON, URLs and HTML may spell it.
_ESCAPE = re.compile(
    rb"(?:\\u00|%(?:25)?)(?P<hex>[2-7][0-9a-f])|&#x(?P<entity_hex>[2-7][0-9a-f]);"
    rb"|&#0?(?P<decimal>[3-9]\d|1[0-2]\d);|&(?P<name>amp|lt|gt|quot|apos);|\\(?P<itself>[^\w\s])",
    re.IGNORECASE,
)
_MAX_ESCAPE = 7


class Mask:
    """Overwrites secrets in a stream, in their usual encodings, however the stream is split."""

    def __init__(self, secrets: Iterable[bytes], exactly: Iterable[bytes] = ()) -> None:
        forms = {*exactly, *(form for secret in secrets for form in _forms_of(secret))}
        self._forms = sorted(forms, key=len, reverse=True)
        self._escapable = [(form, run) for form in self._forms if (run := _plain_run(form)) != form]
        ends = set(_PUNCTUATION) - set(b"".join(forms))
        self._could_be_part = bytes(set(_PRINTABLE) - ends)
        self._starts = {form[: min(_LONGEST_START, len(form) // 4)] for form in forms}
        self._held = b""
        self._released = 0  # how much of that has been passed on, and is kept only to match

    def __bool__(self) -> bool:
        return bool(self._forms)

    def whole(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        suspects = [form for form, run in self._escapable if run in data]
        return _without_escaped(suspects, data) if suspects else data

    def feed(self, chunk: bytes) -> bytes:
        """Keeps back a last unfinished word, which the next chunk might make a secret.

        It does so whatever the word is: a delay only for a right guess would give the secret away.
        """
        if not self._forms:
            return chunk
        data = self.whole(self._held + chunk)
        tail = data[-_MAX_ESCAPE * len(self._forms[0]) :]
        cut = len(data) - len(tail) + len(tail.rstrip(self._could_be_part))
        self._held, released = data[cut:], self._released
        self._released = max(0, released - cut)
        return data[released:cut]

    @property
    def is_holding(self) -> bool:
        return len(self._held) > self._released

    def release(self) -> bytes:
        """When a stream pauses: what was kept back, unless a secret's first characters are in it.

        What follows those does not count, so a delay can confirm a guess at no more than them.
        """
        held = self._held + b" " + _ESCAPE.sub(_unescaped, self._held)
        if any(start in held for start in self._starts):
            return b""
        released, self._released = self._released, len(self._held)
        return self._held[released:]

    def finish(self) -> bytes:
        rest, self._held, self._released = self._held[self._released :], b"", 0
        return rest


@functools.lru_cache(maxsize=1024)
def _forms_of(secret: bytes) -> frozenset[bytes]:
    """As it is, in a form's body, and within base64."""
    forms = {secret, secret.replace(b" ", b"+")}
    for offset, shared in enumerate((0, 2, 3)):  # leave out the letters that neighbours affect
        padded = bytes(offset) + secret
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.add(encode(padded)[shared : len(padded) * 4 // 3])
    return frozenset(form for form in forms if len(form) >= _SHORTEST_FORM)


@functools.lru_cache(maxsize=8192)
def _plain_run(form: bytes) -> bytes:
    """Its longest part that no usual encoder escapes."""
    return max(re.split(rb"[^A-Za-z0-9]", form), key=len)


def _unescaped(escape: re.Match[bytes]) -> bytes:
    if digits := escape["hex"] or escape["entity_hex"]:
        return bytes([int(digits, 16)])
    if escape["decimal"]:
        return bytes([int(escape["decimal"])])
    return escape["itself"] or _ENTITIES[escape["name"].lower()]


def _without_escaped(forms: list[bytes], data: bytes) -> bytes:
    """Search with the escapes undone, and mask the same places in what came."""
    places: list[int] = []  # of each escape, once undone
    saved = [0]  # how many bytes undoing the first N has saved

    def undo(escape: re.Match[bytes]) -> bytes:
        places.append(escape.start() - saved[-1])
        saved.append(saved[-1] + len(escape[0]) - 1)
        return _unescaped(escape)

    plain, masked = _ESCAPE.sub(undo, data), bytearray(data)
    for form in forms:
        found = plain.find(form)
        while found >= 0:
            start, end = (
                at + saved[bisect.bisect_left(places, at)] for at in (found, found + len(form))
            )
            masked[start:end] = b"*" * (end - start)
            found = plain.find(form, found + len(form))
    return bytes(masked)
