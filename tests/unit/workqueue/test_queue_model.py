"""The workqueue against a model made of lists, on a clock that only the test moves."""

import asyncio
import contextlib
from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from workqueue import Backoff, Clock, Priority, ShutDown, WorkQueue

KEYS = "abcd"
keys = st.sampled_from(KEYS)
priorities = st.sampled_from(Priority)


class StoppedClockLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


class Model:
    def __init__(self):
        self.waiting = []  # (key, priority), in the order that they reached that priority
        self.running = set()
        self.again = {}
        self.delayed = {}
        self.failures = Counter()
        self.closed = False

    def add(self, key, priority):
        if self.closed:
            return
        if key in self.running:
            self.again[key] = max(priority, self.again.get(key, priority))
        elif priority > dict(self.waiting).get(key, min(Priority) - 1):
            self.waiting = [*(entry for entry in self.waiting if entry[0] != key), (key, priority)]

    def delay(self, key, due, priority):
        if not self.closed:
            earlier_due, earlier_priority = self.delayed.get(key, (due, priority))
            self.delayed[key] = (min(due, earlier_due), max(priority, earlier_priority))

    def ring(self, now):
        for key in sorted(self.delayed, key=self.delayed.get):
            if self.delayed[key][0] <= now:
                self.add(key, self.delayed.pop(key)[1])

    def take(self):
        entry = max(self.waiting, key=lambda entry: entry[1])
        self.waiting.remove(entry)
        self.running.add(entry[0])
        return entry[0]

    def done(self, key):
        self.running.remove(key)
        if key in self.again:
            self.waiting.append((key, self.again.pop(key)))

    def shut_down(self, drain):
        self.closed, self.delayed = True, {}
        if not drain:
            self.waiting, self.again = [], {}


class QueueMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        runner = self.stack.enter_context(asyncio.Runner(loop_factory=StoppedClockLoop))
        self.loop = runner.get_loop()
        clock = Clock()
        clock.monotonic = self.loop.time
        self.queue = WorkQueue(backoff=Backoff(first=1, longest=4), clock=clock)
        self.model = Model()
        self.workers = []  # those that wait in `get`
        self.handed_out = []
        self.steps = 0

    def teardown(self):
        with self.stack:
            self.time_passes(10)
            while self.model.waiting or self.model.running:
                self.get()
                self.finish(min(self.model.running))
            assert self.queue.idle

    async def work(self):
        try:
            self.handed_out.append(await self.queue.get())
        except ShutDown:
            self.handed_out.append(ShutDown)

    def step(self, action):
        """Act inside the loop, let it come to rest, and compare what the workers were given."""

        async def act():
            action()
            for _ in range(3 + len(self.workers)):  # a shutdown wakes them one by one
                await asyncio.sleep(0)

        self.loop.run_until_complete(act())
        model, expected = self.model, []
        model.ring(self.loop.now)
        while len(expected) < len(self.workers) and (model.waiting or model.closed):
            expected.append(model.take() if model.waiting else ShutDown)
        assert self.handed_out == expected
        self.handed_out.clear()
        self.workers = [worker for worker in self.workers if not worker.done()]
        # No two timers are then due together, which the loop would ring in any order.
        self.loop.now += 1 / 4096
        self.steps += 1

    def finish(self, key):
        self.model.done(key)
        self.step(lambda: self.queue.done(key))

    @rule(key=keys, priority=priorities)
    def add(self, key, priority):
        self.model.add(key, priority)
        self.step(lambda: self.queue.add(key, priority))

    @rule(key=keys, seconds=st.integers(-1, 5), priority=priorities)
    def add_after(self, key, seconds, priority):
        self.model.delay(key, self.loop.now + seconds, priority)
        self.step(lambda: self.queue.add_after(key, seconds, priority))

    @rule(key=keys, priority=priorities)
    def retry(self, key, priority):
        self.model.delay(key, self.loop.now + min(4, 2 ** self.model.failures[key]), priority)
        self.model.failures[key] += 1
        self.step(lambda: self.queue.retry(key, priority))

    @rule(key=keys)
    def forget(self, key):
        del self.model.failures[key]
        self.step(lambda: self.queue.forget(key))

    @rule(key=keys)
    def cancel_delay(self, key):
        self.model.delayed.pop(key, None)
        self.step(lambda: self.queue.cancel_delay(key))

    @rule(seconds=st.integers(1, 3))
    def time_passes(self, seconds):
        self.loop.now += seconds
        self.step(lambda: None)

    @rule()
    def get(self):
        self.step(lambda: self.workers.append(self.loop.create_task(self.work())))

    @precondition(lambda self: self.workers)
    @rule(key=keys)
    def a_worker_is_cancelled_as_a_key_wakes_it(self, key):
        worker = self.workers.pop(0)
        self.model.add(key, Priority.NORMAL)
        self.step(lambda: (self.queue.add(key), worker.cancel()))

    @precondition(lambda self: self.model.running)
    @rule(data=st.data())
    def done(self, data):
        self.finish(data.draw(st.sampled_from(sorted(self.model.running))))

    @precondition(lambda self: self.steps > 20)  # or most runs would be spent on a closed queue
    @rule(drain=st.booleans())
    def shut_down(self, drain):
        self.model.shut_down(drain)
        self.step(lambda: self.queue.shut_down(drain=drain))

    @invariant()
    def counts_agree(self):
        queue, model = self.queue, self.model
        assert len(queue) == len(model.waiting)
        assert len(queue.running_seconds()) == len(model.running)
        assert queue.idle == (not model.waiting and not model.running)
        assert [queue.failures(key) for key in KEYS] == [model.failures[key] for key in KEYS]


TestTheQueueHandsOutWhatItsModelDoes = QueueMachine.TestCase
