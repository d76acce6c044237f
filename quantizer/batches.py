"""Streams and checks the user's calibration data."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.backend.frontend.program import Program
from hexport.backend.frontend.value_survey import Survey, noise_like
from hexport.backend.ir.conversion import fitted
from hexport.backend.progress import counting

Sample = list[Any]

_MOST_KEPT, _MOST_KEPT_BYTES = 8, 256 * 2**20
_MOST_HELD_OUT = 2


def require_data(data: Any) -> None:
    is_listed = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not is_listed:
        raise InvalidInputError(
            "Quantizing needs calibration data: pass calibration=, an iterable of inputs "
            "like those the model will see."
        )


def fingerprint(sample: Sample) -> int:
    tensors = (x.detach() for x in sample if isinstance(x, torch.Tensor))
    packed = (x.clone(memory_format=torch.contiguous_format).view(-1) for x in tensors)
    return hash(tuple(zlib.crc32(x.view(torch.uint8).numpy().data) for x in packed))


class Batches:
    """Streams the data. A few samples are kept, for the steps that need a second look."""

    def __init__(
        self,
        data: Iterable[Any],
        program: Program,
        method: str = "",
        padding: Sequence[float | None] | None = None,
    ) -> None:
        """The data must be `replayable`. With a bucket's `padding`, it is cut or padded to fit."""
        self._padding = padding
        self._source = [data] if isinstance(data, torch.Tensor | np.ndarray) else data
        self._names = [node.name for node in program.user_inputs]
        self._wanted = [node.meta.get("val") for node in program.user_inputs]
        self._of_method = f" of {method}" if method else ""
        self.seen: set[int] = set()
        """The fingerprint of each sample."""
        self._stream = self._samples()
        self.kept: list[Sample] = []
        size = 0
        for sample in self._stream:
            self.kept.append([x.clone() if isinstance(x, torch.Tensor) else x for x in sample])
            size += sum(x.nbytes for x in sample if isinstance(x, torch.Tensor))
            if len(self.kept) == _MOST_KEPT or (size > _MOST_KEPT_BYTES and len(self.kept) > 1):
                break
        if not self.kept:
            raise InvalidInputError("The calibration data is empty: it has no batch 0.")
        self.held_out = min(len(self.kept) // 2, _MOST_HELD_OUT)
        """How many of the first samples nothing is fitted to, so that they can test the result."""
        self.for_prediction = self.kept[: self.held_out or 1]
        self.for_equalizing = self.kept[self.held_out :][:2]

    def __iter__(self) -> Iterator[Sample]:
        yield from self.kept
        yield from self._stream
        self._stream = itertools.islice(self._samples(), len(self.kept), None)

    def with_blanks_filled(self, survey: Survey) -> Iterator[Sample]:
        """All the samples, and one with unit noise for any real input that was always zero."""
        sample = self.kept[0]
        tensors = survey.signals(sample)
        blank = tensors
        for sample in self:
            blank = [position for position in blank if not sample[position].any()]
            yield sample
        reals = [position for position in blank if sample[position].is_floating_point()]
        if reals and blank == tensors:
            raise InvalidInputError(
                f"The calibration data{self._of_method} is all zeros, which says nothing of the "
                "ranges. Give inputs like those that the model will see."
            )
        if reals:
            yield [noise_like(x) if position in reals else x for position, x in enumerate(sample)]

    def _samples(self) -> Iterator[Sample]:
        for number, batch in enumerate(counting(self._source, "Calibrating", "batch")):
            try:
                for sample in self._split(self._checked(batch)):
                    self.seen.add(fingerprint(sample))
                    yield sample
            except InvalidInputError as error:
                where = f"In calibration batch {number}{self._of_method}"
                raise InvalidInputError(f"{where}, {error}") from None

    def _checked(self, batch: Any) -> Sample:
        if isinstance(batch, Mapping):
            by_name = set(self._names) <= batch.keys()
            batch = [batch[name] for name in self._names] if by_name else list(batch.values())
        given = pytree.tree_leaves(pytree.tree_map_only(np.ndarray, torch.as_tensor, batch))
        if len(given) != len(self._wanted):
            hint = " Leave out any labels." if len(given) > len(self._wanted) else ""
            raise InvalidInputError(
                f"there are {len(given)} inputs, and the model takes {len(self._wanted)}.{hint}"
            )
        for position, (x, wanted) in enumerate(zip(given, self._wanted, strict=True)):
            if not isinstance(wanted, torch.Tensor):
                continue
            if not torch.is_tensor(x) or x.is_floating_point() != wanted.is_floating_point():
                kind = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
                raise InvalidInputError(f"input {position} is {kind}, not {wanted.dtype}.")
            if x.is_floating_point() and (x.isnan() | x.isposinf()).any():
                raise InvalidInputError(f"input {position} holds NaN or infinity.")
            given[position] = x = x.detach().to("cpu", wanted.dtype)
            if self._padding and x.dim() == wanted.dim():
                shape = *x.shape[:1], *wanted.shape[1:]
                given[position] = fitted(x, shape, self._padding[position])
        return given

    def _split(self, given: Sample) -> Iterator[Sample]:
        """A loader's batch may hold several of the model's, and its last may hold too few."""
        pairs = [(x, w) for x, w in zip(given, self._wanted, strict=True) if torch.is_tensor(w)]
        if all(_fits(x.shape, wanted.shape) for x, wanted in pairs):
            yield given
            return
        rows = {(len(x), len(w)) if x.dim() == w.dim() > 0 else (0, 0) for x, w in pairs}
        count, step = rows.pop()
        if rows or not count or not all(_fits(x.shape[1:], w.shape[1:]) for x, w in pairs):
            x, wanted = next((x, w) for x, w in pairs if not _fits(x.shape, w.shape))
            raise InvalidInputError(f"an input has the shape {[*x.shape]}, not {[*wanted.shape]}.")
        for start in range(0, count, step):
            chosen = torch.arange(start, start + step) % count
            yield [x[chosen] if isinstance(x, torch.Tensor) else x for x in given]


def _fits(shape: Sequence[int], wanted: Sequence[Any]) -> bool:
    sizes = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(not isinstance(w, int) or n == w for n, w in sizes)
