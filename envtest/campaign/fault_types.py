"""The faults of a campaign. Each strikes at one write, or at one event of a watch."""

import asyncio
import json
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from envtest import faults
from envtest.campaign.trial import ControllerProcess, Trial
from envtest.proxy import Call, Delivery, Forward, Reply

_HELD_SECONDS = 1.0
_EXPIRED_TOKEN = "expired"


class Site(NamedTuple):
    """Where a fault strikes: `call` is the write, or the watch."""

    trial: Trial
    process: ControllerProcess
    call: Call


# Where a campaign tries it: at every point of every workload, at one point of each, or only in
# the workload that has the most such points.
Spread: TypeAlias = Literal["every point", "each workload", "once"]


@dataclass(frozen=True)
class FaultType:
    """One sort of fault, such as `kill`, and what a campaign must know to schedule it."""

    name: str
    spread: Spread
    inject: Callable[[Site, Any], Awaitable[Any]]
    """A Fault or an EventFault that also gets the site."""
    at_event: bool = False
    elect: bool = False
    """It needs a leader and a standby."""
    idle_seconds: float = 0
    """How long recovery may have to wait for a timer."""
    alone: bool = False
    """It disturbs the whole cluster."""
    ends_the_workload: bool = False
    """Nothing is left afterwards."""

    @property
    def mixes(self) -> bool:
        """Whether random schedules may combine it with others."""
        return not (self.elect or self.idle_seconds or self.alone or self.ends_the_workload)


# At a write


async def _kill(site: Site, forward: Forward) -> None:
    async def replace() -> None:
        await site.trial.wait_for(lambda: site.process.exit_code is not None, "the kill")
        await site.trial.start_controller()

    await forward()
    if not site.process.may_exit:
        site.process.send_signal(signal.SIGKILL)
        site.trial.in_background(replace())


async def _late(site: Site, forward: Forward) -> None:
    async def deliver() -> None:
        await site.trial.until_quiet()
        site.trial.late_writes.append(site.call)
        await forward()

    site.trial.in_background(deliver())


async def _slow(site: Site, forward: Forward) -> Reply:
    return await _holding(site, site.trial.until_quiet(), forward)


async def _rival(site: Site, forward: Forward) -> Reply:
    async def let_it_work() -> None:
        await site.trial.start_controller()
        await site.trial.until_quiet()

    return await _holding(site, let_it_work(), forward)


async def _holding(site: Site, delay: Awaitable[None], forward: Forward) -> Reply:
    async def deliver() -> Reply:
        await delay
        if site.process.may_exit:
            site.trial.late_writes.append(site.call)
        return await forward()

    site.trial.in_background(delivery := asyncio.create_task(deliver()))
    return await delivery


async def _rotate_token(site: Site, forward: Forward) -> Reply:
    site.process.proxy.rotate_token()
    return await forward()


def _signalled(number: signal.Signals) -> Callable[[Site, Forward], Awaitable[Reply]]:
    """The leader gets the signal with a reply waiting, so it has more to write if it goes on."""

    async def inject(site: Site, forward: Forward) -> Reply:
        def has_taken_over() -> object:
            return site.trial.is_shared_out([standby]) if site.trial.sharding else standby.leases

        async def replace() -> None:
            await site.trial.wait_for(has_taken_over, "the other process to take over")
            await site.trial.until_quiet()
            leader.send_signal(signal.SIGCONT)
            await site.trial.wait_for(lambda: leader.exit_code is not None, "the leader to exit")

        leader = site.process
        [standby] = [process for process in site.trial.running if process is not leader]
        # Stopped between its check and its send, even a careful leader would seem to write late.
        reply = await _holding(site, site.trial.until_quiet(), forward)
        leader.send_signal(number)
        site.trial.in_background(replace())
        return reply

    return inject


