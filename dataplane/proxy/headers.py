"""The rules on headers that both proxies apply. No I/O."""

MAX_HEADERS = 100
MAX_INTERIM_RESPONSES = 10

# These describe one connection, so a proxy never forwards them (RFC 9110, section 7.6.1).
_HOP_BY_HOP = frozenset(
    [
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization"),
        *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"),
    ]
)


def hop_by_hop(connection: str) -> frozenset[str]:
    """The lower-case names of the headers that end here, given a message's Connection header."""
    if connection in ("", "keep-alive"):
        return _HOP_BY_HOP
    return _HOP_BY_HOP | {name.strip() for name in connection.lower().split(",")}
