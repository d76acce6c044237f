"""What each command does. Each is imported when it is run, with only what it needs."""

from typing import TYPE_CHECKING

from hexport._lazy import lazy_names

if TYPE_CHECKING:
    from hexport.commands.building import compare as compare
    from hexport.commands.building import lower as lower
    from hexport.commands.looking import doctor as doctor
    from hexport.commands.looking import extract as extract
    from hexport.commands.looking import inspect as inspect
    from hexport.commands.running import run as run
    from hexport.commands.testing import test as test

__all__, __getattr__ = lazy_names(__name__)
