"""The models that the command line can be given."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from hexport.backend.errors import InvalidInputError
from hexport.data.processors import pretrained, quiet_transformers
from hexport.lowering.capture import Exportable, Inputs

_TOKENS = 128
_SENTENCE = "The quick brown fox jumps over the lazy dog. "


@dataclass(frozen=True)
class Source:
    name: str
    """Safe as a file's name."""
    model: Exportable
    inputs: Any = None
    calibration: Any = None
    hub_name: str = ""


def _exported(path: Path) -> Source:
    if not path.is_file():
        raise InvalidInputError(f"There is no file {path}.")
    try:
        with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            return Source(path.stem, torch.export.load(path))
    except Exception as error:
        raise InvalidInputError(
            f"{path} is not a program that torch.export.save wrote: {error}"
        ) from None


def _from_factory(text: str) -> Source:
    module, _, name = text.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        home = importlib.import_module(module.removesuffix(".py").replace("/", "."))
        factory = getattr(home, name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InvalidInputError(f"Cannot find {text}: {error}") from None
    made = factory if isinstance(factory, torch.nn.Module) else factory()
    return Source(name, *(made if isinstance(made, tuple) else [made]))


def made_up(source: Source, sizes: Sequence[int]) -> list[dict[str, torch.Tensor]]:
    """Inputs for a `transformers` model, in each of the lengths, or of that height and width."""
    model: Any = source.model
    config, kind = model.config, model.main_input_name
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if kind == "input_ids":
        tokenizer, text = pretrained("AutoTokenizer", source.hub_name), _SENTENCE * _TOKENS
        cut = {"truncation": True, "return_tensors": "pt"}
        texts = (tokenizer(text * 8, max_length=n, **cut).input_ids for n in sizes or [_TOKENS])
        return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in texts]
    if kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = size if isinstance(size, int) and size <= 384 else 224
        return [{kind: noise(1, getattr(config, "num_channels", 3), *sizes or (size, size))}]
    if kind == "input_features":
        return [{kind: noise(1, config.num_mel_bins, 2 * config.max_source_positions)}]
    if kind == "input_values":
        return [{kind: noise(1, length)} for length in sizes or [16_000]]
    raise InvalidInputError(f"hexport cannot make up {kind} for {source.hub_name}. Give --input.")


def class_for(config: Any) -> Any:
    transformers = quiet_transformers()
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named or transformers.MODEL_MAPPING.get(type(config), transformers.AutoModel)


def _from_hub(name: str) -> Source:
    model = pretrained(
        class_for(pretrained("AutoConfig", name)).__name__, name, dtype=torch.float32
    )
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        model = model.get_encoder()  # A decoder needs a loop around it, which is the user's.
    model.config.use_cache = False
    return Source(Path(name).resolve().name, model, hub_name=name)


def parameters(model: Exportable) -> list[str]:
    if isinstance(model, ExportedProgram):
        return []
    return [*inspect.signature(model.forward).parameters]


def arguments(model: Exportable, given: Any) -> Inputs:
    """Names that are not the model's own give only an order."""
    is_foreign = isinstance(given, Mapping) and not given.keys() <= set(parameters(model))
    return Inputs.of(tuple(given.values()) if is_foreign else given)


def find(text: str) -> Source:
    """From `model.pt2`, `hf:NAME`, `package.module:factory`, or a name in the zoo."""
    if text.lower().endswith(".pt2"):
        return _exported(Path(text))
    if text.startswith("hf:"):
        return _from_hub(text.removeprefix("hf:"))
    if Path(text).is_file():
        raise InvalidInputError(f"{text} is not a .pt2 file. Save one with torch.export.save.")
    if ":" in text:
        return _from_factory(text)
    specimen = importlib.import_module("hexport.test_models.zoo").find(text)
    name = specimen.module.__name__
    return Source(name, specimen.build(), specimen.inputs(), specimen.calibration())
