"""The file that `qnn_llama_runner` runs. That runner holds the cache, and makes the masks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError, LoweringError
from hexport.backend.ir import Graph, Tensor
from hexport.backend.passes import state
from hexport.llm.anatomy import refusal
from hexport.llm.contract import Contract
from hexport.llm.decoder import Decoder, Step
from hexport.llm.interception import View
from hexport.llm.masks import mask_encoding
from hexport.partitioner.plan import Plan
from hexport.quantizer.integer_io import result_encoding, store
from hexport.runtime import language
from hexport.runtime.conversation import (
    ONE_TOKEN,
    PREFILL,
    Conversation,
    Handed,
    Run,
    WithHandedCache,
)

_GET_A_WINDOW_MASK = "gemma2", "gemma3", "gemma4"
"""The runner goes by the model's name. Other models with a window must make their own."""
_USUAL_CHUNK = 128


class _HandedCache(View):
    def __init__(self, decoder: Decoder, given_windows: list[int | None]) -> None:
        super().__init__(decoder.model)
        self.step, self.given_windows = decoder, given_windows

    def forward(self, tokens: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        masks = dict(zip(self.given_windows, inputs, strict=False))
        positions, *cache = inputs[len(masks) :]
        anatomy, layers = self.step.anatomy, len(cache) // 2
        for window in filter(None, set(anatomy.windows) - masks.keys()):
            past = torch.arange(cache[0].shape[3], dtype=torch.int32)
            distances = positions[0, :, None] - torch.cat([past, positions[0]])
            masks[window] = masks[None] + torch.where(distances < window, 0.0, -torch.inf)
        state = Step(anatomy, masks, cache[:layers], cache[layers:])
        return self.step(tokens, positions, state), *state.new_keys, *state.new_values


def _reads(plan: Plan, node: Node) -> Iterator[tuple[Graph, Tensor]]:
    for part in plan.partitions:
        if node in part.inputs:
            yield part.encoded, part.encoded.inputs[part.inputs.index(node)]


def _write(plan: Plan, node: Node) -> tuple[Graph, Tensor]:
    for part in plan.partitions:
        if node in part.outputs:
            return part.encoded, part.encoded.outputs[part.outputs.index(node)]
    raise LoweringError(f"The runner needs {node.name} in integers, and it comes from the CPU.")


class QualcommRunner(Contract):
    per_token = ONE_TOKEN
    owns_memory = True

    def __init__(self, decoder: Decoder, chunk: int | None, vocabulary: int) -> None:
        # The runner takes no prompt longer than the context less a chunk.
        chunk = chunk or max(
            min(_USUAL_CHUNK, decoder.context // 4, *filter(None, decoder.anatomy.windows)), 2
        )
        super().__init__(decoder, chunk)
        model, layers = decoder.model, decoder.anatomy.layers
        shapes = {(each.key_heads, each.key_width == each.value_width) for each in layers}
        if decoder.anatomy.biases or shapes != {(layers[0].key_heads, True)}:
            needs = "one number of key heads, values as wide as keys, and no bias on the scores"
            raise refusal(model, f"qnn_llama_runner needs {needs}")
        if not 1 < chunk <= decoder.context // 2:
            raise InvalidInputError(f"This runner needs a chunk of 2 to half the context: {chunk}.")
        self._window: int | None = None
        if model.config.model_type.startswith(_GET_A_WINDOW_MASK):
            self._window = min(filter(None, decoder.anatomy.windows), default=decoder.context)
            self.constants[language.WINDOW] = self._window
            if chunk > self._window:  # Its window mask hides none of the new tokens.
                raise InvalidInputError(
                    f"This runner needs a chunk within the window, {self._window}."
                )
        self._windows: list[int | None] = [None, *filter(None, [self._window])]
        self.methods = dict.fromkeys((PREFILL, ONE_TOKEN), _HandedCache(decoder, self._windows))
        ranges = {len(self._windows) + 1: (0, decoder.context - 1)}
        self.input_ranges = dict.fromkeys(self.methods, ranges)
        self.constants |= {
            "get_n_layers": len(layers),
            "get_vocab_size": decoder.anatomy.vocabulary,
        }

    def conversation(self, run: Run, source: Any = None) -> Conversation:
        # What is not yet written is masked. Zeros there would pass for a made-up example.
        keys, values = pytree.tree_map(
            lambda x: x + 0.125, self.decoder.blank_cache(self.decoder.context)
        )
        return WithHandedCache(run, self.chunk, Handed(keys, values, window=self._window))

    def store_ends(self, plans: dict[str, Plan]) -> None:
        """The runner copies the cache's bytes, so each has one encoding at all its ends."""
        every, first = list(plans.values()), len(self._windows) + 2
        mask = mask_encoding([part.encoded for plan in every for part in plan.partitions])
        for plan in every:
            graph, logits = _write(plan, plan.program.user_outputs[0])
            if encoding := result_encoding(graph, logits):
                store(logits, encoding, "the logits")
            for node in plan.program.user_inputs[1 : first - 1]:
                if mask and all(user not in plan.reasons for user in node.users):
                    for _, end in _reads(plan, node):
                        store(end, mask, "the mask")
        caches = [
            state.Access(
                [read for p in every for read in _reads(p, p.program.user_inputs[first + index])],
                [_write(p, p.program.user_outputs[1 + index])[1] for p in every],
            )
            for index in range(2 * len(self.decoder.anatomy.layers))
        ]
        encodings = [cache.encoding() for cache in caches]
        if all(encodings):
            bits = max(encoding.bits for encoding in encodings if encoding)
            for cache, encoding in zip(caches, filter(None, encodings), strict=True):
                cache.store(encoding if encoding.bits == bits else encoding.widened(bits, True))
