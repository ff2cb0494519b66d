"""The server's end of an HTTP/1.1 connection, for the router and `sandboxd` alike."""

from aiohttp import hdrs, web
from aiohttp.http import RawRequestMessage


class RequestHandler(web.RequestHandler):
    """aiohttp queues a parser's error behind the request that it broke, which waits for ever."""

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
                    self.close()  # after the answer


def invite_body(request: web.BaseRequest) -> None:
    if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
