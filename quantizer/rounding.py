"""Rounds a layer's weights, given as a matrix of output channels by inputs."""

from typing import Any

import torch

from hexport.backend.ir import AnyEncoding, ChannelEncoding, Encoding, weights
from hexport.quantizer.schemes import Scheme

_DAMPING = 0.2
"""Far above the usual 0.01, which fits a few batches too closely and loses 1.5 dB on new data."""
_COLUMNS_AT_ONCE = 128


def _best_steps(groups: torch.Tensor, bits: int, importance: torch.Tensor | float) -> torch.Tensor:
    """For each run along the last axis, the step with the least error. 4 bits gain by clipping."""
    highest = 2 ** (bits - 1) - 1
    widest = (groups.abs().amax(-1, keepdim=True) / highest).clamp(min=1e-12)
    best, least = widest, torch.full_like(widest, torch.inf)
    for share in (1.0, 0.92, 0.85, 0.78, 0.7, 0.6, 0.5):
        step = widest * share
        rounded = (groups / step).round_().clamp_(-highest - 1, highest).mul_(step)
        error = rounded.sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)
        best, least = torch.where(error < least, step, best), torch.minimum(error, least)
    return best.squeeze(-1)


def width(scheme: Scheme, per_channel: bool, columns: int | None) -> tuple[int, int | None]:
    """The bits, and the size of any blocks. `columns` is given if the layer can have blocks."""
    assert scheme.weight_bits
    if not scheme.block_size or not per_channel:
        return scheme.weight_bits, None
    divides = columns and columns % scheme.block_size == 0
    return (scheme.weight_bits, scheme.block_size) if divides else (8, None)


def choose_encoding(
    matrix: torch.Tensor, scheme: Scheme, per_channel: bool, blocks: bool, importance: Any = None
) -> AnyEncoding:
    """`blocks` says whether the layer can have them. `importance` is each input's mean square."""
    bits, size = width(scheme, per_channel, matrix.shape[1] if blocks else None)
    if not per_channel:
        largest = max(matrix.abs().max().item(), 1e-9)
        return Encoding(bits, largest / (2 ** (bits - 1) - 1), signed=True)
    if bits > 4:
        return weights.channel_encoding(matrix.numpy(), 0, bits)
    weight = torch.ones(matrix.shape[1]) if importance is None else importance
    groups, weight = (x.unflatten(-1, (-1, size)) if size else x for x in (matrix, weight))
    steps = torch.cat([_best_steps(slab, bits, weight) for (slab,) in weights.slabs(groups)])
    if size:
        return ChannelEncoding.blockwise(steps.numpy(), axis=0, block_axis=1)
    return ChannelEncoding(bits, torch.where(matrix.any(1), steps, steps.max()).numpy(), 0)


def round_with_feedback(
    matrix: torch.Tensor, encoding: AnyEncoding, covariance: torch.Tensor
) -> torch.Tensor:
    """GPTQ (Frantar et al., 2022): the inputs still to be rounded make up for each error.

    In the form of Chee et al. (2023), which gives the same and needs no inverse.
    """
    rising = covariance.diagonal().argsort()
    order, hessian = rising.flip(0), covariance.index_select(0, rising).index_select(1, rising)
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-12)
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        return matrix
    spread = (factor / factor.diagonal()).flip(0, 1).contiguous()
    exact, steps = matrix.T[order].contiguous(), weights.steps_of(encoding, matrix.shape).T[order]
    columns, (low, high) = exact.clone(), encoding.limits
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(order))
        errors = torch.empty(end - start, len(matrix))
        for done, index in enumerate(range(start, end)):
            column, step = columns[index], steps[index]
            column.addmv_(errors[:done].T, spread[start:index, index])
            column.div_(step).round_().clamp_(low, high).mul_(step)
            torch.sub(exact[index], column, out=errors[done])
        columns[end:].addmm_(spread[start:end, end:].T, errors)
    return columns[order.argsort()].T
