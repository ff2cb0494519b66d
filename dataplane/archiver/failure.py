"""Why a job failed. The reason and the text go into the sandbox's status."""


class Failure(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
