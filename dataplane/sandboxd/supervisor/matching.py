"""Which detection rule a program or a destination matches."""

import asyncio
import contextlib
import fnmatch
import ipaddress
import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from api.supervision import Rule
from dataplane.sandboxd.supervisor.callers import Destination
from dataplane.sandboxd.supervisor.programs import INTERPRETER

PRESETS = {
    "aiClients": Rule(
        "",
        programs=(
            *("aichat", "aider", "amp", "claude", "claude-code", "cline", "codex", "copilot"),
            *("crush", "cursor-agent", "gemini", "gh-copilot", "gptme", "kiro-cli", "llama-cli"),
            *("llama-server", "llm", "mods", "ollama", "openai", "opencode", "openhands"),
            *("plandex", "qwen", "sgpt", "tgpt", "*/@anthropic-ai/claude-code/*"),
            *("*/@google/gemini-cli/*", "*/@openai/codex/*"),
        ),
    ),
    "modelEndpoints": Rule(
        "",
        hosts=(
            *("api.anthropic.com", "api.openai.com", "chatgpt.com", "*.openai.azure.com"),
            *("*.services.ai.azure.com", "generativelanguage.googleapis.com"),
            *("*aiplatform.googleapis.com", "bedrock-runtime.*.amazonaws.com", "api.mistral.ai"),
            *("api.cohere.com", "api.groq.com", "api.deepseek.com", "api.x.ai", "openrouter.ai"),
            *("api.together.xyz", "api.fireworks.ai", "api.perplexity.ai", "api.cerebras.ai"),
            *("router.huggingface.co", "api.replicate.com", "*.githubcopilot.com"),
        ),
    ),
}

_INLINE_IN_SHELL = re.compile(r"-[a-z]*c[a-z]*")
_INLINE = re.compile(r"-[A-Za-z]*[ce]|-[pr]|--eval|--print")
_LOOKUP_SECONDS, _KEPT_SECONDS = 30, 600
_LONGEST_WAIT_SECONDS = 1


class _Compiled(NamedTuple):
    rule: Rule
    programs: re.Pattern[str]
    hosts: re.Pattern[str]
    ranges: list[ipaddress.IPv4Network | ipaddress.IPv6Network]


class Matcher:
    """Of several rules that match, the sternest counts."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules: list[_Compiled] = []
        self.exact_hosts: set[str] = set()
        self.refuses_hosts = False
        for rule in sorted(rules, key=lambda each: (each.action != "refuse", not each.freeze)):
            parts = [rule, *(PRESETS[name] for name in rule.presets)]
            programs = [p if "/" in p else f"*/{p}" for part in parts for p in part.programs]
            hosts = [host for part in parts for host in part.hosts]
            ranges = [ipaddress.ip_network(each, strict=False) for each in rule.cidrs]
            self._rules.append(_Compiled(rule, _any_of(programs), _any_of(hosts), ranges))
            self.exact_hosts |= {host for host in hosts if "*" not in host}
            self.refuses_hosts |= bool(hosts) and rule.action == "refuse"

    def for_program(self, path: str, arguments: Sequence[str]) -> Rule | None:
        """By its own name, what that links to, and the script or module that it interprets."""
        if not self._rules:
            return None
        paths = {path, os.path.realpath(path)}
        if any(os.path.basename(each) == "busybox" for each in paths):  # it is many commands
            words = (word for word in map(os.path.basename, arguments) if word != "busybox")
            paths.add(f"/{next(words, '')}")
        if any(INTERPRETER.fullmatch(os.path.basename(each)) for each in paths):
            paths.add(os.path.join("/", _script_in(path, arguments)))
        return self._strictest(c for c in self._rules if any(map(c.programs.fullmatch, paths)))

    def for_destination(self, hosts: Iterable[str], destination: Destination | None) -> Rule | None:
        names = [host.lower().rstrip(".") for host in hosts]
        return self._strictest(
            each
            for each in self._rules
            if any(map(each.hosts.fullmatch, names))
            or (destination and any(destination.address in known for known in each.ranges))
        )

    def _strictest(self, matching: Iterable[_Compiled]) -> Rule | None:
        rules = [each.rule for each in matching]
        if len(rules) > 1 and any(rule.freeze for rule in rules):
            return msgspec.structs.replace(rules[0], freeze=True)
        return next(iter(rules), None)


def _script_in(interpreter: str, arguments: Sequence[str]) -> str:
    """Empty if it is given code, and not a file or a module."""
    inline = _INLINE_IN_SHELL if interpreter.endswith("sh") else _INLINE
    for argument in arguments[1:]:
        if not argument.startswith("-"):
            return argument
        if inline.fullmatch(argument):
            break
    return ""


def _any_of(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(_translated, patterns)) or "(?!)", re.DOTALL)


def _translated(pattern: str) -> str:
    """Only * is special. fnmatch's expressions never backtrack far."""
    return fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", pattern))


class HostAddresses:
    """A direct connection has only an address. So the rules' hosts are looked up, when needed."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._hosts = sorted(hosts)
        self._seen: dict[str, dict[str, float]] = {}
        self._lookup: asyncio.Future[list[None]] | None = None
        self._began = -float("inf")

    def refresh(self) -> bool:
        """Returns whether a lookup is under way that is worth waiting for."""
        is_idle = self._lookup is None or self._lookup.done()
        if self._hosts and is_idle and time.monotonic() - self._began > _LOOKUP_SECONDS:
            self._began, is_idle = time.monotonic(), False
            self._seen = {
                address: hosts for address, hosts in self._seen.items() if self.at(address)
            }
            self._lookup = asyncio.ensure_future(asyncio.gather(*map(self._look_up, self._hosts)))
        return not is_idle and time.monotonic() - self._began < _LONGEST_WAIT_SECONDS

    async def until_looked_up(self) -> None:
        assert self._lookup
        await asyncio.wait(
            [self._lookup], timeout=self._began + _LONGEST_WAIT_SECONDS - time.monotonic()
        )

    def at(self, address: str) -> list[str]:
        since = time.monotonic() - _KEPT_SECONDS
        return [host for host, moment in self._seen.get(address, {}).items() if moment > since]

    async def _look_up(self, host: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            # With a last dot, no search domain is tried.
            for *_, place in await asyncio.get_running_loop().getaddrinfo(
                f"{host}.", None, type=socket.SOCK_STREAM
            ):
                self._seen.setdefault(str(place[0]), {})[host] = time.monotonic()
