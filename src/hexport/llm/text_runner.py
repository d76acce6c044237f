"""The file that ExecuTorch's `TextLLMRunner` runs, and so Android's `LlmModule`."""

from typing import Any

from torch.export import Dim

from hexport.llm.contract import Contract
from hexport.llm.decoder import Decoder
from hexport.llm.held_cache import HeldCache
from hexport.llm.masks import encode_built_masks
from hexport.partitioner.plan import Plan
from hexport.runtime import language
from hexport.runtime.conversation import FORWARD, Conversation, Run

_USUAL_CHUNK = 32


class TextRunner(Contract):
    """One graph serves the prompt and the answer, since the runner's methods share no memory."""

    per_token = FORWARD

    def __init__(self, decoder: Decoder, chunk: int | None, vocabulary: int) -> None:
        chunk = chunk or min(_USUAL_CHUNK, decoder.context)
        super().__init__(decoder, chunk)
        self.methods[FORWARD] = HeldCache(decoder, chunk, vocabulary)
        if chunk > 1:
            self.dynamic_shapes[FORWARD] = {1: Dim("tokens", min=1, max=chunk)}, None
        switches = {"use_kv_cache": True, "enable_dynamic_shape": chunk > 1}
        self.constants |= {language.CHUNK: chunk, **switches}

    def conversation(self, run: Run, source: Any = None) -> Conversation:
        return Conversation(run, self.decoder.context, self.chunk)

    def store_ends(self, plans: dict[str, Plan]) -> None:
        for part in plans[FORWARD].partitions:
            encode_built_masks(part.encoded)
