"""The errors that the gateway itself responds with. docs/egress.md lists them."""

import h11
import msgspec

from dataplane.proxy.http import ProxyError

ERROR_HEADER, RULE_HEADER = "X-Sandbox-Egress-Error", "X-Sandbox-Egress-Rule"

_MAX_PHRASE = 200


class Denied(ProxyError):
    """A rule of the policy, or its default deny, refuses the request."""

    def __init__(self, detail: str, rule: str) -> None:
        super().__init__(403, "Denied", detail)
        self.rule = rule


def error_response(error: ProxyError, *, closing: bool, with_body: bool = True) -> list[h11.Event]:
    rule = error.rule if isinstance(error, Denied) else ""
    facts = {"error": error.reason, "rule": rule, "detail": error.detail}
    body = msgspec.json.encode({name: fact for name, fact in facts.items() if fact}) + b"\n"
    headers = {
        **error.headers,
        "Content-Length": str(len(body)),
        ERROR_HEADER: error.reason,
        RULE_HEADER: rule,
        "Proxy-Authenticate": 'Basic realm="sandbox"' if error.status == 407 else "",
        "Connection": "close" if closing else "",
    }
    # The phrase is all that most clients show of a refused CONNECT.
    phrase = "".join(c if " " <= c <= "~" else "?" for c in error.detail[:_MAX_PHRASE])
    sent = [each for each in headers.items() if each[1]]
    head = h11.Response(status_code=error.status, reason=phrase, headers=sent)
    return [head, *([h11.Data(data=body)] if with_body else []), h11.EndOfMessage()]


def ambiguous(detail: str) -> ProxyError:
    return ProxyError(
        403, "Ambiguous", f"{detail}, so an origin might read it otherwise than the rules do"
    )


def mismatch(what: str, said: str, host: str) -> ProxyError:
    return ProxyError(
        403, "HostMismatch", f"{what} names {said or 'no host'}, but the connection is to {host}"
    )


def bad_origin(detail: str) -> ProxyError:
    return ProxyError(502, "BadOrigin", detail)
