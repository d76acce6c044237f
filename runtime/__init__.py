"""Runs a .pte, here or on a device."""

from typing import TYPE_CHECKING

from hexport._lazy import lazy_names

if TYPE_CHECKING:
    from hexport.runtime.bundle import Bundle as Bundle
    from hexport.runtime.contexts import extract_contexts as extract_contexts
    from hexport.runtime.device import Device as Device
    from hexport.runtime.model import Model as Model
    from hexport.runtime.model import load as load

__all__, __getattr__ = lazy_names(__name__)
