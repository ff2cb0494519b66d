"""Real Kubernetes clusters for tests and for trying things out."""

import lazy_loader

# Names load at first use, because pytest imports this package in every project. See plugin.py.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
