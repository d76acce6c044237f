"""Small whole networks."""

import torch.nn.functional as F
from torch import Tensor, nn

from hexport.test_models.zoo import ZOO, batch_norm, specimen


@specimen((1, 32, 8, 8))
class ResidualBlockModule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), batch_norm(32))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = self.layer(x)
        return F.hardtanh(self.layer(shortcut), 0, 6) + shortcut


@specimen((1, 32, 8, 8), (1, 32, 8, 8))
class SimpleModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        norm = batch_norm(32)
        self.left, self.right = (
            nn.Sequential(
                nn.Conv2d(32, 32, 3, padding=1, bias=bias),
                norm,
                nn.ReLU(),
                nn.Conv2d(32, 32, 3, padding=1, bias=bias),
                nn.ReLU(),
            )
            for bias in (True, False)
        )
        self.head = nn.Linear(4, 10)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        merged = (self.left(x) + self.right(y)).permute(0, 3, 2, 1)
        return F.hardtanh(self.head(merged.mean([1, 2], True).reshape(8, -1)), 0, 6)


@specimen((1, 3, 3, 3), (2, 1, 5, 5))
class ContextBinaryExample(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return x.relu(), y.relu()

    def example_inputs(self) -> dict[str, Tensor]:
        return dict(zip("xy", ZOO["ContextBinaryExample"].inputs(), strict=True))
