"""What a reconciler raises to tell the user why it failed."""


class ReportedError(Exception):
    """A failure that the object's user should see, as a Warning event with this reason."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class RetryError(ReportedError):
    """Report it, and try again with backoff."""


class TerminalError(ReportedError):
    """Report it. Retrying will not help, so only a later change runs the reconciler again."""
