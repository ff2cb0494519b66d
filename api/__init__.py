"""Typed Kubernetes objects, their CRDs, and the REST client."""

import lazy_loader

# Names load at first use, so that a program that needs no sandbox kind loads none.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
