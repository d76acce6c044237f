"""Holds a lowering to an aim in the task's own measure, such as top-1 agreement of 99%."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import AccuracyError, InvalidInputError
from hexport.backend.execution import Partition
from hexport.backend.ir import Graph
from hexport.evaluation import judging
from hexport.evaluation.measures import Choice
from hexport.evaluation.samples import samples_of
from hexport.lowering.simulation import Interface
from hexport.quantizer.auto import Verdict
from hexport.quantizer.replay import replayable

MOST_FROM_CALIBRATION = 200


class Aim:
    def __init__(
        self,
        interface: Interface,
        wanted: Mapping[str, float],
        measure: Choice,
        data: Iterable[Any] | None,
        calibration: Mapping[str, Any],
    ) -> None:
        self.interface, self.wanted, self.measure = interface, wanted, measure
        self.method = interface.method(None)
        if data is None and calibration[self.method] is None:
            raise InvalidInputError("An aim needs data: give aim_data, or calibration.")
        own = itertools.islice(samples_of(calibration[self.method]), MOST_FROM_CALIBRATION)
        answered = judging.beside(
            interface.in_pytorch(self.method), own if data is None else samples_of(data)
        )
        # PyTorch runs once. Its answers wait on the disk, in containers that pickle.
        self._answered = replayable((sample, pytree.tree_leaves(x)) for sample, x in answered)

    def __call__(self, finished: Mapping[Partition, Graph] | None = None) -> Verdict:
        interface, captured = self.interface, self.interface.captured[self.method]
        nest = captured.exported.call_spec.out_spec.unflatten
        answered = ((sample, nest(leaves)) for sample, leaves in self._answered)
        run = interface.through(interface.on(interface.simulated(finished)), self.method)
        figures = judging.tally(answered, run, self.measure, captured.model).figures()
        missed = judging.missed(self.wanted, figures)
        return Verdict({name: figures[name] for name in self.wanted}, missed)

    def require(self, precision: str) -> None:
        if missed := self().missed:
            raise AccuracyError(f"In {precision}, {', and '.join(missed)}.")
