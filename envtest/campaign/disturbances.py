"""The faults of a campaign. Each strikes at one write, or at one event of a watch."""

import asyncio
import json
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from envtest import faults
from envtest.campaign.processes import ControllerProcess
from envtest.campaign.trial import Trial
from envtest.proxy import Call, Delivery, Forward, Reply

_HELD_SECONDS = 1.0
_EXPIRED_TOKEN = "expired"


class Scene(NamedTuple):
    """Where a fault strikes: `call` is the write, or the watch."""

    trial: Trial
    process: ControllerProcess
    call: Call


# Where a campaign tries it: at every point of every workload, at one point of each, or only in
# the workload that has the most such points.
Spread: TypeAlias = Literal["every point", "each workload", "once"]


@dataclass(frozen=True)
class Disturbance:
    name: str
    spread: Spread
    strike: Callable[[Scene, Any], Awaitable[Any]]
    """A Fault or an EventFault that also gets the scene."""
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


async def _kill(scene: Scene, forward: Forward) -> None:
    async def replace() -> None:
        await scene.trial.wait_for(lambda: scene.process.exit_code is not None, "the kill")
        await scene.trial.start_controller()

    await forward()
    if not scene.process.may_exit:
        scene.process.send_signal(signal.SIGKILL)
        scene.trial.meanwhile(replace())


async def _late(scene: Scene, forward: Forward) -> None:
    async def deliver() -> None:
        await scene.trial.lull()
        scene.trial.outlived.append(scene.call)
        await forward()

    scene.trial.meanwhile(deliver())


async def _slow(scene: Scene, forward: Forward) -> Reply:
    return await _holding(scene, scene.trial.lull(), forward)


async def _rival(scene: Scene, forward: Forward) -> Reply:
    async def let_it_work() -> None:
        await scene.trial.start_controller()
        await scene.trial.lull()

    return await _holding(scene, let_it_work(), forward)


async def _holding(scene: Scene, delay: Awaitable[None], forward: Forward) -> Reply:
    async def deliver() -> Reply:
        await delay
        if scene.process.may_exit:
            scene.trial.outlived.append(scene.call)
        return await forward()

    scene.trial.meanwhile(delivery := asyncio.create_task(deliver()))
    return await delivery


async def _rotate_token(scene: Scene, forward: Forward) -> Reply:
    scene.process.proxy.rotate_token()
    return await forward()


def _signalled(number: signal.Signals) -> Callable[[Scene, Forward], Awaitable[Reply]]:
    """The leader gets the signal with a reply waiting, so it has more to write if it goes on."""

    async def strike(scene: Scene, forward: Forward) -> Reply:
        async def replace() -> None:
            await scene.trial.wait_for(lambda: standby.leases, "the standby to lead")
            await scene.trial.lull()
            leader.send_signal(signal.SIGCONT)
            await scene.trial.wait_for(lambda: leader.exit_code is not None, "the leader to exit")

        leader = scene.process
        [standby] = [process for process in scene.trial.running if process is not leader]
        # Stopped between its check and its send, even a careful leader would seem to write late.
        reply = await _holding(scene, scene.trial.lull(), forward)
        leader.send_signal(number)
        scene.trial.meanwhile(replace())
        return reply

    return strike


def _restart(with_etcd: bool) -> Callable[[Scene, Forward], Awaitable[None]]:
    async def strike(scene: Scene, forward: Forward) -> None:
        async def restart() -> None:
            async with scene.trial.standing_still():
                await scene.trial.cluster.restart_api_server(with_etcd=with_etcd)

        await forward()
        scene.trial.meanwhile(restart())

    return strike


async def _delete_namespace(scene: Scene, forward: Forward) -> Reply:
    return await _holding(scene, scene.trial.delete_namespace(), forward)


# At an event


async def _hold(scene: Scene, event: bytes) -> Delivery:
    await asyncio.sleep(_HELD_SECONDS)
    return Delivery(event)


async def _gone_at_reconnect(scene: Scene, event: bytes) -> Delivery:
    def reconnects(call: Call) -> bool:
        return call.is_watch and call.plural == scene.call.plural

    gone = scene.process.proxy.inject(reconnects, faults.refuse(410, "too old resource version"))
    scene.trial.follow_ups.append(gone.fired)
    return Delivery(b"", "hang up")


async def _expired_token(scene: Scene, event: bytes) -> Delivery:
    def lists(call: Call) -> bool:
        reads_all = call.method == "GET" and not call.name and not call.is_watch
        return reads_all and call.plural == scene.call.plural

    async def first_page(forward: Forward) -> Reply:
        reply = await forward()
        page = json.loads(reply.body)
        page["items"] = page["items"][:1]
        page["metadata"]["continue"] = _EXPIRED_TOKEN
        return reply._replace(body=json.dumps(page).encode())

    proxy = scene.process.proxy
    gone = proxy.inject(lambda c: c.url.query.get("continue") == _EXPIRED_TOKEN, faults.refuse(410))
    scene.trial.follow_ups.append(gone.fired)
    proxy.inject(lambda c: lists(c) and c.url.query.get("limit", "0") != "0", first_page)
    return await faults.expire(event)


def _plain(fault: Callable[[Any], Awaitable[Any]]) -> Callable[[Scene, Any], Awaitable[Any]]:
    return lambda _, subject: fault(subject)


def _for_leader(name: str, number: signal.Signals, idle_seconds: float = 30) -> Disturbance:
    return Disturbance(
        name, "each workload", _signalled(number), elect=True, idle_seconds=idle_seconds
    )


_ALL = (
    Disturbance("kill", "every point", _kill),
    Disturbance("lost-reply", "every point", _plain(faults.lose_reply)),
    Disturbance("late", "every point", _late),
    Disturbance("409", "every point", _plain(faults.refuse(409))),
    Disturbance("429", "every point", _plain(faults.refuse(429, retry_after=1))),
    Disturbance("500", "every point", _plain(faults.refuse(500))),
    Disturbance("slow", "each workload", _slow),
    Disturbance("rival", "each workload", _rival),
    Disturbance("rotate-token", "each workload", _rotate_token),
    _for_leader("stop-leader", signal.SIGTERM, idle_seconds=0),
    _for_leader("kill-leader", signal.SIGKILL),
    _for_leader("pause-leader", signal.SIGSTOP),
    _for_leader("block-leader", signal.SIGUSR1),
    Disturbance(
        "delete-namespace",
        "each workload",
        _delete_namespace,
        idle_seconds=60,
        ends_the_workload=True,
    ),
    Disturbance("restart-api-server", "once", _restart(False), idle_seconds=90, alone=True),
    Disturbance("restart-etcd", "once", _restart(True), idle_seconds=90, alone=True),
    Disturbance("hold", "each workload", _hold, at_event=True),
    Disturbance("cut", "each workload", _plain(faults.cut), at_event=True),
    Disturbance("gone-event", "each workload", _plain(faults.expire), at_event=True),
    Disturbance("gone-status", "each workload", _gone_at_reconnect, at_event=True),
    Disturbance("expired-token", "once", _expired_token, at_event=True),
    Disturbance("huge", "once", _plain(faults.inflate), at_event=True),
    Disturbance("silence", "once", _plain(faults.silence), at_event=True, idle_seconds=90),
)
DISTURBANCES = {disturbance.name: disturbance for disturbance in _ALL}
