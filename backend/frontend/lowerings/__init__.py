"""The lowerings, one function for each ATen operator. Importing a module registers them."""

from hexport.backend.frontend.lowerings import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    comparison,
    convolution,
    indexing,
    linear,
    loss,
    normalization,
    padding,
    pooling,
    quantization,
    reduction,
    resampling,
    scatter,
    shape,
    transcendental,
)

# A user gets it from here, after the built-in lowerings, so that the user's own replace them.
from hexport.backend.frontend.registry import lowers as lowers
