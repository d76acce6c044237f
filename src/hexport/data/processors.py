"""A model's own processor, and the folder in which it is kept beside a lowered file."""

import importlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.backend.progress import on_terminal
from hexport.data import folders
from hexport.evaluation.measures import Choice, first_tensor
from hexport.evaluation.samples import Sample

SOURCE, _VERSION = "hexport.json", 1


def quiet_transformers() -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise InvalidInputError("Such models need `pip install transformers`.") from None
    transformers.logging.set_verbosity_error()
    if not on_terminal():
        transformers.logging.disable_progress_bar()
    return transformers


def pretrained(kind: str, name: str, **settings: Any) -> Any:
    """With the class of `transformers` that has this name. No code of the model's own is run."""
    try:
        loader = getattr(quiet_transformers(), kind)
        return loader.from_pretrained(name, trust_remote_code=False, **settings)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InvalidInputError(f"Cannot load {name}: {cause}") from None


def folder_beside(path: files.PathLike) -> Path:
    return Path(f"{os.fspath(path).removesuffix('.pte')}.processor")


def source_in(folder: Path) -> dict[str, Any]:
    """What `Processor.save` noted: the model's name, and the kind of its data."""
    try:
        noted = json.loads(files.read_text(folder / SOURCE, 2**20))
        if noted["version"] <= _VERSION:
            return {"model": str(noted["model"]), "kind": str(noted["kind"])}
    except ValueError, LookupError, TypeError:
        raise InvalidInputError(f"{folder / SOURCE} is damaged or missing.") from None
    raise InvalidInputError(f"{folder} is from a newer hexport. Upgrade it.")


def _spelling(name: str) -> str:
    return name.casefold().replace("_", " ").strip()


@dataclass
class Settings:
    """What the user, or a file's own inputs, says of the tensors to make."""

    sizes: Sequence[int] = ()
    """The lengths of the buckets, or an image's height and width."""
    names: Sequence[str] = ()
    """Of the inputs, if they are fixed."""
    columns: Sequence[str] = ()
    label_column: str | None = None


class Processor:
    suffixes: Sequence[str]
    kind: str
    padding: Mapping[str, float] = {}
    """For each input, what a shorter one is filled with."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings, self.config = name, settings, pretrained("AutoConfig", name)
        self.parts = [self.config]
        """All that must be saved to make it again."""

    def load(self, kind: str) -> Any:
        self.parts.append(pretrained(kind, self.name))
        return self.parts[-1]

    def reads(self, path: Path) -> bool:
        return any(folders.found_in(path, self.suffixes))

    def fit(self, path: Path) -> None:
        """Settle, by this data, what the settings leave open."""

    def adopt(self, names: Sequence[str], examples: Sequence[Any]) -> None:
        """Make what the examples are, wherever they came from."""
        shapes = [first_tensor(example).shape for example in examples]
        self.settings.sizes = shapes[0][2:] if self.kind == "images" else [n[-1] for n in shapes]
        self.settings.names = self.settings.names or [n for n in names if n in self.padding]

    def prepared(self, path: Path) -> Iterator[Sample]:
        raise NotImplementedError

    def examples(self, path: Path) -> list[dict[str, Any]]:
        """One for each bucket."""
        return [next(self.samples(path)).inputs]

    def samples(self, path: Path) -> Iterator[Sample]:
        found = self.prepared(path)
        if (first := next(found, None)) is None:
            kinds = ", ".join(self.suffixes)
            raise InvalidInputError(f"{path} has no {self.kind}. That is read from {kinds} files.")
        yield first
        yield from found

    @property
    def measure(self) -> Choice:
        """If the model's own outputs do not say enough."""
        return None

    def meaning(self, output: torch.Tensor) -> list[str]:
        """A line for the user, if the output is one that can be put in words."""
        names = self.config.id2label
        if output.shape != (1, len(names)):
            return []
        if len(names) == 1:
            return [f"score: {output.item():.4g}"]
        best = output[0].float().softmax(0).topk(min(len(names), 3))
        shares = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return ["; ".join(f"{names[number]} {share:.0%}" for number, share in shares)]

    def class_of(self, label: Any) -> Any:
        """A class may be given by its number, or by any of the names that the model has for it."""
        if not isinstance(label, str):
            return label
        for number, names in self.config.id2label.items():
            if _spelling(label) in map(_spelling, [names, *names.split(",")]):
                return int(number)
        try:
            return float(label.replace(",", "."))
        except ValueError:
            return label

    def save(self, beside: files.PathLike, model: str) -> None:
        folder = folder_beside(beside)
        with files.staged_for(folder) as scratch:
            for part in self.parts:
                part.save_pretrained(scratch)
        noted = {"version": _VERSION, "model": model, "kind": self.kind}
        files.write(folder / SOURCE, json.dumps(noted, indent=2).encode())
