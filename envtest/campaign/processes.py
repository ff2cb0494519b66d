"""The controller processes of a trial. Each has a proxy of its own, so its requests are known."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from api.core import Lease
from envtest.daemons import Daemons
from envtest.proxy import Call, Proxy


@dataclass(eq=False)
class ControllerProcess:
    name: str
    pid: int
    proxy: Proxy
    daemons: Daemons
    may_exit: bool = False
    """Otherwise its exit is a violation."""

    @property
    def exit_code(self) -> int | None:
        return self.daemons.exit_code(self.name)

    @property
    def log(self) -> str:
        return self.daemons.log_of(self.name).read_text(errors="replace")

    @property
    def leases(self) -> list[Call]:
        """The times that it took or renewed a Lease."""
        stored = (c for c in self.proxy.writes if c.is_for(Lease) and c.code in (200, 201))
        return [call for call in stored if call.json()["spec"].get("holderIdentity")]

    def send_signal(self, number: signal.Signals) -> None:
        self.may_exit = True
        self.daemons.send_signal(self.name, number)


def work_of(calls: Iterable[Call]) -> list[Call]:
    """The writes that are not for the election."""
    return [call for call in calls if call.is_write and not call.is_for(Lease)]


def writes_without_the_lease(processes: Sequence[ControllerProcess]) -> Iterable[str]:
    terms = [(call, process) for process in processes for call in process.leases]
    terms.sort(key=lambda term: term[0].received)
    for process in processes:
        for write in work_of(process.proxy.calls):
            latest = next((t for t in reversed(terms) if t[0].received < write.received), None)
            if latest is None or latest[1] is not process:
                yield f"{process.name} sent {write} without holding the Lease"
            elif write.received - latest[0].received > _seconds_of(latest[0]):
                yield f"{process.name} sent {write} after its Lease had lapsed"


def _seconds_of(lease_write: Call) -> int:
    return int(lease_write.json()["spec"]["leaseDurationSeconds"])
