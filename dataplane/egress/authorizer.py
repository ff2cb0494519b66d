"""Authorizes a connection or a request, and builds the request that the origin gets. No I/O."""

import contextlib
import itertools
from typing import NamedTuple
from urllib.parse import parse_qs

import h11

from dataplane.egress.authenticator import Caller
from dataplane.egress.credentials import (
    CredentialStore,
    Place,
    inject_credentials,
    inject_into_query,
)
from dataplane.egress.decisions import Decision
from dataplane.egress.errors import Denied, ambiguous, mismatch
from dataplane.egress.http1 import OVERRIDES, UPGRADING, Headers, end_to_end, value_of
from dataplane.egress.masking import Mask
from dataplane.egress.rules import DEFAULT_DENY, WEBSOCKET, HostRules, Verdict, is_bound_to
from dataplane.egress.targets import Target, readings_of, target_of, with_whole_names
from dataplane.proxy.connections import RateLimit
from dataplane.proxy.http import ProxyError, bad_request, too_many_requests

_MAX_HINT = 1000


class ProxyRequest(NamedTuple):
    """A sandbox's request, with where it is going."""

    secure: bool
    target: Target
    path: str
    """With the query."""
    request: h11.Request

    @property
    def method(self) -> str:
        method = self.request.method.decode()
        upgrading = method == "GET" and value_of(self.request, b"upgrade").lower() == b"websocket"
        return WEBSOCKET if upgrading else method


class Authorizer:
    """Applies a sandbox's policy: its rate, its rules and its credentials.

    It reads only the cache, so every open stream can be checked again when a policy changes.
    """

    def __init__(self, credentials: CredentialStore, max_rate: int) -> None:
        self._store, self._max_rate = credentials, max_rate
        self._rate_limit = RateLimit(burst_seconds=2)

    def check_rate(self, caller: Caller) -> None:
        rate = min(caller.egress.requests_per_second, self._max_rate)
        if not self._rate_limit.allows(caller.sandbox.uid, rate):
            raise too_many_requests(f"this sandbox may make {rate} requests a second")

    def authorize_connection(self, caller: Caller, target: Target, decision: Decision) -> bool:
        """Return whether it must be inspected. Raises ProxyError."""
        rules = HostRules(caller.egress, target, caller.program.names)
        _enforce(rules.connection_verdict(), rules, caller, f"a connection to {target}", decision)
        return rules.needs_inspection

    def authorize_request(
        self, caller: Caller, asked: ProxyRequest, decision: Decision
    ) -> tuple[h11.Request, Mask]:
        """Return what to send, and what to hide in the response. Raises ProxyError."""
        rules = HostRules(caller.egress, asked.target, caller.program.names)
        method = asked.method
        _check_form(asked)
        if rules.is_fine_grained:
            _check_method(asked)
        paths = readings_of(asked.path) if rules.looks_at_paths else [asked.path.partition("?")[0]]
        verdicts = {path: rules.request_verdict(method, path) for path in paths}
        # An allow rule need not cover npm's scoped name as one segment, but a deny rule may.
        if rules.looks_at_paths and (whole := with_whole_names(asked.path)) not in verdicts:
            verdict = rules.request_verdict(method, whole)
            verdicts |= {} if verdict.rule == DEFAULT_DENY else {whole: verdict}
        path = min(verdicts, key=lambda each: verdicts[each].allowed)
        what = f"{method} {path[:200]} on {asked.target}"
        _enforce(verdicts[path], rules, caller, what, decision)

        def value_for(variable: str, place: Place) -> bytes:
            value = self._value(caller, variable, place, asked, paths)
            decision.credentials.add(variable)
            return value

        headers, encoded = inject_credentials(
            _headers_for(asked, to_be_masked=bool(rules.echoable)), value_for
        )
        target = inject_into_query(asked.path, value_for)
        hidden = (self._store.to_hide(each, caller.policy, caller.claim) for each in rules.echoable)
        outgoing = h11.Request(method=asked.request.method, target=target, headers=headers)
        return outgoing, Mask(itertools.chain(*hidden), exactly=encoded)

    def _value(
        self, caller: Caller, variable: str, place: Place, asked: ProxyRequest, paths: list[str]
    ) -> bytes:
        credential = next(
            (each for each in caller.egress.credentials if each.variable == variable), None
        )
        if credential is None:
            fault = "is not a credential of this sandbox's policy"
        elif not asked.secure:
            fault = "is sent only over https"
        elif not all(is_bound_to(credential, asked.target, path) for path in paths):
            where = f"{' '.join(credential.hosts)}, port {credential.port}"
            fault = f"is sent only to {where}, {' '.join(credential.paths) or 'any path'}"
        elif place not in (
            ("header", credential.header.lower()),
            ("query", credential.query or None),
        ):
            fault = f"is sent only in the header {credential.header}"
            if credential.query:
                fault += f", or as the query parameter {credential.query}"
            elif place[0] == "query":
                fault += "; the credential's `query` can name a parameter"
        else:
            return self._store.value(credential, caller.policy, caller.claim)
        raise ProxyError(403, "CredentialRefused", f"{variable[:63]} {fault}")


