"""One end of an HTTP/1.1 conversation, on the h11 library."""

from collections.abc import Iterable

import h11

from dataplane.egress.channels import Channel, TlsChannel

LARGEST_HEAD_BYTES = 64 * 1024
MOST_HEADERS = 100


class Party:
    def __init__(
        self, we_are: type[h11.CLIENT] | type[h11.SERVER], channel: Channel | TlsChannel
    ) -> None:
        self.channel = channel
        self.state = h11.Connection(we_are, max_incomplete_event_size=LARGEST_HEAD_BYTES)

    def poll(self) -> h11.Event | None:
        """What has arrived already."""
        event = self.state.next_event()
        return event if isinstance(event, h11.Event) else None

    async def next(self) -> h11.Event:
        while (event := self.poll()) is None:
            self.state.receive_data(await self.channel.read())
        return event

    async def send(self, events: Iterable[h11.Event]) -> None:
        """In one packet, if they fit."""
        if data := b"".join([self.state.send(event) or b"" for event in events]):
            await self.channel.write(data)

    async def has_gone(self) -> bool:
        """Waits until it hangs up, or sends what must wait for its turn."""
        data, ended = self.state.trailing_data
        if not (data or ended):
            self.state.receive_data(data := await self.channel.read())
        return not data

    def start_over(self) -> bool:
        """False if the connection cannot carry another request."""
        if not (self.state.our_state is self.state.their_state is h11.DONE):
            return False
        self.state.start_next_cycle()
        return True
