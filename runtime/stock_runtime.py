"""Runs a file on ExecuTorch's own runtime. Its kernels can abort, so that is done in a child."""

from collections.abc import Sequence
from typing import Any

from executorch.runtime import Runtime

from hexport.backend.qnn.worker import Worker

_child = Worker("ExecuTorch's runtime")
start = _child.start


def _run(data: bytes, inputs: Sequence[Any]) -> list[Any]:
    program = Runtime.get().load_program(data)
    return list(program.load_method("forward").execute(inputs))


def run(data: bytes, inputs: Sequence[Any]) -> list[Any]:
    """Raises RuntimeError if a kernel refuses its arguments or crashes."""
    return _child.call(_run, data, inputs, timeout=None)
