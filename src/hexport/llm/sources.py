"""Opens a model and its tokenizer."""

import os
from typing import Any

import torch
import transformers

from hexport.backend.errors import InvalidInputError


def _class_for(config: Any) -> Any:
    if not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    hears = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    return transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM


def open_model(source: Any) -> Any:
    """A name or a folder is loaded in the type that its weights are stored in."""
    if isinstance(source, str | os.PathLike):
        try:
            config = transformers.AutoConfig.from_pretrained(source)
            return _class_for(config).from_pretrained(source, config=config, dtype="auto")
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"Cannot load {source} as a language model: {error}") from error
    if not isinstance(source, torch.nn.Module) or not hasattr(source, "generate"):
        raise InvalidInputError(
            "lower_llm needs a transformers model that can generate, or its name or folder, "
            f"not {type(source).__name__}."
        )
    return source


def tokenizer_of(model: Any, given: Any = None) -> Any:
    """By default the one that came with the model, if any did."""
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    if not (source := given or model.name_or_path):
        return None
    try:
        found = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        if given:
            raise InvalidInputError(f"Cannot load a tokenizer from {given}: {error}") from error
        return None
    # Given a folder with no tokenizer, transformers makes one that has only the special tokens.
    return found if len(found) > len(found.all_special_tokens) + 1 else None
