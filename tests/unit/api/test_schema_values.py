"""Whatever a schema admits can be decoded, shown and reckoned with."""

import io
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes.utils import quantity as official
from rich.console import Console

from api import Condition, Sandbox, SandboxClaim, ShortSandbox, crd_for
from api.clock import EARLIEST, LATEST, later, micro_time, nearest_time, time_span
from api.quantities import parse_quantity
from api.sandboxes import ALL_KINDS
from api.sandboxes.sandbox import is_service_name, service_name
from controller import Settings
from controller.claim.expiry import deadline_of
from controller.shortform.desired import new_sandbox
from controller.warmpool.plan import due_ready_by
from sandboxctl.overview import overview
from tests.support import claim
from tests.support.schema_values import INT64, instances, integers, names, quantities, times

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def stored(kind):
    schema = crd_for(kind)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    parts = {part: instances(schema[part]) for part in ("spec", "status") if part in schema}
    metadata = st.fixed_dictionaries({"name": names, "namespace": st.just("n"), "uid": st.uuids()})
    return st.fixed_dictionaries({"metadata": metadata, **parts}).map(msgspec.json.encode)


def moment(text):
    body = {"metadata": {}, "spec": {"shutdownTime": text}}
    return ShortSandbox.decode(msgspec.json.encode(body)).spec.shutdown_time


@pytest.mark.parametrize("kind", ALL_KINDS, ids=lambda kind: kind.__name__)
def test_every_stored_object_decodes_and_shows(kind):
    @settings(max_examples=settings().max_examples // 3)
    @given(stored(kind))
    def check(encoded):
        obj = kind.decode(encoded)
        assert kind.decode(msgspec.json.encode(obj)) == obj
        Console(file=io.StringIO()).print(overview([obj], None, NOW))
        if kind is ShortSandbox:
            assert new_sandbox(obj, Settings()).spec.shutdown_time == obj.spec.shutdown_time
        if kind is Sandbox and not (obj.ready or obj.status.holds("Finished")):
            assert due_ready_by(obj, time_span(INT64)) == LATEST

    check()


@given(times)
def test_a_time_keeps_its_side_of_the_present(text):
    if (year := int(text[:4])) not in (2029, 2030):
        assert (moment(text) < NOW) == (year < 2030)


@given(st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1)), st.sampled_from(["Z", "-23:59"]))
def test_the_lenient_reading_of_a_time_agrees_with_the_strict_one(naive, zone):
    text = naive.isoformat() + zone
    assert nearest_time(text) == datetime.fromisoformat(text)


@given(times, integers())
def test_sums_of_times_never_overflow_or_change_direction(text, seconds):
    start = later(moment(text), timedelta())
    end = later(start, time_span(seconds))
    assert EARLIEST <= end <= LATEST
    assert end >= start if seconds >= 0 else end <= start
    assert moment(micro_time(end)) == end


@given(times, integers(0))
def test_a_ttl_never_ends_a_claim_before_its_work_finished(text, ttl):
    finished = Condition.true("Finished", "Done").replace(last_transition_time=moment(text))
    done = claim()
    lifecycle = done.spec.lifecycle.replace(ttl_seconds_after_finished=ttl)
    done = SandboxClaim(
        metadata=done.metadata,
        spec=done.spec.replace(lifecycle=lifecycle),
        status=done.status.replace(conditions=(finished,)),
    )
    assert deadline_of(done) >= min(moment(text), LATEST)


@given(quantities)
def test_a_quantity_is_at_most_an_int64(amount):
    assert 0 <= parse_quantity(amount) <= INT64


@given(quantities)
def test_a_quantity_is_read_as_the_official_client_reads_it(amount):
    assert parse_quantity(amount) == min(INT64, official.parse_quantity(amount))


@given(names, st.sampled_from(["b2c4d", "0123456789"]))
def test_any_name_gives_one_that_suits_a_service(name, suffix):
    assert is_service_name(service_name(name, suffix))
