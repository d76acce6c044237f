"""Activation functions."""

from torch import nn

from hexport.test_models.zoo import specimen, wide


@specimen(wide(2, 5, 8))
class Gelu(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.GELU())


@specimen(wide(2, 5, 8))
class HardSigmoid(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Hardsigmoid())


@specimen(wide(2, 5, 8))
class HardSwish(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Hardswish())


@specimen(wide(2, 5, 8))
class HardTanh(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Hardtanh(0, 6))


@specimen(wide(2, 5, 8))
class LeakyReLUDefault(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LeakyReLU())


@specimen(wide(2, 5, 8), arguments=(0.2,))
class LeakyReLUCustom(nn.Sequential):
    def __init__(self, coeff: float) -> None:
        super().__init__(nn.LeakyReLU(coeff))


@specimen((1, 4, 5, 6))
class LogSoftmax(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LogSoftmax(-1))


@specimen(wide(2, 5, 8))
class PReLUDefault(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.PReLU())


@specimen(wide(2, 5, 8), arguments=(5,))
class PReLUPerChannel(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(nn.PReLU(channels))
        nn.init.uniform_(next(self.parameters()), 0.1, 0.9)


@specimen(wide(2, 5, 8))
class Relu(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.ReLU())


@specimen(wide(2, 5, 8))
class Sigmoid(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Sigmoid())


@specimen((1, 4, 5, 6))
class Softmax(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Softmax(-1))


@specimen((1, 4, 5, 6))
class Tanh(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Tanh())
