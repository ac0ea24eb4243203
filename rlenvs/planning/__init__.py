"""The search for controllers and bounds on a known model. `rlenvs.agents.solve` is its front for users."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi
