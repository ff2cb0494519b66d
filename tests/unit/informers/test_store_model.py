"""The store's indexes against a scan of a plain dict."""

import itertools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from api import ConfigMap, Key, ObjectMeta
from informers import Store

KEYS = [Key(namespace, name) for namespace in "xy" for name in "ab"]
VALUES = "xyz"


def by_namespace(obj):
    return [obj.namespace]


def by_every_value(obj):
    yield from obj.labels.values()  # none, several, or the same one twice


def by_colour(obj):
    return [obj.labels["colour"]]  # raises for an object without one


INDEXES = [by_namespace, by_every_value, by_colour]


def is_filed(obj, index, value):
    return (index is not by_colour or "colour" in obj.labels) and value in index(obj)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store = Store()
        self.objects = {}
        self.files = {}  # the keys under each (index, value), longest there first

    def refile(self):
        for (index, value), before in self.files.items():
            now = [key for key, obj in self.objects.items() if is_filed(obj, index, value)]
            before[:] = [key for key in dict.fromkeys(before + now) if key in now]

    @rule(
        key=st.sampled_from(KEYS),
        labels=st.dictionaries(st.sampled_from(["colour", "size"]), st.sampled_from(VALUES)),
    )
    def put(self, key, labels):
        obj = ConfigMap(metadata=ObjectMeta(namespace=key.namespace, name=key.name, labels=labels))
        assert self.store.put(obj) is self.objects.get(key)
        self.objects[key] = obj
        self.refile()

    @rule(key=st.sampled_from(KEYS))
    def remove(self, key):
        assert self.store.remove(key) is self.objects.pop(key, None)
        self.refile()

    @rule(index=st.sampled_from(INDEXES))
    def add_index(self, index):
        self.store.add_index(index)
        for value in VALUES:
            self.files.setdefault((index, value), [])
        self.refile()

    @invariant()
    def holds_the_latest_of_each_key(self):
        assert len(self.store) == len(self.objects)
        assert {obj.key: obj for obj in self.store} == self.objects
        assert all(self.store.get(key) is self.objects.get(key) for key in KEYS)

    @invariant()
    def lookups_agree_with_a_scan(self):
        for index, value in itertools.product(INDEXES, VALUES):
            if (keys := self.files.get((index, value))) is not None:
                assert self.store.lookup(index, value) == [self.objects[key] for key in keys]
            else:
                with pytest.raises(LookupError, match="never added"):
                    self.store.lookup(index, value)


TestIndexesAgreeWithAScan = StoreMachine.TestCase
