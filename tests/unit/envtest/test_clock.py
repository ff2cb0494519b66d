import asyncio
from datetime import timedelta

from envtest import FakeClock


async def test_advancing_fires_the_timers_that_are_due_in_order():
    clock, fired = FakeClock(stopped=True), []
    started = clock.now()
    timers = {n: clock.call_later(n, lambda n=n: fired.append(n)) for n in (30, 10, 20, 90)}
    timers[20].cancel()
    clock.advance(timedelta(minutes=1))
    assert (fired, clock.now() - started) == ([10, 30], timedelta(minutes=1))


async def test_a_running_clock_waits_only_for_what_is_left():
    clock, fired = FakeClock(), asyncio.Event()
    clock.call_later(3600.02, fired.set)
    clock.advance(3600)
    assert not fired.is_set()
    await asyncio.wait_for(fired.wait(), 30)
