"""`sandbox-archiver`: what an archiver pod runs to move volumes to and from object storage."""


class Failure(Exception):
    """Why a job failed. The reason and the text go into the sandbox's status."""

    def __init__(self, reason: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.reason, self.details = reason, details
