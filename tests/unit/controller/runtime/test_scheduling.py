"""The scheduler and its queues, on a clock that only the test moves."""

import asyncio

import pytest

from controller.runtime.scheduling import ScheduledQueue, Scheduler
from envtest import FakeClock
from workqueue import Priority, ShutDown

IDLE, LOW, NORMAL, HIGH = Priority


class Pool:
    """Workers that hold each key until the test finishes it."""

    def __init__(self, scheduler, workers, prioritized):
        self.queue = ScheduledQueue(scheduler, workers, prioritized=prioritized)
        self.started, self._running = [], {}
        self.tasks = [asyncio.create_task(self._work()) for _ in range(workers)]

    async def _work(self):
        while True:
            key = await self.queue.get()
            self.started.append(key)
            self._running[key] = finished = asyncio.Event()
            await finished.wait()
            self.queue.done(key)

    async def add(self, priority, *keys):
        for key in keys:
            self.queue.add(key, priority)
        await settle()

    async def finish(self, key):
        self._running.pop(key).set()
        await settle()


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


@pytest.fixture
def clock():
    return FakeClock(stopped=True)


@pytest.fixture
def elapse(clock):
    async def in_small_steps(seconds):
        for _ in range(round(seconds / 0.025)):
            clock.advance(0.025)
            await settle()

    return in_small_steps


@pytest.fixture
async def pool(clock):
    scheduler, pools = Scheduler(clock), []

    def make(workers=8, prioritized=True):
        pools.append(Pool(scheduler, workers, prioritized))
        return pools[-1]

    yield make
    tasks = [task for each in pools for task in each.tasks]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize("priority", [NORMAL, LOW, IDLE])
async def test_other_work_waits_for_an_urgent_reconcile_of_any_controller(pool, elapse, priority):
    claims, others = pool(), pool()
    await claims.add(HIGH, "urgent")
    await others.add(priority, "other")
    await elapse(0.1)
    assert others.started == []
    await claims.finish("urgent")
    assert others.started == ["other"]


async def test_normal_work_waits_a_quarter_of_a_second_at_most(pool, elapse):
    workers = pool()
    await workers.add(HIGH, "stuck")
    await workers.add(NORMAL, "a", "b")
    await elapse(0.2)
    assert workers.started == ["stuck"]
    await elapse(0.1)
    assert workers.started == ["stuck", "a", "b"]


async def test_the_share_of_work_that_is_held_back_doubles(pool, elapse):
    claims, pools = pool(), pool(100)
    await claims.add(HIGH, "stuck")
    await pools.add(LOW, *range(100))
    shares = []
    for _ in range(3):
        pools.started.clear()
        await elapse(2)
        shares.append(round(len(pools.started) / 8))  # a permit lapses after 0.25 s
    assert shares == [1, 2, 4]


async def test_a_waiting_key_can_still_be_promoted(pool):
    workers = pool()
    await workers.add(HIGH, "first")
    await workers.add(LOW, "a", "b")
    await workers.add(HIGH, "b")
    assert workers.started == ["first", "b"]


async def test_a_lower_priority_gets_one_key_in_four(pool, elapse):
    workers = pool(1)
    await workers.add(HIGH, *range(8))
    await workers.add(NORMAL, "x", "y")
    await elapse(0.3)
    for _ in range(8):
        await workers.finish(workers.started[-1])
    assert workers.started == [0, 1, 2, 3, "x", 4, 5, 6, "y"]


async def test_background_work_leaves_a_worker_free(pool, elapse):
    workers = pool(8)
    await workers.add(LOW, *range(10))
    assert len(workers.started) == 4  # the concurrency limit at first
    await elapse(1)
    assert len(workers.started) == 7
    await workers.add(HIGH, "urgent")
    assert workers.started[-1] == "urgent"


async def test_a_controller_without_priorities_is_limited_only_by_its_workers(pool):
    workers = pool(20, prioritized=False)
    await workers.add(IDLE, *range(30))
    assert len(workers.started) == 20


async def test_nothing_waits_for_a_reconcile_that_is_given_up_on(pool, elapse):
    workers = pool()
    await workers.add(HIGH, "slow")
    await workers.add(LOW, "refill")
    workers.queue.stop_waiting_for("slow")
    await elapse(0.025)
    assert workers.started == ["slow", "refill"]


async def test_a_background_reconcile_writes_once_freely_and_then_gives_way(pool, elapse):
    workers, written = pool(), []
    await workers.add(LOW, "refill")
    await workers.add(HIGH, "urgent")

    async def write_twice(pace):
        for number in (1, 2):
            async with pace():
                written.append(number)

    writing = asyncio.create_task(write_twice(workers.queue.pace("refill")))
    await elapse(0.1)
    assert written == [1]
    await workers.finish("urgent")
    await elapse(0.025)
    assert (written, writing.done()) == ([1, 2], True)


async def test_deferred_work_is_due_that_long_after_it_first_came_up(pool, elapse):
    workers = pool()
    for _ in range(2):
        await workers.add(NORMAL, "key")
        assert workers.queue.defer("key", 1)
        await workers.finish("key")
        assert not workers.queue.idle
        await elapse(0.55)
    assert workers.started == ["key"] * 3
    assert not workers.queue.defer("key", 1)
    await workers.finish("key")
    assert workers.queue.idle


async def test_a_retry_defers_nothing(pool, elapse):
    workers = pool()
    workers.queue.retry("key")
    await elapse(0.025)
    assert not workers.queue.defer("key", 1)


async def test_a_shutdown_ends_every_free_worker(pool):
    workers = pool(3)
    await settle()
    workers.queue.shut_down(drain=False)
    ended = await asyncio.gather(*workers.tasks, return_exceptions=True)
    assert [type(outcome) for outcome in ended] == [ShutDown] * 3
