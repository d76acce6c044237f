"""From ATen nodes to QNN context binaries."""

from typing import TYPE_CHECKING

from hexport._lazy import lazy_names

if TYPE_CHECKING:
    from hexport.backend.delegate import BACKEND_ID as BACKEND_ID
    from hexport.backend.delegate import HtpBackend as HtpBackend
    from hexport.backend.errors import Unsupported as Unsupported
    from hexport.backend.formats.specs import compile_specs as compile_specs
    from hexport.backend.frontend.builder import Builder as Builder
    from hexport.backend.frontend.registry import Role as Role
    from hexport.backend.frontend.registry import lowers as lowers
    from hexport.backend.frontend.value import Value as Value
    from hexport.backend.socs import SOCS as SOCS
    from hexport.backend.socs import Soc as Soc

__all__, __getattr__ = lazy_names(__name__)
