"""The gateway's own answers."""

import h11
import msgspec

ERROR_HEADER, RULE_HEADER = "X-Sandbox-Egress-Error", "X-Sandbox-Egress-Rule"

_LONGEST_PHRASE = 200


class Refusal(Exception):
    """`reason` is one word, for the header, the log and the metrics.

    `detail` goes to the sandbox, so it must hold nothing that an origin said.
    """

    def __init__(self, status: int, reason: str, detail: str, rule: str = "") -> None:
        super().__init__(detail)
        self.status, self.reason, self.detail, self.rule = status, reason, detail, rule

    def as_events(self, *, closing: bool, with_body: bool = True) -> list[h11.Event]:
        facts = {"error": self.reason, "rule": self.rule, "detail": self.detail}
        body = msgspec.json.encode({name: fact for name, fact in facts.items() if fact}) + b"\n"
        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            ERROR_HEADER: self.reason,
            RULE_HEADER: self.rule,
            "Retry-After": "1" if self.status in (429, 503) else "",
            "Proxy-Authenticate": 'Basic realm="sandbox"' if self.status == 407 else "",
            "Connection": "close" if closing else "",
        }
        # The phrase is all that most clients show of a refused CONNECT.
        phrase = "".join(c if " " <= c <= "~" else "?" for c in self.detail[:_LONGEST_PHRASE])
        head = h11.Response(
            status_code=self.status,
            reason=phrase,
            headers=[each for each in headers.items() if each[1]],
        )
        return [head, *([h11.Data(data=body)] if with_body else []), h11.EndOfMessage()]


def bad_request(detail: str) -> Refusal:
    return Refusal(400, "BadRequest", detail)


def ambiguous(detail: str) -> Refusal:
    return Refusal(
        403, "Ambiguous", f"{detail}, so an origin might read it otherwise than the rules do"
    )


def mismatch(what: str, said: str, host: str) -> Refusal:
    return Refusal(
        403, "HostMismatch", f"{what} names {said or 'no host'}, but the connection is to {host}"
    )


def unsure(question: str) -> Refusal:
    return Refusal(503, "Unverified", f"the gateway cannot check {question} just now")


def bad_origin(detail: str) -> Refusal:
    return Refusal(502, "BadOrigin", detail)
