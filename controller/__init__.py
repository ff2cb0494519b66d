"""Write controllers for any kind. The sandbox reconcilers use the framework by these names too."""

import lazy_loader

# Names load at first use, so that a program that needs no sandbox kind loads none.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
