"""The tightest policy that would have allowed a timeline. No I/O."""

import collections
import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from api import Egress, EgressRule, Peer, SandboxPolicySpec
from api.sandboxes.egress import METHODS, MOST_PATHS, MOST_RULES
from api.sandboxes.policy import MOST_PEERS
from dataplane.egress.decisions import LONGEST_PATH
from dataplane.egress.targets import readings_of
from dataplane.proxy.http import ProxyError
from sandboxctl.audit.timeline import Entry

_DNS_PORT, _HTTPS_PORT = 53, 443
_LONGEST_PATTERN = 250
_ADDRESSES = ["These are addresses, which change. Rules under `egress` name hosts."]
_SPECIAL = re.compile(r"[*?#%;].*", re.DOTALL)


class Suggestion(NamedTuple):
    spec: SandboxPolicySpec
    notes: list[str]


class TooMany(Exception):
    pass


class _Use(NamedTuple):
    host: str
    port: int
    program: str
    method: str


def suggest(entries: list[Entry], current: SandboxPolicySpec) -> Suggestion:
    """It keeps whatever of `current` is not about where the sandbox may connect."""
    matched = {e.place: e.rule for e in entries if e.kind == "connect" and e.rule}
    notes = [f'Left out, as "{rule}" detects it: {place}' for place, rule in matched.items()]
    if dropped := sum(entry.count for entry in entries):
        notes.append(f"The record lacks {dropped} observations, so this may allow too little.")
    kept = [entry for entry in entries if entry.place not in matched]
    direct = [e for e in kept if e.kind == "connect" and not e.via_gateway and _is_remote(e)]
    if current.egress is None:
        dns = current.may_use_dns and any(each.port == _DNS_PORT for each in direct)
        peers = _peers(direct, current.allow_to, notes)
        spec = current.replace(network="restricted", allow_to=peers, dns=dns or None)
        return Suggestion(spec, [*notes, *(_ADDRESSES if any(p.cidr for p in peers) else ())])
    around = dict.fromkeys(f"{each.program} to {each.place}" for each in direct)
    notes += [f"Left out, as it went around the gateway: {each}" for each in around]
    requests = [entry for entry in kept if entry.kind == "request" and entry.rule]
    return Suggestion(current.replace(egress=_egress(requests, current.egress, notes)), notes)


def _is_remote(entry: Entry) -> bool:
    address = ipaddress.ip_address(entry.address or "::1")
    return bool(entry.port) and not (address.is_loopback or address.is_unspecified)


def _peers(direct: list[Entry], current: tuple[Peer, ...], notes: list[str]) -> tuple[Peer, ...]:
    """A cidr never opens the cluster's own addresses. So any peer that may be there is kept."""
    # To sort a name's addresses, the C library connects a UDP socket to each, and sends nothing.
    looked_up = {(each.pid, each.port) for each in direct if each.protocol == "tcp"}
    ports, private = collections.defaultdict[tuple[str, bool], set[int]](set), set()
    for entry in direct:
        is_udp = entry.protocol == "udp"
        is_sorting = is_udp and (entry.pid, entry.port) in looked_up
        if is_sorting or entry.port == _DNS_PORT or entry.protocol not in ("tcp", "udp"):
            continue
        if _may_be_listed(entry.address, current):
            ports[str(ipaddress.ip_network(entry.address)), is_udp].add(entry.port)
        else:
            private.add(entry.place)
    if not (peers := [peer for peer in current if private and not peer.cidr]):
        notes += [f"Left out, as it is private: {place}" for place in sorted(private)]
    peers += [
        Peer(cidr=cidr, ports=tuple(sorted(used)), protocol="UDP" if is_udp else None)
        for (cidr, is_udp), used in sorted(ports.items())
    ]
    if max(len(peers), *map(len, ports.values()), 0) > MOST_PEERS:
        raise TooMany(f"a policy lists at most {MOST_PEERS} peers, and as many ports of each")
    return tuple(peers)


def _may_be_listed(text: str, current: tuple[Peer, ...]) -> bool:
    address = ipaddress.ip_address(text)
    ranges = [ipaddress.ip_network(peer.cidr, strict=False) for peer in current if peer.cidr]
    return address.is_global or any(r.is_private and r.prefixlen and address in r for r in ranges)


def _egress(requests: list[Entry], current: Egress, notes: list[str]) -> Egress:
    rules = [rule for rule in current.rules if rule.action == "deny"]
    denials = {rule.name for rule in rules}
    uses = collections.defaultdict[_Use, list[Entry]](list)
    notes += dict.fromkeys(
        f'Left out, as "{e.rule}" denies it: {e.place}' for e in requests if e.rule in denials
    )
    for entry in (each for each in requests if each.rule not in denials):
        is_named = not (entry.no_identity or "*" in entry.program)
        method = entry.method if entry.method in METHODS else ""  # of a tunnel, nothing is known
        uses[_Use(entry.host, entry.port, entry.program * is_named, method)].append(entry)
    for number, (use, seen) in enumerate(sorted(uses.items(), key=lambda each: each[0]), 1):
        rule = EgressRule(
            name=f"{use.host[:40].strip('-_').replace(':', '-') or 'host'}-{number}",
            hosts=(use.host,),
            ports=() if use.port == _HTTPS_PORT else (use.port,),
            methods=(use.method,) if use.method else (),
            paths=_patterns(each.path for each in seen) if use.method else (),
            programs=(use.program,) if use.program else (),
        )
        rules.append(rule)
        if any(each.decision in ("refused", "audited") for each in seen):
            notes.append(f'"{rule.name}" allows what the rules did not. Check it.')
    if len(rules) > MOST_RULES:
        raise TooMany(f"that would take {len(rules)} rules, and a policy has at most {MOST_RULES}")
    return current.replace(mode="enforce", rules=tuple(rules))


def _patterns(paths: Iterable[str]) -> tuple[str, ...]:
    """The paths themselves if they fit, and otherwise the deepest folders that do."""
    try:
        read = {tuple(_parts(each, path)) for path in set(paths) for each in readings_of(path)}
    except ProxyError:  # no rule with paths would let it by
        return ()
    for depth in range(max(map(len, read)), 0, -1):
        cut = {parts if len(parts) <= depth else (*parts[:depth], "**") for parts in read}
        if len(cut) <= MOST_PATHS:
            return tuple(sorted("/".join(parts) for parts in cut))
    return ()


def _parts(reading: str, logged: str) -> list[str]:
    """What a pattern cannot spell becomes a wildcard."""
    parts = [_SPECIAL.sub("*", part) for part in reading[:_LONGEST_PATTERN].split("/")]
    is_cut = len(reading) > _LONGEST_PATTERN or len(logged) >= LONGEST_PATH
    return [*parts[:-1], "**"] if is_cut else parts
