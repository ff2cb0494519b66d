"""The namespace's Secret, as it is mounted: one file for each key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from dataplane.archiver import Failure

_SECRET = 'the Secret "sandbox-archive"'
_SEGMENT = r"\w[-\w.]*"


@dataclass(frozen=True)
class Storage:
    endpoint: str
    bucket: str
    prefix: str
    """It ends with the tenant, so no ID can name another tenant's archive."""
    region: str
    certificate: Path | None
    key_id: str = field(repr=False)
    key: str = field(repr=False)
    password: str = field(repr=False)


def read_storage(folder: Path, namespace: str) -> Storage:
    given = {name: _read(folder / name) for name in _REQUIRED}
    if not any(given.values()):
        raise _unusable(f"{_SECRET} does not exist in namespace {namespace}")
    if missing := [name for name, value in given.items() if not value]:
        raise _unusable(f"{_SECRET} lacks {', '.join(missing)}")
    endpoint, bucket, prefix = _split(given["url"])
    tenant = _read(folder / "tenant") or namespace
    if not re.fullmatch(_SEGMENT, tenant, re.ASCII):
        raise _unusable(f"the tenant in {_SECRET} must be one word, such as a namespace's name")
    return Storage(
        endpoint=endpoint,
        bucket=bucket,
        prefix="/".join([*prefix, tenant]),
        region=_read(folder / "region") or "us-east-1",
        certificate=folder / "ca.crt" if _read(folder / "ca.crt") else None,
        key_id=given["accessKeyId"],
        key=given["secretAccessKey"],
        password=given["password"],
    )


_REQUIRED = ("url", "accessKeyId", "secretAccessKey", "password")


def _split(url: str) -> tuple[str, str, list[str]]:
    """The URL is never quoted back, because people put keys in URLs."""
    try:
        parts = urlsplit(url)
        segments = parts.path.strip("/").split("/")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        plain = not (parts.query or parts.fragment or "@" in parts.netloc)
        if sound and plain and all(re.fullmatch(_SEGMENT, s, re.ASCII) for s in segments):
            return f"{parts.scheme}://{parts.netloc}", segments[0], segments[1:]
    except ValueError:
        pass
    raise _unusable(f"the url in {_SECRET} must look like https://HOST/BUCKET or .../BUCKET/PREFIX")


def _read(path: Path) -> str:
    """Without what editors and `echo` add."""
    try:
        data = path.read_bytes()
        wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        text = data.decode("utf-16" if wide else "utf-8-sig").strip()
    except FileNotFoundError:
        return ""
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise _unusable(f"{path.name} in {_SECRET} is not text")
    return text


def _unusable(message: str) -> Failure:
    return Failure("StorageNotConfigured", message)
