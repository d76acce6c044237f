"""What a runner asks of a file."""

from collections.abc import Sequence
from typing import Any

import torch

from hexport.backend.compat.pytorch import pytree
from hexport.llm.decoder import Decoder
from hexport.llm.passages import tokens_of
from hexport.partitioner.plan import Plan
from hexport.runtime import language
from hexport.runtime.conversation import Conversation, Run

Calls = dict[str, list[tuple[torch.Tensor, ...]]]
"""The inputs of each call, by method."""
_PAST_THE_LONGEST = 8


class Contract:
    per_token: str
    """The method that is called for each token of an answer."""
    owns_memory = False
    """Whether the runner, and not the file's memory plan, holds the inputs and outputs."""

    def __init__(self, decoder: Decoder, chunk: int) -> None:
        self.decoder, self.chunk = decoder, chunk
        self.methods: dict[str, torch.nn.Module] = {}
        self.dynamic_shapes: dict[str, Any] = {}
        self.input_ranges: dict[str, Any] = {}
        self.constants: dict[str, Any] = {language.CONTEXT: decoder.context}
        if (ends := decoder.model.generation_config.eos_token_id) is not None:
            self.constants[language.ENDS] = pytree.tree_leaves(ends)

    def conversation(self, run: Run, source: Any = None) -> Conversation:
        raise NotImplementedError

    def trial(self, given: Any = None) -> tuple[list[int], dict[str, torch.Tensor]]:
        """Tokens to check the model on, past its chunk and windows, and its encoder's inputs."""
        decoder = self.decoder
        if given is not None:
            return tokens_of(given, decoder.tokenizer, decoder.anatomy.vocabulary), {}
        longest = max(self.chunk, *filter(None, decoder.anatomy.windows), 1)
        return decoder.sample(min(longest + _PAST_THE_LONGEST, decoder.context)), {}

    def store_ends(self, plans: dict[str, Plan]) -> None:
        """Give the inputs and outputs of the quantized methods the types that the runner holds."""

    def eagerly(self, calls: Calls | None = None) -> Run:
        """Runs the methods in PyTorch, and records their inputs in `calls`."""

        def run(method: str, inputs: Sequence[Any]) -> Sequence[Any]:
            if calls is not None:
                calls.setdefault(method, []).append(tuple(x.clone() for x in inputs))
            return pytree.tree_leaves(self.methods[method](*inputs))

        return run

    def forget(self) -> None:
        """Blank the caches that running eagerly has filled, since the file starts from them."""
        for method in self.methods.values():
            for cache in method.buffers(recurse=False):
                cache.zero_()
