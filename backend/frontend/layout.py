"""How a value's logical axes map onto the elements of a stored tensor."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hexport.backend.ir.graph import Shape


class Run(NamedTuple):
    """`size` elements, `stride` apart in storage. A stride of 0 repeats one element."""

    size: int
    stride: int


def joined(runs: Iterable[Run]) -> list[Run]:
    """The same walk over storage in as few runs as possible."""
    result: list[Run] = []
    for run in runs:
        if run.size == 1:
            continue
        if result and result[-1].stride == run.size * run.stride:
            run = Run(result.pop().size * run.size, run.stride)
        result.append(run)
    return result


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@dataclass(frozen=True)
class Layout:
    """Like PyTorch's strides, but an axis may be several runs, so more reshapes are views."""

    axes: tuple[tuple[Run, ...], ...]

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Layout:
        return cls(tuple((Run(n, math.prod(shape[i + 1 :])),) for i, n in enumerate(shape)))

    @functools.cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(run.size for run in axis) for axis in self.axes)

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    @property
    def is_dense(self) -> bool:
        """Whether the logical order is the stored order."""
        return all(run.stride == 1 for run in joined(self.runs))

    @property
    def repeats(self) -> bool:
        return any(run.size > 1 and not run.stride for run in self.runs)

    def storage_order(self) -> list[int]:
        """The logical axes from slowest to fastest. A repeated axis follows the one before it."""
        keys = [math.inf]
        for axis in self.axes:
            keys.append(min((run.stride for run in axis if run.stride), default=keys[-1]))
        return sorted(range(len(self.axes)), key=lambda axis: -keys[axis + 1])

    def permute(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order))

    def expand(self, shape: Sequence[int]) -> Layout:
        added = len(shape) - len(self.axes)
        kept = zip(self.axes, self.shape, shape[added:], strict=True)
        return Layout((
            *((Run(size, 0),) for size in shape[:added]),
            *(axis if old == new else (Run(new, 0),) for axis, old, new in kept),
        ))  # fmt: skip

    def shortened(self, dim: int, length: int) -> Layout:
        """Over a stored tensor that has only so much of this axis, which is one run."""
        ((size, stride),) = joined(self.axes[dim])
        axes = [
            tuple(Run(n, s // size * length) if s >= size * stride else Run(n, s) for n, s in runs)
            for runs in self.axes
        ]
        axes[dim] = (Run(length, stride),)
        return Layout(tuple(axes))

    def compact(self) -> Layout:
        """Undo `expand`: axes that only repeat get size 1."""
        return Layout(tuple(a if any(r.stride for r in a) else (Run(1, 0),) for a in self.axes))

    def reshape(self, shape: Sequence[int]) -> Layout | None:
        """None if the new axes cut across the runs, so that data has to move first."""
        runs, axes = joined(self.runs), list[tuple[Run, ...]]()
        for wanted in reversed(shape):
            axis: list[Run] = []
            while wanted > 1:
                size, stride = runs.pop()
                taken = min(size, wanted)
                if size % taken or wanted % taken:
                    return None
                if size > taken:
                    runs.append(Run(size // taken, stride * taken))
                axis.insert(0, Run(taken, stride))
                wanted //= taken
            axes.append(tuple(axis) or (Run(1, 0 if axes else 1),))
        return Layout(tuple(reversed(axes)))
