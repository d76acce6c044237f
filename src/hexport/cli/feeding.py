"""Turns the paths on a command line into samples: tensors as they are, or real files prepared."""

import importlib
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hexport.backend.errors import InvalidInputError
from hexport.cli import datafiles
from hexport.data.processors import SOURCE, Processor, Settings, folder_beside, source_in
from hexport.evaluation.samples import Sample, samples_of
from hexport.runtime import nesting, pte

KIND_OF_INPUT = {
    "pixel_values": "images",
    "input_values": "sound",
    "input_features": "sound",
    "input_ids": "text",
}


def open_processor(kind: str, name: str, settings: Settings) -> Processor:
    """Only the library for that kind of file is loaded."""
    try:
        home = importlib.import_module(f"hexport.data.{kind}")
    except ImportError as error:
        raise InvalidInputError(f"Reading {kind} needs `pip install {error.name}`.") from None
    return getattr(home, kind.capitalize())(name, settings)


def settings_of(arguments: Namespace) -> Settings:
    return Settings(columns=arguments.columns, label_column=arguments.label_column)


def takes_pixels(first: Any) -> bool:
    return bool(first.dtype == "uint8" and first.shape[-1] <= 4)


def processor_of(arguments: Namespace, methods: Sequence[pte.MethodSpec]) -> Processor | None:
    """The one that was saved beside the file, set to the shapes of these buckets."""
    folder = folder_beside(arguments.file)
    if not (folder / SOURCE).is_file():
        return None
    kind, settings = source_in(folder)["kind"], settings_of(arguments)
    if kind not in KIND_OF_INPUT.values():
        raise InvalidInputError(f"{folder} is for {kind!r}, which hexport cannot read.")
    firsts = [method.values[method.inputs[0]] for method in methods]
    settings.sizes = [first.shape[-1] for first in firsts]
    if kind == "images":
        settings.sizes = firsts[0].shape[1:3] if takes_pixels(firsts[0]) else firsts[0].shape[2:]
    settings.names = list(filter(None, nesting.input_names(methods[0])))
    return open_processor(kind, str(folder), settings)


def holds_tensors(path: Path, processor: Processor | None) -> bool:
    """A `.txt` file may be text, or one of Qualcomm's lists of raw files."""
    return (
        not processor
        or datafiles.is_input_list(path)
        or (not processor.reads(path) and datafiles.has_arrays(path))
    )


@dataclass(frozen=True)
class Data:
    """It is read anew each time, so that memory stays flat."""

    path: Path
    processor: Processor | None
    wanted: Sequence[datafiles.Wanted] = ()
    first: int = 0
    end: int | None = None
    step: int = 1
    """These three slice the files or the lines."""

    def _all(self) -> Iterator[Sample]:
        if self.processor and not holds_tensors(self.path, self.processor):
            return self.processor.samples(self.path)
        return samples_of(datafiles.samples(self.path, self.wanted))

    def samples(self) -> Iterator[Sample]:
        """The parts of one item stay together."""
        items = (list(parts) for _, parts in itertools.groupby(self._all(), lambda each: each.name))
        for parts in itertools.islice(items, self.first, self.end, self.step):
            for each in parts:
                which = f", part {each.part} of {each.parts}" * (each.parts > 1)
                yield replace(each, name=each.name + which)

    def __iter__(self) -> Iterator[Any]:
        return (sample.inputs for sample in self.samples())

    def halves(self) -> tuple[Data, Data]:
        """Every other item, and the rest."""
        return replace(self, step=2), replace(self, first=1, step=2)

    def limited(self, count: int | None) -> Data:
        return replace(self, end=count and self.first + (count - 1) * self.step + 1)

    def first_whole(self) -> Sample:
        """One that does not fit is refused, and not cut."""
        first = next(self.samples(), None)
        if first is None:
            raise InvalidInputError(f"There are no inputs in {self.path}.")
        if first.parts > 1:
            raise InvalidInputError(
                f"{first.name.rpartition(', part')[0]} is too long for the file, which would need "
                f"{first.parts} calls. Lower with a larger --length, or use `hexport evaluate`."
            )
        return first
