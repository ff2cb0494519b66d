"""Corrections to aiohttp, for the router and `sandboxd`.

This is the only module that touches aiohttp's private members, where aiohttp has no public hook.
tests/unit/dataplane/test_aiohttp_patches.py fails if a release of aiohttp changes them.
"""

from aiohttp import hdrs, web
from aiohttp.http import RawRequestMessage


class RequestHandler(web.RequestHandler):
    """The server's end of a connection, which fails a request whose chunks are badly framed.

    aiohttp queues the parser's error behind the request that it broke, and that request then waits
    for the rest of its body for ever. Only aiohttp's own queue shows that there was an error.
    """

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._messages and not isinstance(self._messages[-1][0], RawRequestMessage):
            bodies = [body for _, body in self._messages]
            if self._current_request is not None:
                bodies.append(self._current_request.content)
            for body in bodies:
                if not body.is_eof():
                    body.set_exception(web.RequestPayloadError("its chunks are badly framed"))
                    body.feed_eof()
                    self.close()  # after the response


def send_continue(request: web.BaseRequest) -> None:
    """Ask for the body, if the client waits for that. aiohttp's low-level server does not."""
    if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