def _headers_for(asked: ProxyRequest, to_be_masked: bool) -> Headers:
    request = asked.request
    if to_be_masked:  # then the response must be readable
        headers = end_to_end(request, "accept-encoding", "sec-websocket-extensions")
        headers.append((b"Accept-Encoding", b"identity"))
    else:
        headers = end_to_end(request)
    if b"host" not in dict(request.headers):  # as HTTP/1.0 allows
        headers.insert(0, (b"Host", str(asked.target).encode()))
    if value_of(request, b"transfer-encoding"):
        headers.append((b"Transfer-Encoding", b"chunked"))
    return [*headers, *UPGRADING] if asked.method == WEBSOCKET else headers


def _enforce(
    verdict: Verdict, rules: HostRules, caller: Caller, what: str, decision: Decision
) -> None:
    decision.rule, decision.only_audited = verdict.rule, not verdict.allowed
    if verdict.allowed or caller.egress.mode == "audit":
        return
    policy = f'SandboxPolicy "{caller.policy.name}"'
    what += f" by {caller.program}" if rules.looks_at_programs else ""
    if verdict.rule == DEFAULT_DENY:
        hint = rules.hint()[:_MAX_HINT]
        detail = f"no rule of {policy} allows {what}" + (f"; {hint}" if hint else "")
    else:
        detail = f'the rule "{verdict.rule}" of {policy} denies {what}'
    raise Denied(detail, verdict.rule)


def _check_form(asked: ProxyRequest) -> None:
    request, said = asked.request, value_of(asked.request, b"host").decode("latin-1")
    named = asked.target if b"host" not in dict(request.headers) else None
    with contextlib.suppress(ProxyError):
        named = target_of(said, asked.target.port)
    if named != asked.target:
        raise mismatch("the Host header", said[:80], str(asked.target))
    if not asked.path.startswith("/") or request.method in (b"CONNECT", WEBSOCKET.encode()):
        raise bad_request("a request here is for a path, with an ordinary method")
    if not request.method.isupper():
        raise ambiguous("the method is not in capitals")
    if value_of(request, b"transfer-encoding") and value_of(request, b"content-length"):
        raise ambiguous("the request has both Transfer-Encoding and Content-Length")
    for name, _ in request.headers:
        if name.replace(b"_", b"-") in OVERRIDES:
            raise ambiguous(f"the request has the header {name.decode()}")


def _check_method(asked: ProxyRequest) -> None:
    request = asked.request
    length = value_of(request, b"content-length")
    has_body = value_of(request, b"transfer-encoding") or length.strip(b"0")
    if has_body and request.method in (b"GET", b"HEAD"):
        raise ambiguous(f"the {request.method.decode()} has a body")
    if "_method" in parse_qs(asked.path.partition("?")[2].replace(";", "&")):
        raise ambiguous("the query has _method")
