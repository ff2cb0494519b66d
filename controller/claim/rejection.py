"""A claim that cannot be served as it stands."""


class Rejection(Exception):
    """Clients give up when they see one, so it must never be reported from a stale cache."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
