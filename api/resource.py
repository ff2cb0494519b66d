"""Top-level API objects, their metadata, and where each kind lives on the server."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import msgspec
from msgspec.structs import force_setattr

from api.conditions import Status
from api.errors import MalformedObject
from api.frozen import EMPTY
from api.leniency import mended
from api.model import Json, Model, to_wire


class Key(NamedTuple):
    """Names an object within its kind. The namespace is empty for cluster-scoped kinds."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class OwnerReference(Model, omit_empty=True):
    """Names an object that this one is deleted with."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False
    block_owner_deletion: bool = False

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def is_a(self, kind: "type[Resource]") -> bool:
        """Compare group and kind; a reference may name any version."""
        return self.kind == kind.info.kind and self.group == kind.info.group


class ObjectMeta(Model, omit_empty=True):
    """An object's `metadata`."""

    name: str = ""
    namespace: str = ""
    generate_name: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY
    owner_references: tuple[OwnerReference, ...] = ()
    finalizers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column:
    """A column of `kubectl get`. A wide one shows only with `-o wide`."""

    name: str
    json_path: str
    type: str = "string"
    wide: bool = False


@dataclass(frozen=True)
class KindInfo:
    """What a kind's class statement declares."""

    kind: str
    group: str
    version: str
    plural: str
    namespaced: bool = True
    short_names: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    scalable: bool = False
    rules: tuple[Mapping[str, str], ...] = ()
    zero_defaults: bool = True
    """Whether its CRD also states defaults such as 0 and false."""

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def qualified_name(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


_NEVER_STORED = datetime.fromtimestamp(0, UTC)


class Resource(Model):
    """An API object. Declare a kind as `class Banner(Resource, group=..., version=...)`."""

    info: ClassVar[KindInfo]

    metadata: ObjectMeta

    @classmethod
    def _declare(cls, **declared: Any) -> None:
        if declared:
            kind = declared.setdefault("kind", cls.__name__)
            parent = getattr(cls, "info", None)
            if parent and (parent.kind, parent.group) == (kind, declared.get("group")):
                declared = vars(parent) | declared  # another version must not escape its rules
            declared.setdefault("plural", _plural(kind))
            cls.info = KindInfo(**declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        status, generation = getattr(self, "status", None), self.metadata.generation
        if generation > 1 and isinstance(status, Status):
            force_setattr(self, "status", status.at_generation(generation))

    @classmethod
    def decode(cls, encoded: bytes | msgspec.Raw) -> Self:
        """Read it from JSON. Raises MalformedObject."""
        try:
            try:
                decoded: Self = _decoder(cls).decode(encoded)
            except msgspec.ValidationError:
                decoded = _decoder(cls).decode(mended(encoded, cls))
        except Exception as error:  # a kind's own __post_init__ may raise anything
            raise MalformedObject(f"cannot read this {cls.__name__}: {error}") from None
        return decoded

    def manifest(self) -> Json:
        """The object as plain data, as it is sent to the server."""
        return {"apiVersion": self.info.api_version, "kind": self.info.kind, **to_wire(self)}

    @property
    def name(self) -> str:
        """From its metadata, as are `namespace`, `uid`, `labels` and `annotations`."""
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def key(self) -> Key:
        """Its namespace and name."""
        metadata = self.metadata
        return tuple.__new__(Key, (metadata.namespace, metadata.name))  # twice as fast as Key()

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def labels(self) -> Mapping[str, str]:
        return self.metadata.labels

    @property
    def annotations(self) -> Mapping[str, str]:
        return self.metadata.annotations

    @property
    def created(self) -> datetime:
        """Its creationTimestamp."""
        return self.metadata.creation_timestamp or _NEVER_STORED

    @property
    def deleting(self) -> bool:
        """Whether its deletion has been asked for."""
        return self.metadata.deletion_timestamp is not None

    @property
    def controller_ref(self) -> OwnerReference | None:
        """The owner reference of the object that controls it."""
        for owner in self.metadata.owner_references:
            if owner.controller:
                return owner
        return None

    def controlled_by(self, owner: "Resource") -> bool:
        """Match by UID: a successor with the owner's name is another object."""
        reference = self.controller_ref
        return reference is not None and reference.uid == owner.uid

    def controller_key(self, kind: "type[Resource]") -> Key | None:
        """The key of this object's controller, if that is of the given kind."""
        reference = self.controller_ref
        if reference is None or not reference.is_a(kind):
            return None
        return Key(self.namespace if kind.info.namespaced else "", reference.name)


R = TypeVar("R", bound=Resource)

ObjectVersion: TypeAlias = tuple[str, str]  # UID and resourceVersion


def object_version(obj: Resource) -> ObjectVersion:
    return obj.uid, obj.metadata.resource_version


@functools.cache
def _decoder(kind: type[Resource]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def _plural(kind: str) -> str:
    name = kind.lower()
    if re.search("[^aeiou]y$", name):
        return name[:-1] + "ies"
    return name + ("es" if name.endswith(("s", "x", "z", "ch", "sh")) else "s")
