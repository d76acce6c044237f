"""The lowerings, one function for each ATen operator. Importing a module registers them."""

from hexport.backend.frontend.ops import (  # noqa: F401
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
