"""The router runs on uvloop, whose transports differ from asyncio's when a dial is given up."""

import asyncio
import contextlib

import uvloop

from dataplane.router.grpc_proxy import Http2Pool


class Loopback:
    async def address_to_dial(self, pod_uid):
        return "127.0.0.1"

    def dial_seconds(self, pod_uid):
        return 2


async def cancel_dials_at_every_step():
    loop, errors, pool = asyncio.get_running_loop(), [], Http2Pool(Loopback())
    loop.set_exception_handler(lambda _, context: errors.append(context))
    async with await loop.create_server(asyncio.Protocol, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        for turns in [*range(12)] * 5:
            dial = asyncio.create_task(pool.take("pod", port))
            for _ in range(turns):
                await asyncio.sleep(0)
            dial.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                (await dial).close()
            await asyncio.sleep(0)
    return errors


def test_a_call_that_is_cancelled_while_dialling_raises_nothing_later():
    assert uvloop.run(cancel_dials_at_every_step()) == []
