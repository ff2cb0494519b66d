"""What a policy's egress rules say of a connection or a request. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from api import Credential, Egress, EgressRule
from dataplane.egress.targets import Target

WEBSOCKET = "WEBSOCKET"
DEFAULT_DENY = "(default deny)"

_HTTPS_PORT = 443


class Verdict(NamedTuple):
    allowed: bool
    rule: str


class HostRules:
    """The part of a policy that is about one host and port, for a program with these names."""

    def __init__(self, egress: Egress, target: Target, program: Sequence[str] = ()) -> None:
        self._egress, self._host = egress, target.host
        about_host = [rule for rule in egress.rules if _applies(rule, target)]
        applying = [rule for rule in about_host if _is_for(rule, program)]
        self.looks_at_programs = any(rule.programs for rule in about_host)
        self._allowing = [rule for rule in applying if rule.action == "allow"]
        self._denying = [rule for rule in applying if rule.action == "deny"]
        self.echoable = [each for each in egress.credentials if names_host(each.hosts, target.host)]
        """The credentials that this host may know, whatever the port."""

    @property
    def is_fine_grained(self) -> bool:
        """Whether the method or the path can decide anything."""
        limited = not any(map(_is_whole, self._allowing)) and bool(self._allowing)
        narrow = any(not _is_whole(rule) for rule in self._denying)
        return limited or narrow or any(credential.paths for credential in self.echoable)

    @property
    def looks_at_paths(self) -> bool:
        parts: list[EgressRule | Credential] = [*self._allowing, *self._denying, *self.echoable]
        return self.is_fine_grained and any(part.paths for part in parts)

    @property
    def needs_inspection(self) -> bool:
        asked = any(rule.inspect for rule in self._allowing)
        return asked or self.is_fine_grained or bool(self.echoable)

    def connection_verdict(self) -> Verdict:
        """Allowed if some request on it could be."""
        return _verdict([rule for rule in self._denying if _is_whole(rule)], self._allowing)

    def request_verdict(self, method: str, path: str) -> Verdict:
        # Many servers ignore case and a last slash, and serve HEAD by running GET.
        like = {method, "GET"} if method in ("HEAD", WEBSOCKET) else {method}
        denying = [
            rule
            for rule in self._denying
            if (not rule.methods or like.intersection(rule.methods))
            and covers([_loosely(pattern) for pattern in rule.paths], _loosely(path))
        ]
        allowing = [
            rule
            for rule in self._allowing
            if (not rule.methods or method in rule.methods) and covers(rule.paths, path)
        ]
        return _verdict(denying, allowing)

    def hint(self) -> str:
        """What is allowed here, for an agent to try instead."""
        return "; ".join(
            f'"{rule.name}" allows {" ".join(rule.methods) or "any method"}'
            f" on {' '.join(rule.paths) or 'any path'}"
            f", port {' '.join(map(str, rule.ports or [_HTTPS_PORT]))}"
            + (f", to {' '.join(rule.programs)}" if rule.programs else "")
            for rule in self._egress.rules
            if rule.action == "allow" and names_host(rule.hosts, self._host)
        )


def any_program_may_connect(egress: Egress, target: Target) -> bool:
    named = {path.replace("*", "x") for rule in egress.rules for path in rule.programs}
    return any(HostRules(egress, target, [p]).connection_verdict().allowed for p in ["/", *named])


def is_bound_to(credential: Credential, target: Target, path: str) -> bool:
    here = names_host(credential.hosts, target.host) and credential.port == target.port
    return here and covers(credential.paths, path)


def names_host(patterns: Sequence[str], host: str) -> bool:
    return any(
        pattern == host or (pattern[0] == "*" and host.endswith(pattern[1:]))
        for pattern in patterns
    )


def covers(patterns: Sequence[str], path: str) -> bool:
    parts = path.split("/")
    return not patterns or any(_fits(pattern.split("/"), parts) for pattern in patterns)


def _fits(pattern: list[str], parts: list[str]) -> bool:
    if pattern[-1] == "**":
        pattern = pattern[:-1]
        parts = parts[: len(pattern)]
    return len(pattern) == len(parts) and all(map(_part_fits, pattern, parts))


def _part_fits(pattern: str, part: str) -> bool:
    start, star, end = pattern.partition("*")
    if not star:
        return pattern == part
    return (
        len(part) >= max(1, len(start) + len(end)) and part.startswith(start) and part.endswith(end)
    )


def _loosely(path: str) -> str:
    return path.casefold().removesuffix("/")


def _applies(rule: EgressRule, target: Target) -> bool:
    default = rule.action == "deny" or target.port == _HTTPS_PORT
    return (target.port in rule.ports if rule.ports else default) and names_host(
        rule.hosts, target.host
    )


def _is_for(rule: EgressRule, program: Sequence[str]) -> bool:
    """A program with no identity might be any."""
    if not (rule.programs and program):
        return not rule.programs or rule.action == "deny"
    return any(covers(rule.programs, name) for name in program)


def _is_whole(rule: EgressRule) -> bool:
    return not (rule.methods or rule.paths)


def _verdict(denying: list[EgressRule], allowing: list[EgressRule]) -> Verdict:
    if denying:
        return Verdict(False, denying[0].name)
    return Verdict(True, allowing[0].name) if allowing else Verdict(False, DEFAULT_DENY)
