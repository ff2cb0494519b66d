"""E2B's callers name a Unix user. A sandbox has only one, and can become no other."""

import contextlib
import functools
import os

from aiohttp import BasicAuth, hdrs, web

from dataplane.sandboxd import procfs
from dataplane.sandboxd.errors import invalid

_DEFAULT_USER = "user"


def require_own_user(request: web.BaseRequest) -> None:
    asked = request.query.get("username", "")
    with contextlib.suppress(KeyError, ValueError):
        asked = asked or BasicAuth.decode(request.headers[hdrs.AUTHORIZATION]).login
    own = "root" if os.getuid() == 0 else name_in("/etc/passwd", os.getuid())
    if asked not in ("", _DEFAULT_USER, own):
        raise invalid(
            f"cannot act as {asked[:64]!r}: this sandbox's template or policy runs everything as"
            f" {own!r}, with no way to another user. Leave `user` out"
        )


@functools.lru_cache(maxsize=256)
def name_in(database: str, number: int) -> str:
    """Not `pwd` or `grp`, which in another's image would load that image's C libraries."""
    rows = (line.split(":") for line in procfs.read(database).splitlines())
    return next((row[0] for row in rows if row[2:3] == [str(number)]), str(number))