def _restart(with_etcd: bool) -> Callable[[Site, Forward], Awaitable[None]]:
    async def inject(site: Site, forward: Forward) -> None:
        async def restart() -> None:
            async with site.trial.paused():
                await site.trial.cluster.restart_api_server(with_etcd=with_etcd)

        await forward()
        site.trial.in_background(restart())

    return inject


async def _delete_namespace(site: Site, forward: Forward) -> Reply:
    return await _holding(site, site.trial.delete_namespace(), forward)


# At an event


async def _hold(site: Site, event: bytes) -> Delivery:
    await asyncio.sleep(_HELD_SECONDS)
    return Delivery(event)


async def _gone_at_reconnect(site: Site, event: bytes) -> Delivery:
    def reconnects(call: Call) -> bool:
        return call.is_watch and call.plural == site.call.plural

    gone = site.process.proxy.inject(reconnects, faults.refuse(410, "too old resource version"))
    site.trial.follow_ups.append(gone.fired)
    return Delivery(b"", "hang up")


async def _expired_token(site: Site, event: bytes) -> Delivery:
    def lists(call: Call) -> bool:
        reads_all = call.method == "GET" and not call.name and not call.is_watch
        return reads_all and call.plural == site.call.plural

    async def first_page(forward: Forward) -> Reply:
        reply = await forward()
        page = json.loads(reply.body)
        page["items"] = page["items"][:1]
        page["metadata"]["continue"] = _EXPIRED_TOKEN
        return reply._replace(body=json.dumps(page).encode())

    proxy = site.process.proxy
    gone = proxy.inject(lambda c: c.url.query.get("continue") == _EXPIRED_TOKEN, faults.refuse(410))
    site.trial.follow_ups.append(gone.fired)
    proxy.inject(lambda c: lists(c) and c.url.query.get("limit", "0") != "0", first_page)
    return await faults.expire(event)


def _plain(fault: Callable[[Any], Awaitable[Any]]) -> Callable[[Site, Any], Awaitable[Any]]:
    return lambda _, subject: fault(subject)


def _for_leader(name: str, number: signal.Signals, idle_seconds: float = 30) -> FaultType:
    return FaultType(
        name, "each workload", _signalled(number), elect=True, idle_seconds=idle_seconds
    )


_ALL = (
    FaultType("kill", "every point", _kill),
    FaultType("lost-reply", "every point", _plain(faults.lose_reply)),
    FaultType("late", "every point", _late),
    FaultType("409", "every point", _plain(faults.refuse(409))),
    FaultType("429", "every point", _plain(faults.refuse(429, retry_after=1))),
    FaultType("500", "every point", _plain(faults.refuse(500))),
    FaultType("slow", "each workload", _slow),
    FaultType("rival", "each workload", _rival),
    FaultType("rotate-token", "each workload", _rotate_token),
    _for_leader("stop-leader", signal.SIGTERM, idle_seconds=0),
    _for_leader("kill-leader", signal.SIGKILL),
    _for_leader("pause-leader", signal.SIGSTOP),
    _for_leader("block-leader", signal.SIGUSR1),
    FaultType(
        "delete-namespace",
        "each workload",
        _delete_namespace,
        idle_seconds=60,
        ends_the_workload=True,
    ),
    FaultType("restart-api-server", "once", _restart(False), idle_seconds=90, alone=True),
    FaultType("restart-etcd", "once", _restart(True), idle_seconds=90, alone=True),
    FaultType("hold", "each workload", _hold, at_event=True),
    FaultType("cut", "each workload", _plain(faults.cut), at_event=True),
    FaultType("gone-event", "each workload", _plain(faults.expire), at_event=True),
    FaultType("gone-status", "each workload", _gone_at_reconnect, at_event=True),
    FaultType("expired-token", "once", _expired_token, at_event=True),
    FaultType("huge", "once", _plain(faults.inflate), at_event=True),
    FaultType("silence", "once", _plain(faults.silence), at_event=True, idle_seconds=90),
)
FAULT_TYPES = {fault.name: fault for fault in _ALL}
