"""Families of QNN operators that the passes treat alike."""

import math

from hexport.backend.ir.graph import Node, Tensor


def _elementwise(names: str) -> frozenset[str]:
    return frozenset(f"ElementWise{name}" for name in names.split())


ADD, SUBTRACT, MULTIPLY, DIVIDE, SELECT = (
    f"ElementWise{name}" for name in ("Add", "Subtract", "Multiply", "Divide", "Select")
)
COMPARISONS = _elementwise("Equal NotEqual Less LessEqual Greater GreaterEqual")
LOGIC = _elementwise("And Or Xor Not")
CLAMPS = frozenset({"Relu", "ReluMinMax"})
UNARY = (
    _elementwise("Abs Atan Ceil Cos Exp Floor Log Neg Round Rsqrt Sign Sin SquareRoot")
    | CLAMPS
    | {"Cast", "Elu", "Gelu", "HardSwish", "Sigmoid", "Tanh"}
)
ELEMENTWISE = (
    UNARY
    | COMPARISONS
    | LOGIC
    | _elementwise("Add Subtract Multiply Divide Maximum Minimum Power Select")
    | {"Prelu"}
)
PERIODIC = _elementwise("Sin Cos")
STEPS = _elementwise("Floor Ceil Round")
DISCONTINUOUS = STEPS | COMPARISONS | {"ElementWiseSign", "Argmax", "Argmin", "TopK", "GridSample"}
"""The least rounding in an input can change the result altogether."""
NORMS = frozenset({"LayerNorm", "RmsNorm", "GroupNorm"})
VIEWS = frozenset({"Reshape", "Transpose"})
CONVERSIONS = frozenset({"Cast", "Convert", "Dequantize", "Quantize"})
REARRANGEMENTS = VIEWS | {"Concat", "Pad", "SpaceToDepth", "StridedSlice", "Tile"}
"""Where each element goes is known when lowering."""
INDEXED = frozenset({"Gather", "GatherElements", "ScatterElements", "ScatterNd"})
"""Their second input is indices."""
SLIDING = frozenset({"Conv2d", "Conv3d", "DepthWiseConv2d", "PoolMax2d", "PoolAvg2d"})
FEW_CHANNELS = 8
"""HTP has other kernels for an image that is no deeper than this."""
MOVES = VIEWS | {
    "DepthToSpace",
    "Gather",
    "GatherElements",
    "Pad",
    "PoolMax2d",
    "ReduceMax",
    "ReduceMin",
    "ResizeNearestNeighbor",
    "SpaceToDepth",
    "StridedSlice",
    "Tile",
    "TopK",
}
"""Each element of the result is an element of the first input, so both have one encoding."""
PICKS = _elementwise("Select Maximum Minimum") | {"Concat", "ScatterNd", "ScatterElements"}
"""Each element of the result is an element of one of the inputs."""
MASK_CARRIERS = MOVES | PICKS | {ADD, SUBTRACT, MULTIPLY, "Cast"}
"""The operators through which an attention mask is built and applied."""

CHANNEL_AXES = {
    "FullyConnected": (1, 0),
    "Conv2d": (2, 3),
    "DepthWiseConv2d": (3, 3),
    "TransposeConv2d": (2, 3),
    "Conv3d": (3, 4),
}
"""The layers that take weights and a bias, and the weights' input and output channel axes."""

LAYERS = NORMS | {*CHANNEL_AXES, "MatMul"}
ACTIVATIONS = frozenset({"Elu", "Gelu", "HardSwish", "Prelu", "Relu", "Sigmoid", "Tanh"})
RANKINGS = frozenset({"Argmax", "Argmin", "TopK"})
ARITHMETIC = ELEMENTWISE | MOVES | PICKS | {"CumulativeSum", "ReduceMean", "ReduceSum"}
"""Each does a step or so for an element, so the CPU can take it over."""
SATURATING = CLAMPS | _elementwise("Atan Maximum Minimum Sign") | {"Sigmoid", "Tanh"}
SWALLOW_MASKS = (
    COMPARISONS
    | CLAMPS
    | RANKINGS
    | _elementwise("Exp Maximum Minimum")
    | {"Softmax", "Sigmoid", "Tanh", "ReduceMax", "ReduceMin", "PoolMax2d"}
)
"""To these, one very negative number is as good as another."""


def data_operands(node: Node) -> list[Tensor]:
    """The inputs that the result is made of, without indices and conditions."""
    skipped = 1 if node.op in INDEXED else 0 if node.op == SELECT else None
    return [tensor for position, tensor in enumerate(node.inputs) if position != skipped]


def clamp_limits(node: Node) -> tuple[float, float]:
    return node.params.get("min_value", 0.0), node.params.get("max_value", math.inf)
