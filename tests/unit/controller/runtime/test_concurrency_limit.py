from controller.runtime.scheduling.concurrency_limit import HIGHEST, LOWEST, ConcurrencyLimit
from envtest import FakeClock
from workqueue import Clock


def limit_against(cores, round_trip, limit=None):
    """Keep the limit full, on a server that takes 4 ms a write and has this many cores."""
    limit = limit or ConcurrencyLimit(Clock())
    limit.observe(round_trip + 0.004, in_flight=1)
    for _ in range(2000):
        limit.observe(round_trip + 0.004 * max(1, limit.value / cores), limit.value)
    return limit.value


def test_it_settles_where_the_server_starts_to_queue():
    assert limit_against(cores=2, round_trip=0) in (5, 6, 7)
    assert limit_against(cores=64, round_trip=0.02) == HIGHEST


def test_it_falls_under_overload_and_gets_used_to_a_slower_server():
    clock = FakeClock(stopped=True)
    limit = ConcurrencyLimit(clock)
    assert limit_against(64, 0, limit) == HIGHEST
    assert limit_against(64, 0.1, limit) == LOWEST
    for _ in range(2):
        clock.advance(31)
        reached = limit_against(64, 0.1, limit)
    assert reached == HIGHEST


def test_unused_room_does_not_raise_it():
    limit = ConcurrencyLimit(Clock())
    before = limit.value
    for _ in range(100):
        limit.observe(0.004, in_flight=1)
    assert limit.value == before
