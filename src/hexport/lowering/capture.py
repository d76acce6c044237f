"""From a user's model and inputs to exported programs, leaving the model as it was."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.traceback import preserve_node_meta

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError, LoweringError
from hexport.lowering.turns import alone

Exportable = torch.nn.Module | ExportedProgram


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch and ExecuTorch warn each other of deprecations that a user can do nothing about."""
    with alone(), warnings.catch_warnings():
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("ignore", module=r"(torch|executorch|torchao)\b")
        yield


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False  # `eval` is refused by modules that came from export.
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _own_copy(x: torch.Tensor | np.ndarray[Any, Any]) -> torch.Tensor:
    """Export would take one tensor given twice for one input, and would bake in its strides."""
    tensor = torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, given: Any) -> Inputs:
        """From a tuple of arguments, a dict of keyword arguments, or one tensor."""
        if isinstance(given, Inputs):
            args, kwargs = given.args, given.kwargs
        elif isinstance(given, Mapping):
            args, kwargs = (), dict(given)
        elif isinstance(given, tuple | list):
            args, kwargs = tuple(given), {}
        elif isinstance(given, torch.Tensor | np.ndarray):
            args, kwargs = (given,), {}
        else:
            raise InvalidInputError(
                "Example inputs must be a tuple of the model's arguments, a dict of its keyword "
                f"arguments, or one tensor, not {type(given).__name__}."
            )
        return cls(*pytree.tree_map_only((torch.Tensor, np.ndarray), _own_copy, (args, kwargs)))

    @property
    def flat(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))


@dataclass(frozen=True)
class Captured:
    """One method of the file to be."""

    model: Exportable
    inputs: Inputs | None
    exported: ExportedProgram

    def __post_init__(self) -> None:
        for spec in self.exported.graph_signature.input_specs:
            if kind := getattr(spec.arg, "class_fqn", None):
                raise LoweringError(
                    f"The model uses a {kind}, and a file cannot hold one. "
                    "Give the model what it gets from that as an input or a buffer."
                )


def run_eagerly(model: Exportable, inputs: Inputs, state: dict[int, torch.Tensor]) -> Any:
    """PyTorch's answer. Buffers change in `state`, not in the model."""
    model = model.module() if isinstance(model, ExportedProgram) else model
    named = dict(model.named_buffers())
    for path, module in model.named_modules():
        plain = {k: v for k, v in vars(module).items() if isinstance(v, torch.Tensor)}
        named |= {f"{path}.{name}".lstrip("."): tensor for name, tensor in plain.items()}
    buffers = {name: state.setdefault(x.data_ptr(), x.clone()) for name, x in named.items()}
    inputs = Inputs.of(inputs)
    with quiet(), evaluating(model):
        return torch.func.functional_call(model, buffers, inputs.args, inputs.kwargs)


def capture(model: Exportable, example_inputs: Any, dynamic_shapes: Any = None) -> Captured:
    if isinstance(model, ExportedProgram):
        if example_inputs is None and model.example_inputs is not None:
            example_inputs = Inputs(*model.example_inputs)
        return Captured(model, None if example_inputs is None else Inputs.of(example_inputs), model)
    if not isinstance(model, torch.nn.Module):
        raise InvalidInputError(
            f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}."
        )
    inputs = Inputs.of(example_inputs)
    try:
        with evaluating(model), preserve_node_meta():
            example = inputs.args, inputs.kwargs
            exported = torch.export.export(model, *example, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        first_lines = "\n".join(str(error).strip().splitlines()[:6])
        raise LoweringError(
            f"torch.export cannot trace the model on these inputs. "
            f"{type(error).__name__}: {first_lines}"
        ) from error
    return Captured(model, inputs, exported)


@dataclass(frozen=True)
class ImageInput:
    """Has the file take its first input as a camera gives it, and normalize it on the NPU.

    The model still sees `(pixels / 255 - mean) / std`, channels first.
    """

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    channels_last: bool = True
    uint8: bool = True
    """If false, the input stays float32, and is not divided by 255."""

    def _statistics(self) -> list[torch.Tensor]:
        scale = 255 if self.uint8 else 1
        return [torch.tensor(values).reshape(-1, 1, 1) * scale for values in (self.mean, self.std)]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, std = self._statistics()
        return ((pixels.permute(0, 3, 1, 2) if self.channels_last else pixels).float() - mean) / std

    def pixels(self, normalized: torch.Tensor) -> torch.Tensor:
        """The file's input for one of the model's."""
        mean, std = self._statistics()
        if normalized.dim() != 4 or not {len(mean), len(std)} <= {1, normalized.shape[1]}:
            raise InvalidInputError(
                "image_input needs a first input of [batch, channels, height, width], with a mean "
                f"and a std for each channel. Its shape is {list(normalized.shape)}."
            )
        pixels = normalized * std + mean
        pixels = pixels.round().clamp(0, 255).to(torch.uint8) if self.uint8 else pixels
        return (pixels.permute(0, 2, 3, 1) if self.channels_last else pixels).contiguous()

    def applied(self, given: Any) -> tuple[Any, ...]:
        """The file's inputs for the model's. Bytes are taken to be pixels already."""
        first, *others = Inputs.of(given).flat
        return (first if first.dtype == torch.uint8 else self.pixels(first)), *others


class FromPixels(torch.nn.Module):
    def __init__(self, model: Exportable, image: ImageInput) -> None:
        super().__init__()
        self.model = model.module() if isinstance(model, ExportedProgram) else model
        self.image = image

    def forward(self, pixels: torch.Tensor, *others: Any) -> Any:
        return self.model(self.image.normalize(pixels), *others)
