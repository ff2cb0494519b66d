"""How large a pool must be for its recent claims."""

import pytest

from api.sandboxes import names
from api.sandboxes.pool_options import fault_in, time_to_live_in
from controller.autoscaler.demand import Demand

MEMORY = 600


def after(arrivals, start_seconds):
    demand = Demand(0, now=0)
    demand.note_start(start_seconds)
    for moment in arrivals:
        demand.note_claim(moment)
    return demand


@pytest.mark.parametrize(
    ("arrivals", "start_seconds", "members"),
    [
        ([1] * 40, 3, 50),  # a burst, and a quarter more
        ([n / 2 for n in range(200)], 3, 12),  # two a second: nine within 4 s
        ([n / 2 for n in range(200)], 19, 52),  # the same with members that start slowly
        ([10, 100, 200], 3, 2),
        ([], 3, 0),
    ],
)
def test_a_pool_holds_the_claims_of_one_start_time(arrivals, start_seconds, members):
    assert after(arrivals, start_seconds).needed(200, MEMORY)[0] == members


def test_it_steps_down_as_each_peak_is_forgotten():
    demand = after([0] * 40 + [300] * 8, 3)
    assert [demand.needed(now, MEMORY) for now in (599, 600, 900)] == [
        (50, 1),
        (10, 300),
        (0, None),
    ]


def test_a_new_leader_keeps_the_size_that_it_finds():
    assert Demand(30, now=100).needed(699, MEMORY) == (30, 1)


def test_one_member_that_flapped_does_not_inflate_the_pool():
    demand = Demand(0, now=0)
    for seconds in (2, 86400, 2):
        demand.note_start(seconds)
    assert demand.start_seconds == 3


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({names.MIN_REPLICAS: "2"}, "needs the annotation"),
        ({names.MIN_REPLICAS: "9", names.MAX_REPLICAS: "8"}, "is above"),
        ({names.MAX_REPLICAS: "-1"}, "whole number"),
        ({names.MAX_REPLICAS: "9" * 10}, "whole number"),
        ({names.MAX_REPLICAS: "5", names.SCALE_DOWN_AFTER: "10"}, "a time such as"),
        ({names.DEFAULT_TTL: "2h", names.MAX_TTL: "90m"}, "is above"),
        ({"sandbox.k8s.io/defualt-ttl": "1h"}, "did you mean sandbox.k8s.io/default-ttl"),
        ({"sandbox.k8s.io/maxTTL": "1h"}, "did you mean sandbox.k8s.io/max-ttl"),
        ({"sandbox.k8s.io/DEFAULT_TTL": "1h"}, "did you mean sandbox.k8s.io/default-ttl"),
        ({"sandbox.k8s.io/ttl": "1h"}, "did you mean sandbox.k8s.io/max-ttl"),
        ({"max-ttl": "1h"}, "did you mean sandbox.k8s.io/max-ttl"),
        ({"agents.x-k8s.io/max-replicas": "9"}, "did you mean sandbox.k8s.io/max-replicas"),
        ({names.MAX_TTL: "0s"}, "a time such as"),
    ],
)
def test_a_bad_annotation_is_named(annotations, cause):
    assert cause in fault_in(annotations)


def test_another_tools_annotations_are_no_fault():
    assert fault_in({"janitor/ttl": "1h", "example.com/max-replicas": "many"}) == ""


@pytest.mark.parametrize(
    ("text", "seconds"), [(" 1h30m0s", 5400), ("1.5h", 5400), ("604800s", 604800), ("07d", 604800)]
)
def test_a_time_may_be_written_in_many_ways(text, seconds):
    assert time_to_live_in({names.MAX_TTL: text}).longest.total_seconds() == seconds
