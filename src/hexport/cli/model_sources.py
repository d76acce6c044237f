"""The models that the command line can be given."""

import functools
import importlib
import inspect
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from hexport.backend.errors import InvalidInputError
from hexport.backend.progress import on_terminal
from hexport.lowering.capture import Exportable

_TOKENS = 128
_SENTENCE = "The quick brown fox jumps over the lazy dog. "


@dataclass(frozen=True)
class Source:
    name: str
    """Safe as a file's name."""
    model: Exportable
    inputs: Any = None
    calibration: Any = None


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


def _example_for(name: str, model: Any, transformers: Any) -> dict[str, torch.Tensor]:
    config, kind = model.config, model.main_input_name
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if kind == "input_ids":
        ids = transformers.AutoTokenizer.from_pretrained(name)(
            _SENTENCE * _TOKENS, truncation=True, max_length=_TOKENS, return_tensors="pt"
        ).input_ids
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = size if isinstance(size, int) and size <= 384 else 224
        return {kind: noise(1, getattr(config, "num_channels", 3), size, size)}
    if kind == "input_features":
        return {kind: noise(1, config.num_mel_bins, 2 * config.max_source_positions)}
    if kind == "input_values":
        return {kind: noise(1, 16_000)}
    raise InvalidInputError(f"hexport cannot make up {kind} for {name}. Give --input.")


def quiet_transformers() -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise InvalidInputError("Such models need `pip install transformers`.") from None
    transformers.logging.set_verbosity_error()
    if not on_terminal():
        transformers.logging.disable_progress_bar()
    return transformers


def _from_hub(name: str, has_inputs: bool) -> Source:
    transformers = quiet_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        model = kind.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"Cannot load {name}: {str(error).splitlines()[0]}") from None
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        model = model.get_encoder()  # A decoder needs a loop around it, which is the user's.
    model.config.use_cache = False
    inputs = None if has_inputs else _example_for(name, model, transformers)
    return Source(Path(name).name, model, inputs)


def find(text: str, has_inputs: bool) -> Source:
    """From `model.pt2`, `hf:NAME`, `package.module:factory`, or a name in the zoo."""
    if text.lower().endswith(".pt2"):
        return _exported(Path(text))
    if text.startswith("hf:"):
        return _from_hub(text.removeprefix("hf:"), has_inputs)
    if Path(text).is_file():
        raise InvalidInputError(f"{text} is not a .pt2 file. Save one with torch.export.save.")
    if ":" in text:
        return _from_factory(text)
    specimen = importlib.import_module("hexport.test_models.zoo").find(text)
    name = specimen.module.__name__
    return Source(name, specimen.build(), specimen.inputs(), specimen.calibration())
