"""Makes a graph safe in fp16 on a set of trial inputs, or says what must leave the NPU.

fp16 ends at 65504, keeps three digits, and on HTP has no infinity or NaN. Values are rescaled where
they can be. Failing that, arithmetic moves to the CPU. Layers and activations move only if the
user's own example needs it.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from hexport.backend.analysis import hazards
from hexport.backend.analysis.fp16_trials import Trial
from hexport.backend.analysis.values import EXACT_INTEGERS, Facts, Trait, Values
from hexport.backend.frontend.value_survey import Scenario
from hexport.backend.ir import HALF_MAX, Graph, Node, Tensor, ops
from hexport.backend.passes import activations, rescaling

SCALES_AN_END = "it scales values that would not fit fp16, so that the layers beside it can stay"

_EXPLODES = "an exponential or a division takes a result past fp16's 65504"
_TOO_SMALL = "its values are too small for fp16"
_ROOM_ABOVE_EXAMPLE, _ROOM_ABOVE_OTHERS = 4, 1.5


class Ends(enum.Enum):
    """When the CPU may scale a graph's inputs and outputs."""

    NEVER = enum.auto()
    FOR_LAYERS = enum.auto()
    """Mere arithmetic moves to the CPU instead."""
    ALWAYS = enum.auto()


