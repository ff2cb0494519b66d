"""Validating and defaulting webhooks, from an AdmissionReview's request to its response."""

import abc
import base64
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeAlias

import msgspec

from api.client.client import Client
from api.errors import MalformedObject
from api.label_selector import LabelSelector
from api.model import Json, to_wire
from api.resource import R
from controller.runtime.tasks import name_of
from informers.callbacks import log_failure

Operation: TypeAlias = Literal["CREATE", "UPDATE", "DELETE"]


class Denied(Exception):
    """Raise it from a webhook to refuse the request. The user sees its text."""


@dataclass(frozen=True)
class Admission(Generic[R]):
    """The request that a webhook is asked about."""

    operation: Operation
    """CREATE, UPDATE or DELETE."""
    user: str
    """Who asks."""
    groups: Sequence[str]
    """That user's groups."""
    dry_run: bool
    """Whether nothing will be stored. Even if not, a later check may refuse: change nothing."""
    client: Client
    """To read other objects, or to ask for an access review."""
    warnings: list[str] = field(default_factory=list)
    """Append to it, and kubectl prints them."""
    _read_old: Callable[[], R | None] = lambda: None

    @functools.cached_property
    def old(self) -> R | None:
        """The stored object. None on CREATE. One that does not fit the class raises."""
        return self._read_old()


@dataclass(frozen=True)
class AdmissionWebhook(abc.ABC, Generic[R]):
    mutates: ClassVar[bool]

    kind: type[R]
    function: Callable[[R, Admission[R]], Awaitable[Any]]
    _: KW_ONLY
    operations: Sequence[Operation] = ("CREATE", "UPDATE")
    """Which requests it sees. On DELETE, the object is the stored one."""
    selector: LabelSelector | None = None
    """Which objects it sees, by their labels."""
    fail_open: bool = False
    """Admit requests while the operator cannot be reached. By default they are refused."""

    @property
    def resources(self) -> list[str]:
        info = self.kind.info
        # These two change a pod's spec too, and would be a way around a rule.
        guards_pods = info.qualified_name == "pods" and not self.mutates
        return [info.plural, *(["pods/ephemeralcontainers", "pods/resize"] if guards_pods else [])]

    async def review(self, request: Json, client: Client) -> Json:
        response: Json = {"uid": request["uid"], "allowed": False}
        raw, raw_old = request.get("object") or {}, request.get("oldObject") or {}
        user, warnings = request["userInfo"], list[str]()
        asked = Admission(
            request["operation"],
            user.get("username", ""),
            user.get("groups", ()),
            request.get("dryRun", False),
            client,
            warnings,
            lambda: self.kind.decode(msgspec.json.encode(raw_old)) if raw_old else None,
        )
        try:
            if not _only_finalizers_differ(raw, raw_old):
                response |= await self._decide(raw or raw_old, asked)
            response["allowed"] = True
        except (Denied, MalformedObject) as error:
            response["status"] = {"code": 403, "message": str(error)}
        except Exception:
            log_failure("a webhook failed", webhook=name_of(self.function))
            response["status"] = {"code": 500, "message": "it failed: see the operator's log"}
        return response | {"warnings": warnings}

    @abc.abstractmethod
    async def _decide(self, raw: Json, asked: Admission[R]) -> Json: ...


@dataclass(frozen=True)
class Validator(AdmissionWebhook[R]):
    """Calls `function(obj, admission)` before an object is stored. It raises `Denied` to refuse."""

    mutates = False

    function: Callable[[R, Admission[R]], Awaitable[None]]

    async def _decide(self, raw: Json, asked: Admission[R]) -> Json:
        verdict: object = await self.function(self.kind.decode(msgspec.json.encode(raw)), asked)  # type: ignore[func-returns-value]
        if verdict is not None:  # `return False` must not admit
            raise TypeError(f"a validator raises Denied or returns None, not {verdict!r}")
        return {}


@dataclass(frozen=True)
class Defaulter(AdmissionWebhook[R]):
    """Calls `function(obj, admission)` before validation, and stores the object that it returns.

    Fields that the class lacks are kept.
    """

    mutates = True

    function: Callable[[R, Admission[R]], Awaitable[R]]

    async def _decide(self, raw: Json, asked: Admission[R]) -> Json:
        given = self.kind.decode(msgspec.json.encode(raw))
        if not isinstance(wanted := await self.function(given, asked), self.kind):
            raise TypeError(f"a defaulter returns a {self.kind.__name__}, not {wanted!r}")
        whole = carried_over(raw, to_wire(given), to_wire(wanted))
        patch = [{"op": "remove", "path": f"/{key}"} for key in raw if key not in whole]
        patch += [
            {"op": "add", "path": f"/{key}", "value": value}
            for key, value in whole.items()
            if raw.get(key) != value
        ]
        encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
        return {"patchType": "JSONPatch", "patch": encoded} if patch else {}


def _only_finalizers_differ(new: Json, old: Json) -> bool:
    """An object from before a rule existed must still be able to go."""
    if not (new and old) or new["metadata"].get("finalizers") == old["metadata"].get("finalizers"):
        return False
    aside = {"finalizers": None, "managedFields": None}
    return new | {"metadata": new["metadata"] | aside} == old | {
        "metadata": old["metadata"] | aside
    }


def carried_over(raw: Any, before: Any, after: Any) -> Any:
    """Make the change from `before` to `after` in `raw`, of which `before` is the modelled part."""
    if before == after:
        return raw
    if isinstance(raw, dict) and isinstance(after, dict):
        known = before if isinstance(before, dict) else {}
        kept = {key: value for key, value in raw.items() if key in after or key not in known}
        for key, value in after.items():
            if key not in known or known[key] != value:
                kept[key] = carried_over(raw.get(key), known.get(key), value)
        return kept
    if isinstance(raw, list) and isinstance(before, list) and isinstance(after, list):
        origins = _origins(before, after)
        return [
            item if (at := origins.get(index)) is None else carried_over(raw[at], before[at], item)
            for index, item in enumerate(after)
        ]
    return after


def _origins(before: list[Any], after: list[Any]) -> dict[int, int]:
    """Which earlier item each is: an equal one, one with its name, or else the one in its place."""
    identities: list[Callable[[int, Any], object]] = [
        lambda index, item: msgspec.json.encode(item, order="sorted"),
        lambda index, item: str(item["name"]) if _is_named(item) else None,
        lambda index, item: None if _is_named(item) or len(before) != len(after) else index,
    ]
    origins: dict[int, int] = {}
    for identity in identities:
        free: dict[object, list[int]] = {}
        for index in sorted(set(range(len(before))) - set(origins.values()), reverse=True):
            free.setdefault(identity(index, before[index]), []).append(index)
        free.pop(None, None)
        for index, item in enumerate(after):
            if index not in origins and (candidates := free.get(identity(index, item))):
                origins[index] = candidates.pop()
    return origins


def _is_named(item: object) -> bool:
    return isinstance(item, dict) and "name" in item
