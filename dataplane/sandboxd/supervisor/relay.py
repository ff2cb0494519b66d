"""Takes a program's connection to the gateway, and says first whose it is.

The program's own socket is never connected. It is swapped for one that leads to us, so no other
process has a copy, and no thread can change the address after we have read it.
"""

import asyncio
import contextlib
import errno
import re
import socket
from collections.abc import Callable
from typing import TypeAlias

from dataplane.sandboxd.loopback import splice
from dataplane.sandboxd.transparent_proxy import BROKEN, Gateway

# Takes the host and the port that were asked for, and gives the name of a rule that refuses them.
Judge: TypeAlias = Callable[[str, int], str]

_FIRST_LINE = re.compile(
    rb"(?:CONNECT |\w+ (https?)://)(\[[^\]]*\]|[^:/?\s]*)(?::(\d{1,5}))?", re.I
)
_REFUSAL = 'HTTP/1.1 403 Refused by the detection rule "{}"\r\nContent-Length: 0\r\n\r\n'


def connected_pair(*, is_ipv6: bool) -> tuple[socket.socket, socket.socket]:
    """Ours and theirs. They are TCP, as a program expects, and on loopback nothing waits."""
    with contextlib.ExitStack() as unless_made, socket.create_server(("127.0.0.1", 0)) as server:
        theirs = unless_made.enter_context(
            socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        )
        theirs.setblocking(False)
        theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        theirs.connect_ex(("::ffff:127.0.0.1" if is_ipv6 else "127.0.0.1", server.getsockname()[1]))
        server.settimeout(0.1)
        ours, peer = server.accept()
        if peer != ("127.0.0.1", theirs.getsockname()[1]):  # another process got there first
            ours.close()
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        unless_made.pop_all()
    return ours, theirs


async def relay_to_proxy(
    ours: socket.socket, gateway: Gateway, attestation: bytes, judge: Judge
) -> None:
    """For a program that knows of the proxy, and so names its host itself."""
    with contextlib.suppress(*BROKEN), contextlib.ExitStack() as connections:
        program = await asyncio.open_connection(sock=ours)
        connections.callback(program[1].close)
        asked = _FIRST_LINE.match(line := await program[0].readuntil(b"\n"))
        scheme, host, port = asked.groups() if asked else (None, b"", None)
        usual = 80 if (scheme or b"").lower() == b"http" else 443
        if rule := judge(host.decode("latin-1").strip("[]"), int(port or usual)):
            await program[0].readuntil(b"\r\n\r\n")
            program[1].write(_REFUSAL.format(rule).encode())
            return
        upstream = await gateway.connect(connections)
        upstream[1].write(attestation + line)
        await splice(program, upstream)
