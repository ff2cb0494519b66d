"""The operator's lists of allowed domains, from the files of a mounted ConfigMap."""

import math
import re
import time
from pathlib import Path

import structlog

from api.errors import SetupError

LABEL_FILE = "allowed-label-domains"
ANNOTATION_FILE = "allowed-annotation-domains"

_DEFAULT_DOMAINS = ("sandbox.users.io",)
_REREAD_SECONDS = 5.0


class MetadataDomains:
    """Edits apply without a restart. If a file turns unreadable, its last content stays."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._read_at = -math.inf
        self._lists = self._read()

    @property
    def labels(self) -> tuple[str, ...]:
        return self._current()[LABEL_FILE] or _DEFAULT_DOMAINS

    @property
    def annotations(self) -> tuple[str, ...]:
        return self._current()[ANNOTATION_FILE] or _DEFAULT_DOMAINS

    def _current(self) -> dict[str, tuple[str, ...]]:
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            try:
                self._lists = self._read()
            except SetupError as error:
                structlog.get_logger().warning("keeping the previous domains", error=error.cause)
        return self._lists

    def _read(self) -> dict[str, tuple[str, ...]]:
        self._read_at = time.monotonic()
        texts = {name: read_setting(self._folder, name) for name in (LABEL_FILE, ANNOTATION_FILE)}
        return {name: tuple(re.findall(r"[^,\s]+", text.lower())) for name, text in texts.items()}


def read_setting(folder: Path | None, name: str) -> str:
    """The text of one file, trimmed; empty if there is none."""
    if folder is None:
        return ""
    try:
        return (folder / name).read_text(encoding="utf-8-sig").strip()
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"cannot read {folder / name}: {getattr(error, 'strerror', 'it is not UTF-8 text')}",
            "Make it a readable text file, or remove it.",
        ) from None
