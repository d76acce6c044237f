"""Losses that are sometimes part of a deployed model."""

from hexport.backend.frontend import Builder, Role, Value, aten, lowers
from hexport.backend.frontend.lowerings.arithmetic import abs_
from hexport.backend.frontend.lowerings.indexing import gather, take_flat
from hexport.backend.frontend.lowerings.reduction import mean, total
from hexport.backend.ir.graph import FLOAT

_NONE, _MEAN, _SUM = range(3)


def _reduced(g: Builder, losses: Value, reduction: int) -> Value:
    return losses if reduction == _NONE else (mean if reduction == _MEAN else total)(g, losses)


@lowers(aten.mse_loss, role=Role.FLOAT)
def mse_loss(g: Builder, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced(g, (x - target) * (x - target), reduction)


@lowers(aten.l1_loss, role=Role.FLOAT)
def l1_loss(g: Builder, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced(g, abs_(g, x - target), reduction)


@lowers(aten.nll_loss_nd, aten.nll_loss, role=Role.FLOAT)
def nll_loss(
    g: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> Value:
    counted, classes = target.ne(ignore_index), min(x.rank - 1, 1)
    target = g.where(counted, target, 0)
    weights = counted.to(FLOAT) * (1 if weight is None else take_flat(g, weight, target))
    losses = -gather(g, x, classes, target.unsqueeze(classes)).squeeze(classes) * weights
    if reduction == _MEAN:
        return mean(g, losses) / mean(g, weights)
    return _reduced(g, losses, reduction)
