"""What there is to know of an IR operator. Passes ask this, and keep no lists of names."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from hexport.backend.ir.bounds import ANY, Bounds
from hexport.backend.ir.encoding import Encoding

DATA, INDEX, CONDITION = "data", "index", "condition"


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    name: str
    """QNN's, except for those that never reach it."""
    kernel: Callable[..., Any] | None = None
    """In PyTorch, of the operands and parameters. Its results are reshaped and cast afterwards."""
    bounds: Callable[..., Bounds] = field(default=lambda node, *operands: ANY)
    """Of the result, from the node and its operands' bounds."""
    shape: Callable[..., tuple[int, ...]] | None = None
    """Of the result, from the operands' shapes and the parameters. None lets the node say."""
    operands: tuple[str, ...] | None = (DATA,)
    """None for any number of data operands."""
    parameters: Collection[str] = ()
    optional_parameters: Collection[str] = ()
    gives: Any = None
    """The result's type, where it is not that of the data."""
    evaluate: Callable[..., Any] | None = None
    """In place of a kernel that would need the node itself."""
    multiplications: Callable[..., int] = field(default=lambda node: 0)
    """Its cost. Only layers have any that count."""

    # What it is.
    elementwise: bool = False
    activation: bool = False
    adds: bool = False
    clamps: bool = False
    compares: bool = False
    converts: bool = False
    is_layer: bool = False
    normalizes: bool = False
    periodic: bool = False
    ranks: bool = False
    rounds: bool = False
    slides: bool = False
    sums: bool = False
    views: bool = False
    moves: bool = False
    """Each element of the result is an element of the first operand, so both have one encoding."""
    picks: bool = False
    """Each element of the result is an element of one of the operands."""
    rearranges: bool = False
    """Where each element goes is known when lowering."""
    joins: bool = False
    """It lays its operands, or copies of them, side by side."""
    weight_axes: tuple[int, int] | None = None
    """Of a layer with weights and a bias: the weights' input and output channels."""
    by_token: bool = False
    """It works along the last axis, and is costly enough to lay the others out for."""
    keeps_channels: bool = False
    """A positive factor for each channel passes through it."""
    commutes: bool = False
    neutral: float | None = None
    """As the second operand, this leaves the first as it is."""

    # How it fares in fp16.
    discontinuous: bool = False
    """The least rounding in an operand can change the result altogether."""
    saturates: bool = False
    explodes: bool = False
    """Its result can outgrow any format."""
    has_pole: bool = False
    """It magnifies a last operand that is near zero."""
    needs_positive: bool = False
    carries_mask: bool = False
    """Attention's mask is built and applied through it."""
    swallows_mask: bool = False
    """To it, one very negative number is as good as another."""
    proportional: bool = False
    """Halving all its real operands halves the result."""
    degrees: tuple[float, ...] = ()
    """The power to which each operand's scale reaches the result."""
    absorbs_scale: bool = False
    """Its weights or parameters can make up for any scale of its first operand."""
    domain: tuple[float, float] | None = None
    """HTP's kernel is wrong outside this."""

    # How it is quantized.
    encodes: Callable[..., Encoding | None] = field(default=lambda node, operand, planned: planned)
    """The result's encoding, from its first operand's and the planned one. None asks for fp16."""
    fixed_steps: bool = False
    """HTP's 16-bit kernel has the result's encoding built in."""
    tabulated: bool = False
    """On 16 bits it interpolates in a table, which over a wide range misses its bend."""
    copies_integers: bool = False
    """It ignores encodings, so its operands must have the result's."""
    moves_flags: bool = False
    """It takes bools, which other moves need as integers."""

    @property
    def is_arithmetic(self) -> bool:
        """It does a step or so for an element, so the CPU can take it over."""
        return self.elementwise or self.moves or self.picks or self.sums

    @property
    def is_defined(self) -> bool:
        """A user's lowering may emit a QNN operator of which only the name is known."""
        return DEFINITIONS.get(self.name) is self

    def takes(self, operands: int, parameters: Collection[str]) -> bool:
        needed = set(self.parameters)
        fits = self.operands is None or len(self.operands) == operands
        return fits and needed <= set(parameters) <= needed.union(self.optional_parameters)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: Any) -> Operator:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, (self.name,)  # The compiler's process needs no kernel, and so no PyTorch.


DEFINITIONS: dict[str, Operator] = {}


def define(name: str, *rules: Any, **facts: Any) -> Operator:
    DEFINITIONS[name] = Operator(name, *rules, **facts)
    return DEFINITIONS[name]
