"""An informer between a model server's lagging watch and replies that come in any order."""

import os
from collections import Counter
from typing import NamedTuple
from unittest import mock

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from api import Client, ConfigMap, ObjectMeta, Selector
from informers import Informer, Scope
from informers.reflector import version_of

SCOPE = Scope(selector=Selector.parse("in"))
names = st.sampled_from("aab")  # races need several writes to one name
replies = st.sampled_from(["at once", "late", "never"])  # never: it was someone else's write


def selected(obj):
    return obj is not None and SCOPE.includes(obj)


class Entry(NamedTuple):
    old: ConfigMap | None
    new: ConfigMap | None


class Server:
    """Entry n of the log has resourceVersion n + 1."""

    def __init__(self):
        self.objects = {}
        self.log = []

    @property
    def version(self):
        return len(self.log)

    def write(self, name, inside):
        old, version = self.objects.get(name), str(self.version + 1)
        metadata = ObjectMeta(
            namespace="ns",
            name=name,
            uid=old.uid if old else f"uid-{version}",
            resource_version=version,
            labels={"in": ""} if inside else {},
        )
        self.objects[name] = new = ConfigMap(metadata=metadata)
        self.log.append(Entry(old, new))
        return new

    def delete(self, name):
        self.log.append(Entry(self.objects.pop(name), None))

    def list(self):
        return [obj for _, obj in sorted(self.objects.items()) if selected(obj)]


class InformerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.server = Server()
        self.informer = Informer(Client(os.devnull), ConfigMap, SCOPE)
        self.watched = 0
        self.listing = None
        self.late_replies = []
        self.changes = []
        self.replayed = {}
        self.shown = Counter()  # by key, the highest version that handlers have seen
        self.told = Counter()  # by key, the highest version that a reply has carried
        self.known_gone = {}  # by UID, the version at which it was taken out of the store
        # Only collect here: the informer swallows what a handler raises.
        self.informer.subscribe(self.changes.append)
        self.start_relist()

    def teardown(self):
        self.catch_up()

    # Writes, and their replies

    @rule(name=names, inside=st.sampled_from([True, True, False]), reply=replies)
    def write(self, name, inside, reply):
        self.answer(reply, self.note_stored, self.server.write(name, inside))

    @precondition(lambda self: self.server.objects)
    @rule(data=st.data(), reply=replies)
    def delete(self, data, reply):
        doomed = self.server.objects[data.draw(st.sampled_from(sorted(self.server.objects)))]
        # A delete is conditional on the UID alone, so its sender may hold any version.
        versions = [new for _, new in reversed(self.server.log) if new and new.uid == doomed.uid]
        self.server.delete(doomed.name)
        self.answer(reply, self.note_gone, data.draw(st.sampled_from(versions)))

    @precondition(lambda self: self.late_replies)
    @rule(data=st.data())
    def a_late_reply_arrives(self, data):
        note, obj = self.late_replies.pop(data.draw(st.integers(0, len(self.late_replies) - 1)))
        note(obj)

    def answer(self, reply, note, obj):
        if reply == "at once":
            note(obj)
        elif reply == "late":
            self.late_replies.append((note, obj))

    def note_stored(self, obj):
        self.informer.note_stored(obj)
        if selected(obj) and self.server.objects.get(obj.name) == obj:
            assert self.informer.get(obj.key) == obj, "a write that cannot be read back"
        if version_of(obj) > self.watched:
            self.told[obj.key] = max(self.told[obj.key], version_of(obj))

    def note_gone(self, obj):
        if (cached := self.informer.get(obj.key)) and cached.uid == obj.uid:
            self.known_gone[obj.uid] = version_of(cached)
        self.informer.note_gone(obj)
        if version_of(obj) > self.watched:
            self.told[obj.key] = max(self.told[obj.key], version_of(obj) + 1)

    # The reflector

    @precondition(lambda self: not self.listing and self.watched < self.server.version)
    @rule(bookmark=st.booleans())
    def the_watch_moves_on(self, bookmark):
        old, new = self.server.log[self.watched]
        self.watched += 1
        if selected(new):
            self.informer.changed(new)
        elif selected(old):  # leaving the selector looks just like being deleted
            last = old.metadata.replace(resource_version=str(self.watched))
            self.informer.deleted(old.replace(metadata=last))
            if self.watched > self.known_gone.get(old.uid, self.watched):
                del self.known_gone[old.uid]
        if selected(new) or selected(old) or bookmark:
            self.informer.advanced(self.watched)

    @precondition(lambda self: not self.listing)
    @rule()
    def start_relist(self):
        self.informer.list_begins()
        objects, version = self.server.list(), self.server.version
        self.listing = (self.informer.replace(objects, version), objects, version)

    @precondition(lambda self: self.listing)
    @rule()
    def the_relist_moves_on(self):
        """By one object, so that replies arrive in the middle."""
        replacing, objects, version = self.listing
        try:
            with mock.patch("informers.informer._CHANGES_BETWEEN_YIELDS", 1):
                replacing.send(None)
        except StopIteration:
            self.listing, self.watched = None, version
            listed = {obj.uid for obj in objects}
            self.known_gone = {
                uid: at for uid, at in self.known_gone.items() if uid in listed or at > version
            }

    def catch_up(self):
        while self.listing or self.watched < self.server.version:
            if self.listing:
                self.the_relist_moves_on()
            else:
                self.the_watch_moves_on(bookmark=False)
            self.check()
        self.informer.advanced(self.watched)
        for note, obj in self.late_replies:
            note(obj)
            self.check()
        assert sorted(self.informer.store, key=lambda obj: obj.name) == self.server.list()
        assert not self.informer._tombstones
        assert not self.informer._floors

    # What always holds

    @invariant()
    def check(self):
        for change in self.changes:
            self.replay(change)
        self.changes.clear()
        assert {obj.key: obj for obj in self.informer.store} == self.replayed
        for obj in self.informer.store:
            assert selected(obj)
            assert version_of(obj) >= self.told[obj.key], "older than a reply"
            assert obj.uid not in self.known_gone, "back before the watch said that it had left"

    def replay(self, change):
        key = change.versions[0].key
        assert self.replayed.pop(key, None) == change.old
        assert len({obj.uid for obj in change.versions}) == 1
        if change.new:
            assert version_of(change.new) > self.shown[key], "back to an older version"
            self.shown[key] = version_of(change.new)
            self.replayed[key] = change.new


TestWatchAndRepliesMergeWithoutGoingBack = InformerMachine.TestCase
