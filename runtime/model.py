"""A loaded .pte."""

import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from hexport.backend.errors import InvalidInputError, QnnError
from hexport.backend.formats.blob import Bytes
from hexport.backend.host import is_emulated, require_linux
from hexport.runtime import buckets, contexts, nesting, pte, tensors
from hexport.runtime.delegates import Delegates
from hexport.runtime.executor import Executor

CPU_SUFFIX = "_cpu"
"""`forward_cpu` is the copy of `forward` that needs no NPU."""
NO_COPIES = "hexport_no_cpu_copies"
"""A constant method, in a file whose own methods are named like such copies."""


def _cpu_copies(specs: Mapping[str, pte.MethodSpec]) -> dict[str, str]:
    twins = {name: name + CPU_SUFFIX for name in specs if name + CPU_SUFFIX in specs}
    backends = {delegate.backend for twin in twins.values() for delegate in specs[twin].delegates}
    return {} if NO_COPIES in specs or contexts.QNN in backends else twins


class Model:
    """Call it like the PyTorch model. It keeps state between calls, and is thread-safe."""

    def __init__(self, data: Bytes, methods: Mapping[str, pte.MethodSpec] | None = None) -> None:
        self._data, self._specs = data, methods or pte.read(data)
        self._buckets, self._ends = buckets.read(self._specs), buckets.ends_of(self._specs)
        self._lock = threading.Lock()
        copies = _cpu_copies(self._specs)
        hidden = *copies.values(), buckets.METHOD, NO_COPIES
        runnable = [name for name in self._specs if name not in hidden]
        self.methods: list[str] = list(dict.fromkeys([*self._buckets, *runnable]))
        self.on_cpu = False
        """Whether the NPU could not be used, so that the file's CPU copy runs in its place."""
        try:
            self._start({name: name for name in runnable})
        except QnnError as error:
            self._delegates.close()
            if not copies and is_emulated() and contexts.are_shared(self._specs):
                raise QnnError(
                    "The methods of this file share weights, which Qualcomm's emulator cannot "
                    "load. Run it on a device, or lower without share_weights to check it here."
                ) from None
            if not copies:
                require_linux()
                raise QnnError(
                    f"The NPU cannot run this file. {error} Run `hexport doctor` to find the "
                    "cause, or lower with cpu_copy=True to carry a version for the CPU."
                ) from None
            warnings.warn(f"Running on the CPU, since the NPU cannot. {error}", stacklevel=3)
            self.on_cpu = True
            self._start({name: copies.get(name, name) for name in runnable})
        self._nestings = {name: nesting.Nesting(spec) for name, spec in self._specs.items()}

    def _start(self, stored_as: dict[str, str]) -> None:
        self._delegates, shared = Delegates(self._data), dict[int, torch.Tensor]()
        try:
            self._executors = {
                name: Executor(stored, self._specs[stored], self._delegates, shared)
                for name, stored in stored_as.items()
            }
        except QnnError:
            raise
        except (RuntimeError, IndexError) as error:
            raise InvalidInputError(f"The .pte file cannot be loaded: {error}") from error

    @property
    def place(self) -> str:
        return "the CPU" if self.on_cpu else "the emulator" if is_emulated() else "the NPU"

    def _stored_name(self, method: str) -> str:
        if method not in self.methods:
            raise InvalidInputError(f"There is no method {method!r}. The file has {self.methods}.")
        return self._buckets[method].methods[0] if method in self._buckets else method

    def run_flat(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Flat tensors in and out, as on the stock runtime."""
        name, table = self._stored_name(method), self._buckets.get(method)
        return table.run(self._ends, inputs, self._call) if table else self._call(name, inputs)

    def _call(self, name: str, inputs: Sequence[Any]) -> list[Any]:
        with self._lock:
            if name not in self._executors:
                raise InvalidInputError("This model was closed.")
            return self._executors[name].run(inputs)

    def flatten(self, method: str, *inputs: Any, **keywords: Any) -> list[Any]:
        """The inputs as `run_flat` takes them."""
        if keywords or not all(isinstance(x, torch.Tensor) for x in inputs):
            flat = nesting.flatten(
                self._nestings[self._stored_name(method)].inputs, inputs, keywords
            )
            return [tensors.as_tensor(x) for x in flat]
        return list(inputs)

    def run(self, method: str, /, *inputs: Any, **keywords: Any) -> Any:
        """Outputs nest as the model's did. They are NumPy arrays if the first input is one."""
        nested = self._nestings[self._stored_name(method)].nested
        outputs = self.run_flat(method, self.flatten(method, *inputs, **keywords))
        if isinstance(next(iter(inputs or keywords.values()), None), np.ndarray):
            outputs = [x.numpy() if isinstance(x, torch.Tensor) else x for x in outputs]
        return nested(outputs)

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        method = self.methods[0] if len(self.methods) == 1 else "forward"
        return self.run(method, *inputs, **keywords)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """`model.decode(x)` is `model.run("decode", x)`."""
        if name not in self.__dict__.get("methods", ()):
            raise AttributeError(f"The model has no attribute or method {name!r}.")
        return functools.partial(self.run, name)

    def encodings(self, method: str = "forward") -> contexts.EndEncodings:
        """The scale and zero point of each integer input and output; None for the others."""
        name = self._stored_name(method)
        return contexts.edge_encodings(name, self._specs[name])

    def reset(self) -> None:
        """Put every buffer back to the value that it had in PyTorch."""
        with self._lock:
            self._delegates.reset()
            for executor in self._executors.values():
                executor.clear()
            for executor in self._executors.values():
                executor.initialize()

    def close(self) -> None:
        """Free the NPU's memory now, and not when the model is collected."""
        with self._lock:
            self._delegates.close()
            self._executors = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
