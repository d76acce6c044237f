"""Judges a program's integer outputs, which flip where the scores behind them nearly tie."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from hexport.backend.compat.pytorch import pytree
from hexport.backend.execution import Execution, State
from hexport.backend.frontend.program import Program, call, is_integer, results_of
from hexport.backend.frontend.registry import aten, target_of

LEVELS = (60, 50, 40, 35, 30, 25, 20, 15, 10, 5)
"""In dB."""

_TRIALS, _DEVIATIONS = 16, 4
_UNLUCKY_SHARE = 0.02
"""Of many near ties, so few trials miss some."""
_ROUNDINGS = {aten.ceil, aten.floor, aten.round, aten.sign, aten.trunc}


def _decides(node: Node) -> bool:
    """Whether it turns real numbers into whole ones."""
    reads_reals = any(x.is_floating_point() for s in node.all_input_nodes for x in results_of(s))
    rounds = getattr(target_of(node), "overloadpacket", None) in _ROUNDINGS
    return reads_reals and (rounds or any(map(is_integer, results_of(node))))


class Judge:
    """For one call. `state` is as the call finds it."""

    def __init__(self, program: Program, inputs: Sequence[Any], state: State) -> None:
        self._execution, self._inputs, self._state = Execution(program), inputs, dict(state)
        self._unstable: dict[int, list[torch.Tensor]] = {}

    @functools.cached_property
    def _values(self) -> dict[Node, Any]:
        return self._execution.evaluate(self._inputs, state=self._state)

    def _disturbed(self, level: int, random: torch.Generator) -> list[Any]:
        """The outputs if the scores of every decision had several times that level's error."""
        program, changed = self._execution.program, dict[Node, Any]()

        def shake(x: torch.Tensor) -> torch.Tensor:
            if not torch.is_tensor(x) or not x.is_floating_point():
                return x
            size = x.nan_to_num(0, 0, 0).double().square().mean().sqrt().item()
            noise = torch.randn(x.shape, generator=random) * _DEVIATIONS * 10 ** (-level / 20)
            return x + (noise * size).to(x.dtype)

        def value_of(node: Node) -> Any:
            if program.is_constant(node):
                return program.value(node)
            return changed.get(node, self._values.get(node))

        for node in program.operators:
            if _decides(node):
                changed[node] = call(node, lambda n: pytree.tree_map(shake, value_of(n)))
            elif not changed.keys().isdisjoint(node.all_input_nodes):
                changed[node] = call(node, value_of)
        return self._execution.outputs_in(self._values | changed)

    def _unstable_at(self, level: int) -> list[torch.Tensor]:
        if level not in self._unstable:
            exact = self._execution.outputs_in(self._values)
            random = torch.Generator().manual_seed(0)
            found = [torch.zeros(getattr(x, "shape", ()), dtype=torch.bool) for x in exact]
            for _ in range(_TRIALS):
                try:
                    outputs = self._disturbed(level, random)
                except RuntimeError, IndexError:  # A disturbed index may leave its tensor.
                    continue
                for mask, wanted, other in zip(found, exact, outputs, strict=True):
                    if is_integer(wanted):
                        mask |= wanted != other if wanted.shape == other.shape else True
            self._unstable[level] = found
        return self._unstable[level]

    @torch.no_grad()
    def level(self, expected: Sequence[Any], actual: Sequence[Any]) -> float:
        """The least error in the scores that explains the integers: infinite if they are equal."""
        pairs = enumerate(zip(expected, actual, strict=True))
        differing = {n: a != b for n, (a, b) in pairs if is_integer(a) and not torch.equal(a, b)}
        for level in LEVELS if differing else ():
            unstable = self._unstable_at(level)
            shares = ((wrong & ~unstable[n]).sum() / wrong.sum() for n, wrong in differing.items())
            if max(shares) <= _UNLUCKY_SHARE:
                return level
        return -math.inf if differing else math.inf


def reals_only(outputs: Sequence[Any]) -> list[Any]:
    return [None if is_integer(output) else output for output in outputs]
