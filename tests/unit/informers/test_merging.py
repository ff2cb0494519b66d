"""The watch and our own writes report the same objects, in any order."""

import itertools
import sys
from unittest import mock

import pytest

from api import Client, ConfigMap, Key, ObjectMeta, Pod, Selector
from informers import Informer, InformerFactory, Scope

KEY = Key("ns", "a")


def version(number, uid="one", name="a", labels=None):
    labels = {"in": "scope"} if labels is None else labels
    metadata = ObjectMeta(
        name=name, namespace="ns", uid=uid, resource_version=str(number), labels=labels
    )
    return ConfigMap(metadata=metadata)


@pytest.fixture
def informer():
    return Informer(Client(), ConfigMap, Scope(selector=Selector.parse("in")))


@pytest.fixture
def changes(informer):
    seen = []
    informer.subscribe(lambda change: seen.append((change.old, change.new)))
    return seen


def test_our_write_shows_at_once_and_its_echo_and_older_events_are_dropped(informer, changes):
    informer.note_stored(version(5))
    informer.changed(version(4))
    informer.changed(version(5))
    assert changes == [(None, version(5))]


def test_a_late_reply_does_not_bring_back_a_deleted_object(informer):
    informer.deleted(version(6))
    informer.advanced(6)
    informer.note_stored(version(5))
    assert informer.get(KEY) is None


def test_what_we_deleted_stays_gone_while_the_watch_catches_up(informer):
    informer.note_stored(version(5))
    informer.note_gone(version(5))
    informer.changed(version(5))
    assert informer.get(KEY) is None


def test_a_successor_is_a_delete_and_an_add_and_survives_its_predecessors_events(informer, changes):
    old, new = version(1), version(9, uid="two")
    informer.changed(old)
    informer.note_stored(new)
    informer.changed(version(2))
    informer.deleted(version(3))
    assert changes == [(None, old), (old, None), (None, new)]


def test_a_write_that_leaves_the_selector_removes_the_object_until_it_returns(informer):
    informer.changed(version(1))
    informer.note_stored(version(3, labels={}))
    informer.changed(version(2))
    assert informer.get(KEY) is None
    informer.deleted(version(3))
    informer.changed(version(4))
    assert informer.get(KEY) == version(4)


async def test_a_relist_reports_what_went_missing_but_keeps_newer_writes(informer, changes):
    missed, newer = version(1), version(12, uid="b", name="b")
    await informer.replace([missed], 1)
    informer.note_stored(newer)
    await informer.replace([], 10)
    assert changes[-1] == (missed, None)
    assert list(informer.store) == [newer]


async def test_a_list_from_before_our_delete_does_not_undo_it(informer):
    await informer.replace([version(1)], 1)
    informer.note_gone(version(1))
    await informer.replace([version(1)], 2)
    assert informer.get(KEY) is None


async def test_a_restored_etcd_replaces_everything(informer):
    await informer.replace([version(50), version(60, uid="b", name="b")], 60)
    await informer.replace([version(5)], 7)
    assert list(informer.store) == [version(5)]


def test_indexes_follow_changes_and_are_current_when_handlers_run(informer):
    def by_colour(obj):
        return [obj.labels["colour"]]  # raises for an object without one

    informer.store.add_index(by_colour)
    reds = []
    informer.subscribe(lambda _: 1 / 0)
    informer.subscribe(lambda _: reds.append(len(informer.store.lookup(by_colour, "red"))))
    for number, labels in enumerate(
        [{"colour": "red"}, {"colour": "blue"}, {}, {"colour": "red"}], 1
    ):
        informer.changed(version(number, labels=labels))
    informer.deleted(version(9))
    assert reds == [1, 0, 0, 1, 0]


async def test_a_restore_that_raised_the_revision_still_turns_objects_back(informer, changes):
    same, edited = version(3, uid="b", name="b"), version(50)
    await informer.replace([same, edited], 60)
    changes.clear()
    await informer.replace([same, version(5)], 1_000_000)
    assert changes == [(edited, version(5))]


async def test_a_restore_brings_back_what_we_deleted(informer):
    await informer.replace([version(5)], 5)
    informer.note_gone(version(5))
    informer.list_begins()
    await informer.replace([version(5)], 1_000_000)
    assert informer.get(KEY) == version(5)


async def test_a_create_that_is_older_than_the_cache_makes_every_kind_list_again():
    factory = InformerFactory(Client())
    maps, pods = factory.informer(ConfigMap), factory.informer(Pod)
    await maps.replace([], 60)
    with mock.patch.object(pods, "relist") as relist:
        maps.note_created(version(61), maps.position)
        relist.assert_not_called()
        maps.note_created(version(7), maps.position)
        relist.assert_called_once()


def test_an_index_that_changes_its_mind_breaks_nothing(informer):
    answers = itertools.count()

    def unsteady(obj):
        return [next(answers)]

    informer.store.add_index(unsteady)
    informer.changed(version(1))
    informer.changed(version(2))
    assert informer.get(KEY) == version(2)
    informer.deleted(version(3))
    assert informer.store.lookup(unsteady, 0) == []


def test_a_handler_that_fails_on_what_is_there_already_is_still_subscribed(informer):
    seen = []
    informer.changed(version(1))
    informer.subscribe(lambda change: (seen.append(change.new), sys.exit(1)))
    informer.changed(version(2))
    assert seen == [version(1), version(2)]
