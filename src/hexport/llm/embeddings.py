"""The embedding table, in few bits. The CPU reads it, so that all methods share one copy."""

import torch

from hexport.backend.frontend import node_marks

LOOKS_UP = "looking a token up here keeps one copy of the embeddings for all methods"
_ROWS_AT_ONCE = 4096


class Table:
    def __init__(self, embedding: torch.nn.Embedding, is_quantized: bool) -> None:
        """The module itself gives the rows, since some scale them."""
        self.dtype, (count, width) = embedding.weight.dtype, embedding.weight.shape
        self.rows = torch.empty(count, width, dtype=torch.int8 if is_quantized else torch.float16)
        self.scales = torch.empty(count, 1)
        for tokens in torch.arange(count).split(_ROWS_AT_ONCE):
            rows = embedding(tokens).float()
            self.scales[tokens] = scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
            rows = rows / scales
            self.rows[tokens] = (rows.round() if is_quantized else rows).to(self.rows.dtype)

    @property
    def bytes(self) -> int:
        return self.rows.nbytes + self.scales.nbytes

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        with node_marks.on_cpu(LOOKS_UP):
            rows, scales = (x.index_select(0, tokens.view(-1)) for x in (self.rows, self.scales))
            real = rows.float() * scales
        return real.view(*tokens.shape, -1).to(self.dtype)
