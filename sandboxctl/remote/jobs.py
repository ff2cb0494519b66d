"""Background jobs and services, as `sandboxd` describes them."""

from datetime import datetime
from typing import Annotated

import msgspec


class Job(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"^\w{1,64}\Z")]
    command: str
    started_at: datetime
    ended_at: datetime | None = None
    exit_code: int | None = None

    @property
    def state(self) -> str:
        if self.exit_code is None:
            return "Running"
        return f"Exited {self.exit_code}" if self.exit_code >= 0 else f"Signal {-self.exit_code}"


class JobList(msgspec.Struct):
    jobs: list[Job]


class Service(msgspec.Struct):
    name: str
    command: str | list[str]
    state: str
    port: int | None = None
    job: str = ""
    exit_code: int | None = None
    message: str = ""

    @property
    def summary(self) -> str:
        ended = "" if self.exit_code is None else f" with {self.exit_code}"
        return f"{self.state}{ended}{self.message and ': '}{self.message}"


class ServiceList(msgspec.Struct):
    services: list[Service]
