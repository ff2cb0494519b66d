"""`sandboxctl`, the command for people. It has no public Python API."""

__all__: list[str] = []
