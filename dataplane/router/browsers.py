"""What browsers need of a server behind the router: redirects, cookies and a session. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from dataplane.router.errors import forbidden
from dataplane.router.headers import Headers
from dataplane.router.settings import Settings
from dataplane.router.targets import Target


def for_public_address(headers: Headers, mount: str, authority: str) -> Headers:
    """Move the paths in a response to where the client sees them. `authority` is the pod's."""

    def moved(name: str, value: str) -> str:
        if name.lower() == "location":
            return _location(value, mount, authority)
        return _cookie(value, mount) if mount and name.lower() == "set-cookie" else value

    return [(name, moved(name, value)) for name, value in headers]


def with_origin_as_host(headers: Headers, host: str, authority: str) -> Headers:
    """A request from the server's own page must still look so, now that its Host is `authority`."""
    own = (f"http://{host}", f"https://{host}")
    return [
        (name, f"http://{authority}" if name.lower() == "origin" and value in own else value)
        for name, value in headers
    ]


@dataclass(frozen=True)
class Sessions:
    """A browser brings its token once, in the query, and from then on in a cookie."""

    settings: Settings

    def offered_token(self, target: Target) -> tuple[str, str]:
        """The token in the query, if any, and the address without it."""
        path, _, query = target.path.partition("?")
        marker = f"{self.settings.authz_cookie_query_param}="
        pairs = query.split("&")
        tokens = [unquote(pair.removeprefix(marker)) for pair in pairs if pair.startswith(marker)]
        rest = "&".join(pair for pair in pairs if not pair.startswith(marker))
        return "".join(tokens[-1:]), target.mount + path + (f"?{rest}" if rest else "")

    def opening_headers(self, token: str, target: Target, location: str) -> dict[str, str]:
        secure = "" if self.settings.authz_cookie_insecure else "; Secure"
        cookie = f"{self.settings.authz_cookie_name}={quote(token, safe='')}"
        return {
            "Location": location,
            "Set-Cookie": f"{cookie}; Path={target.mount}; HttpOnly; SameSite=Lax{secure}",
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
        }

    def token(self, headers: Mapping[str, str]) -> str:
        ours = [pair for pair in headers.get("cookie", "").split(";") if self._is_ours(pair)]
        if not ours:
            return ""
        # Browsers attach cookies to requests that another site made them send.
        if (site := headers.get("origin")) and site.partition("://")[2] != headers.get("host"):
            raise forbidden()
        return unquote(ours[0].partition("=")[2].strip())

    def hidden(self, headers: Headers) -> Headers:
        """The sandbox may neither read the session's cookie nor set it."""
        kept = []
        for name, value in headers:
            if name.lower() == "cookie":
                if rest := ";".join(pair for pair in value.split(";") if not self._is_ours(pair)):
                    kept.append((name, rest.strip()))
            elif not (name.lower() == "set-cookie" and self._is_ours(value)):
                kept.append((name, value))
        return kept

    def _is_ours(self, pair: str) -> bool:
        return pair.partition("=")[0].strip() == self.settings.authz_cookie_name


def _location(value: str, mount: str, authority: str) -> str:
    if own := re.match(rf"(?:https?:)?//{re.escape(authority)}(?:/|$|(?=[?#]))", value):
        return _path("/" + value[own.end() :].lstrip("/\\"), mount)  # or it would name a host
    return _path(value, mount) if re.match(r"/(?![/\\])", value) else value


def _cookie(value: str, mount: str) -> str:
    """Without a Domain, which could reach beyond the router."""
    pair, *attributes = value.split(";")
    kept = [pair]
    for attribute in attributes:
        name, _, setting = (part.strip() for part in attribute.partition("="))
        if name.lower() == "path" and setting.startswith("/"):
            kept.append(f" Path={mount if setting == '/' else _path(setting, mount)}")
        elif name.lower() != "domain":
            kept.append(attribute)
    return ";".join(kept)


def _path(path: str, mount: str) -> str:
    """A server that heeds X-Forwarded-Prefix has put it there already."""
    return path if re.match(rf"{re.escape(mount)}($|[/?#])", path) else mount + path
