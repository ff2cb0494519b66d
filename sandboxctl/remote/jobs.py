"""A background job, as `sandboxd` describes it."""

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
