"""Runs a .pte, here or on a device."""

from hexport.backend.lazy import lazy_names

__getattr__, __dir__, __all__ = lazy_names(__name__, __file__)