class Guard:
    def __init__(self, graph: Graph, given: Mapping[Tensor, Facts], results: set[Tensor]) -> None:
        """What must leave goes into the graph's refusals. `results` are the program's own."""
        self._whole, self._given, self._results = graph, given, results
        self.graph, self._values = graph.spelled_out(), Values(graph, given)
        self._trials: list[tuple[Scenario, Trial]] = []
        self.end_factors: dict[Tensor, float] = {}
        """It would be right if the CPU divided these inputs, and multiplied these outputs."""
        graph.refusals |= hazards.escaping_constants(self._values)

    def run(self, scenario: Scenario, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's outputs, for the inputs that it gets in the scenario."""
        self._trials.append((scenario, Trial(self.graph, inputs, not scenario.is_example)))
        return self._trials[-1][1].outputs

    def _unmasked(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        return {t for t in tensors if not self._values[t].has(Trait.HUGE | Trait.MASK)}

    def _explodes(self, scenario: Scenario, trial: Trial, may_move: bool) -> bool:
        """An exponential or a pole takes the result out of fp16, and the CPU cannot take over."""
        past = trial.above(HALF_MAX)
        if scenario.is_example or past.isdisjoint(self._results):
            return False
        if may_move and all(map(rescaling.is_movable, self._touching(past))):
            return False
        starts = (n for n in self.graph.nodes if n.op.explodes and past.isdisjoint(n.inputs))
        limits = {n.output: EXACT_INTEGERS if n.op is ops.Exp else HALF_MAX for n in starts}
        return any(trial.peaks.get(tensor, 0) > limit for tensor, limit in limits.items())

    def _rescale(self, ends: Ends, seeds: set[Tensor] | None = None) -> bool:
        """Bring the seeds into range, by default those that are too large."""
        peaks: dict[Tensor, float] = {}
        wanted: dict[Tensor, float] = {}
        for scenario, trial in self._trials:
            room = _ROOM_ABOVE_EXAMPLE if scenario.is_example else _ROOM_ABOVE_OTHERS
            for tensor in self._unmasked(trial.peaks):
                peaks[tensor] = max(peaks.get(tensor, 0), trial.peaks[tensor])
                wanted[tensor] = max(wanted.get(tensor, 0), trial.peaks[tensor] * room)
        if seeds is None:
            seeds = {tensor for tensor, peak in wanted.items() if HALF_MAX < peak < math.inf}
        factors, at_ends = rescaling.choose(self.graph, seeds, peaks, wanted, ends == Ends.ALWAYS)
        if at_ends and ends != Ends.NEVER:
            self.end_factors = at_ends
        if not factors or self.end_factors:
            return False
        rescaling.apply(self._whole, factors)
        self.graph = self._whole.spelled_out()
        self._values, trials, self._trials = Values(self.graph, self._given), self._trials, []
        for scenario, trial in trials:
            self.run(scenario, trial.inputs)
        return True

    def _arithmetic_behind(self, last: Iterable[Node]) -> list[Node]:
        """The nodes with all that leads to them, of those that no layer comes before."""
        given = set(self.graph.inputs)
        for node in self.graph.nodes:
            if node.op.is_arithmetic and given.issuperset(node.computed):
                given.update(node.outputs)
        return self.graph.needed_for({node.output for node in last} & given)

    def _touching(self, tensors: set[Tensor]) -> list[Node]:
        return [n for n in self.graph.nodes if not tensors.isdisjoint((*n.inputs, *n.outputs))]

    def _fault(self, scenario: Scenario, trial: Trial) -> tuple[list[Node], str] | None:
        """The nodes that spoil the trial, and how."""
        if chain := self._arithmetic_behind(trial.flipped_roundings()):
            return chain, "fp16 rounds to other integers"
        past = self._unmasked(trial.above(HALF_MAX))
        if not past.isdisjoint(self.graph.outputs) or trial.is_spoiled_by(past):
            nodes = self._touching(past)
            exponents = self._arithmetic_behind(n for n in nodes if n.op is ops.Exp)
            return [*nodes, *exponents], "its values are past fp16's 65504 or not finite"
        for nodes, fault in (
            (trial.wide_angles, "fp16 is too coarse for angles this large"),
            (trial.cancelling, "it subtracts values that fp16 cannot tell apart"),
        ):
            chain = self._arithmetic_behind(nodes) if nodes else []
            if trial.is_spoiled_by({t for node in chain for t in (*node.inputs, node.output)}):
                return chain, fault
        if trial.is_spoiled_by(trial.faint):
            return self._touching(trial.faint), _TOO_SMALL
        if not scenario.is_example:
            return None
        large = self._unmasked(trial.above(EXACT_INTEGERS))
        if trial.is_spoiled_by(large):
            return self._touching(large), "its values are too large for fp16 to tell apart"
        factors = {n.inputs[1] for n in self.graph.nodes if n.op is ops.Multiply}
        factors = {tensor for tensor in factors if self._values[tensor].has(Trait.HUGE)}
        if trial.is_spoiled_by(factors):
            return self._touching(factors), "it multiplies by a constant past fp16's 65504"
        return None

    def settle(self, ends: Ends, has_cpu: bool) -> list[str]:
        """Rescale the graph if that is enough. Returns a note on each trial that it still fails."""
        exploding = {t: where for where, t in self._trials if self._explodes(where, t, has_cpu)}
        notes = [f"{_where(each).capitalize()}, {_EXPLODES}." for each in exploding.values()]
        self._trials = [pair for pair in self._trials if pair[1] not in exploding]
        self._rescale(ends)
        may_raise_faint = True
        for index in range(len(self._trials)):
            fault = self._fault(*self._trials[index])
            if fault and fault[1] == _TOO_SMALL and may_raise_faint:
                may_raise_faint = False
                if self._rescale(ends, self._trials[index][1].faint):
                    fault = self._fault(*self._trials[index])
            if not fault or self.end_factors:
                continue
            (nodes, what), scenario = fault, self._trials[index][0]
            reason = f"{_where(scenario)}, {what}"
            reasons = self.graph.blame(nodes, reason)
            if not scenario.is_example:
                fixed = {n.origin for n in self.graph.nodes if not rescaling.is_movable(n)}
                if not fixed.isdisjoint(reasons):  # Moving only a view would save nothing.
                    computing = [n for n in nodes if not (n.op.rearranges or n.op.converts)]
                    reasons = self.graph.blame(computing, reason)
                reasons = {origin: reason for origin in reasons if origin not in fixed}
            if reasons:
                self.graph.refusals |= reasons
                break
            notes.append(f"A layer or an activation is unsafe: {reason}.")
        return notes

    def refine(self) -> None:
        """For a graph that has settled, and is to run in fp16."""
        for trial in [trial for scenario, trial in self._trials if scenario.scale == 1]:
            activations.unfuse_where_needed(self._whole, trial)


def _where(scenario: Scenario) -> str:
    if scenario.scale == 1:
        return "on the example" if scenario.is_example else "on unit noise"
    return f"on inputs {'larger' if scenario.scale > 1 else 'smaller'} than the example"
