import asyncio

import pytest

from workqueue import Backoff, Priority, ShutDown, TokenBucket, WorkQueue


async def drain(queue):
    keys = []
    while len(queue):
        keys.append(await queue.get())
        queue.done(keys[-1])
    return keys


async def test_duplicates_merge_and_keep_their_place():
    queue = WorkQueue()
    for key in "abab":
        queue.add(key)
    assert await drain(queue) == ["a", "b"]


async def test_a_key_added_while_it_runs_waits_and_runs_once_more():
    queue = WorkQueue()
    queue.add("a")
    await queue.get()
    queue.add("a")
    queue.add("a")
    assert len(queue) == 0
    queue.done("a")
    assert await drain(queue) == ["a"]


async def test_urgent_keys_go_first_and_a_key_only_moves_up():
    queue = WorkQueue()
    for key, priority in [
        ("listed", "LOW"),
        ("promoted", "LOW"),
        ("new", "NORMAL"),
        ("promoted", "HIGH"),
        ("new", "LOW"),
    ]:
        queue.add(key, Priority[priority])
    assert await drain(queue) == ["promoted", "new", "listed"]


@pytest.mark.parametrize("delays", [(0.01, 600), (600, 0.01)])
async def test_the_earlier_delay_wins(delays):
    queue = WorkQueue()
    for delay in delays:
        queue.add_after("a", delay)
    assert len(queue) == 0
    assert await asyncio.wait_for(queue.get(), 30) == "a"


async def test_failures_count_per_key_until_forgotten():
    queue = WorkQueue()
    for key in "aab":
        queue.retry(key)
    queue.forget("b")
    assert (queue.failures("a"), queue.failures("b")) == (2, 0)
    assert {await queue.get(), await queue.get()} == {"a", "b"}


async def test_retries_share_one_limit_unless_exempt():
    queue = WorkQueue(retry_limit=TokenBucket(rate=0.001, burst=1))
    queue.retry("first")
    queue.retry("over the limit")
    queue.retry("exempt", limited=False)
    assert {await queue.get(), await queue.get()} == {"first", "exempt"}
    assert len(queue) == 0


@pytest.mark.parametrize(("drained", "expected"), [(True, ["a", "b", "a"]), (False, ["a"])])
async def test_shutdown_lets_workers_finish(drained, expected):
    queue = WorkQueue()
    queue.add("a")
    queue.add("b")
    done = [await queue.get()]
    queue.add("a")
    queue.shut_down(drain=drained)
    queue.add("too late")
    assert not queue.idle
    queue.done("a")
    assert done + await drain(queue) == expected
    await queue.join()
    with pytest.raises(ShutDown):
        await queue.get()


async def test_shutdown_wakes_every_waiting_worker():
    queue = WorkQueue()
    workers = asyncio.gather(*(queue.get() for _ in range(3)), return_exceptions=True)
    await asyncio.sleep(0)
    queue.shut_down()
    assert [type(outcome) for outcome in await workers] == [ShutDown] * 3


@pytest.mark.parametrize(("failures", "delay"), [(0, 0.005), (3, 0.04), (18, 1000), (5000, 1000)])
def test_backoff_doubles_to_a_cap_without_overflowing(failures, delay):
    assert Backoff().delay(failures) == delay


def test_a_token_bucket_bursts_then_paces():
    now = [0.0]
    bucket = TokenBucket(rate=2, burst=3, clock=lambda: now[0])
    assert [bucket.reserve() for _ in range(5)] == [0, 0, 0, 0.5, 1]
    assert bucket.take(9) == 0
    now[0] = 100
    assert bucket.take(9) == 3


async def test_a_resting_key_waits_and_then_runs_once():
    queue = WorkQueue()
    queue.add("a")
    queue.done(await queue.get(), rest_seconds=0.05)
    queue.add("a")
    queue.add("a", Priority.HIGH)
    assert (len(queue), queue.idle) == (0, False)
    queue.done(await queue.get())
    assert queue.idle


async def test_the_shared_limit_never_stretches_a_retry_past_the_longest_backoff():
    queue = WorkQueue(backoff=Backoff(longest=0.05), retry_limit=TokenBucket(rate=0.01, burst=1))
    for key in "abc":
        queue.retry(key)
    async with asyncio.timeout(10):
        assert {await queue.get() for _ in "abc"} == set("abc")
