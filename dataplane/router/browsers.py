"""What browsers need of a server behind the router: redirects, cookies and a session. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from dataplane.router.errors import forbidden
from dataplane.router.headers import Headers
from dataplane.router.targets import Target

# Without allow-same-origin, the page shares an origin with no other.
OPAQUE_ORIGIN = (
    "Content-Security-Policy",
    "sandbox allow-scripts allow-forms allow-modals allow-popups allow-downloads",
)


def for_public_address(headers: Headers, target: Target, authority: str) -> Headers:
    """Move the paths in a response to where the client sees them. `authority` is the pod's."""

    def moved(name: str, value: str) -> str:
        if name.lower() == "location":
            return _location(value, target.mount, authority)
        is_cookie = target.is_in_address and name.lower() == "set-cookie"
        return _cookie(value, target.mount) if is_cookie else value

    return [(name, moved(name, value)) for name, value in headers]


def with_origin_as_host(headers: Headers, host: str, authority: str) -> Headers:
    """A request from the server's own page must still look so, now that its Host is `authority`."""
    own = (f"http://{host}", f"https://{host}")
    return [
        (name, f"http://{authority}" if name.lower() == "origin" and value in own else value)
        for name, value in headers
    ]


def require_own_page(headers: Mapping[str, str], method: str) -> None:
    """Browsers attach a cookie, and a port-forward its rights, to what any page has them send."""
    if site := headers.get("sec-fetch-site"):
        follows_link = headers.get("sec-fetch-mode") == "navigate" and method == "GET"
        is_own = site in ("same-origin", "none") or follows_link
    else:  # as for a WebSocket, or without TLS
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_own:
        raise forbidden("forbidden: a page of another origin sent this request")


@dataclass(frozen=True)
class Sessions:
    """A browser brings its token once, in the query, and from then on in a cookie."""

    cookie: str
    parameter: str
    secure: bool

    def offered_token(self, target: Target) -> tuple[str, str]:
        """The token in the query, if any, and the address without it."""
        path, _, query = target.path.partition("?")
        marker = f"{self.parameter}="
        pairs = query.split("&")
        tokens = [unquote(pair.removeprefix(marker)) for pair in pairs if pair.startswith(marker)]
        rest = "&".join(pair for pair in pairs if not pair.startswith(marker))
        path = target.mount + path if target.mount else "/" + path.lstrip("/\\")  # not a host
        return "".join(tokens[-1:]), path + (f"?{rest}" if rest else "")

    def opening_headers(self, token: str, target: Target, location: str) -> dict[str, str]:
        cookie = f"{self.cookie}={quote(token, safe='')}; Path={target.mount or '/'}"
        return {
            "Location": location,
            "Set-Cookie": f"{cookie}; HttpOnly; SameSite=Lax{'; Secure' * self.secure}",
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
        }

    def token(self, headers: Mapping[str, str]) -> str:
        ours = [pair for pair in headers.get("cookie", "").split(";") if self._is_ours(pair)]
        return unquote(ours[0].partition("=")[2].strip()) if ours else ""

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
        return pair.partition("=")[0].strip() == self.cookie


def _location(value: str, mount: str, authority: str) -> str:
    if own := re.match(rf"(?:https?:)?//{re.escape(authority)}(?:/|$|(?=[?#]))", value):
        return _path("/" + value[own.end() :].lstrip("/\\"), mount)  # or it would name a host
    return _path(value, mount) if re.match(r"/(?![/\\])", value) else value


def _cookie(value: str, mount: str) -> str:
    """Without a Domain, which could reach other sandboxes' hosts, or beyond the router."""
    pair, *attributes = value.split(";")
    kept = [pair]
    for attribute in attributes:
        name, _, setting = (part.strip() for part in attribute.partition("="))
        if name.lower() == "path" and setting.startswith("/"):
            kept.append(f" Path={mount if mount and setting == '/' else _path(setting, mount)}")
        elif name.lower() != "domain":
            kept.append(attribute)
    return ";".join(kept)


def _path(path: str, mount: str) -> str:
    """A server that heeds X-Forwarded-Prefix has put it there already."""
    return path if re.match(rf"{re.escape(mount)}($|[/?#])", path) else mount + path
