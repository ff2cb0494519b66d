"""Everything that happened in a trial, in the order that etcd stored it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias

from api import Key, Resource
from api.resource import R
from envtest.proxy import Call


@dataclass(frozen=True, slots=True)
class Step(Generic[R]):
    """One change to one object. A create has no `old`, and a removal has no `new`."""

    version: int
    obj: R
    """The object after the change, or its last state."""
    old: R | None
    new: R | None

    @property
    def starts_deletion(self) -> bool:
        return (
            self.old is not None and not self.old.deleting and (not self.new or self.new.deleting)
        )

    def __str__(self) -> str:
        verb = "removed" if self.new is None else "changed" if self.old else "created"
        return f"{self.obj.info.kind} {self.obj.name} {verb} at version {self.version}"


class World:
    """The objects that existed at one moment."""

    def __init__(self) -> None:
        self._objects: dict[type[Resource], dict[Key, Any]] = defaultdict(dict)

    def get(self, kind: type[R], key: Key | None) -> R | None:
        return self._objects[kind].get(key) if key else None

    def list(self, kind: type[R]) -> Sequence[R]:
        return [*self._objects[kind].values()]

    def apply(self, step: Step[Any]) -> None:
        objects = self._objects[type(step.obj)]
        if step.new is None:
            del objects[step.obj.key]
        else:
            objects[step.obj.key] = step.new


@dataclass(frozen=True)
class History:
    """The changes of a trial, and what an invariant needs to excuse some of them."""

    steps: Sequence[Step[Any]]
    deleted_by_test: Callable[[Step[Any]], bool]
    """Whether the workload or the harness asked for this deletion, rather than a controller."""
    contested: bool
    """Whether two controllers ran at once with no election."""
    late_writes: Sequence[Call]
    """Writes that the harness delivered after their sender had died or moved on."""

    def replay(self, *kinds: type[R]) -> Iterator[tuple[Step[R], World]]:
        """Each change to these kinds, with the objects of all kinds as that change left them."""
        world = World()
        for step in self.steps:
            world.apply(step)
            if isinstance(step.obj, kinds):
                yield step, world


# Yields a sentence for each violation.
Invariant: TypeAlias = Callable[[History], Iterable[str]]
