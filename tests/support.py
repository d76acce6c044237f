"""What the tests share: ways to lower a model, and the one check that a lowering must pass."""

import copy

import pytest
import stock
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch.utils._pytree import tree_leaves

import hexport
from hexport.backend import compile_specs
from hexport.backend.analysis.accuracy import sqnr
from hexport.backend.compile.emulation import run_finished
from hexport.backend.formats.specs import Options
from hexport.backend.ir.conversion import in_reals
from hexport.lowering.job import Job
from hexport.lowering.request import Request, split_settings
from hexport.partitioner import HtpPartitioner
from hexport.runtime import pte
from hexport.test_models import quantize_module

SOC = "QCS9100"
LEAST_DB = {"fp16": 45, "16a8w": 33, "8a8w": 22}
"""For a few layers. 8-bit weights alone limit one layer to about 44 dB."""
ROUTES = ("lower", "transform_and_lower", "to_edge")


class Function(torch.nn.Module):
    """A module of a function. The modules that it uses come first among its arguments."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def quick(count, cases):
    """All but the first few are marked slow."""
    return [*cases[:count], *(pytest.param(c, marks=pytest.mark.slow) for c in cases[count:])]


def as_module(model):
    return model if isinstance(model, torch.nn.Module) else Function(model)


@torch.no_grad()
def eager(model, inputs):
    """On copies, so that the model and the inputs can be used again."""
    return tree_leaves(copy.deepcopy(as_module(model))(*copy.deepcopy(inputs)))


def export_file(
    model, inputs, precision="fp16", route="lower", calibration=None, soc=SOC, **settings
):
    model, calibration = as_module(model), calibration or [inputs]
    if route == "lower":
        return hexport.lower(model, inputs, soc, precision, calibration, **settings).buffer
    if precision != "fp16":
        model = quantize_module(copy.deepcopy(model), inputs, precision, calibration)
    exported, partitioner = (
        torch.export.export(model, inputs),
        HtpPartitioner(compile_specs(soc, **settings)),
    )
    if route == "transform_and_lower":
        return (
            to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch().buffer
        )
    return to_edge(exported).to_backend(partitioner).to_executorch().buffer


def placement(data, method="forward"):
    """How many QNN delegates the method calls, and what it runs elsewhere."""
    spec = pte.read(data)[method]
    others = [delegate.backend for delegate in spec.delegates if delegate.backend != "QnnBackend"]
    return len(spec.delegates) - len(others), spec.kernels + others


def assert_matches(actual, expected, db=LEAST_DB["fp16"]):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        found, wanted = in_reals(found), in_reals(wanted)
        if wanted.is_floating_point():
            assert sqnr(wanted, found) >= db, f"{sqnr(wanted, found):.1f} dB\n{found}\n{wanted}"
        else:
            assert torch.equal(found, wanted), f"\n{found}\n{wanted}"


def check(
    model, inputs, precision="fp16", route="lower", db=None, delegates=1, on_cpu=(), **settings
):
    """Lower, then hold both runtimes to PyTorch's values and the file to its placement.

    `on_cpu` lists parts of the names of what may run there; None allows anything.
    """
    data = export_file(model, inputs, precision, route, **settings)
    count, elsewhere = placement(data)
    assert delegates is None or count == delegates, elsewhere
    if on_cpu is not None:
        assert not [name for name in elsewhere if not any(allowed in name for allowed in on_cpu)]
    expected, theirs = eager(model, inputs), stock.run(data, copy.deepcopy(inputs))
    theirs = theirs[len(theirs) - len(expected) :]
    assert_matches(theirs, expected, db or LEAST_DB[precision])
    with hexport.load(data) as loaded:
        ours = tree_leaves(loaded(*copy.deepcopy(inputs)))
    # The two runtimes have different CPU kernels, but the same emulator.
    assert_matches(ours, theirs, 50 if elsewhere else float("inf"))
    return data


def own_ranges(inputs):
    """Declares that the inputs go no further than these do."""
    return [
        (min(x.min().item(), 0), max(x.max().item(), 0))
        if x.numel() and x.dtype not in (torch.bool, torch.complex64) and x.isfinite().all()
        else None
        for x in inputs
    ]


def compiled_plan(model, inputs, precision="fp16", soc=SOC, **settings):
    """All of `lower` but writing the file, which takes most of a small model's time."""
    asked, options = split_settings(settings)
    job = Job(as_module(model), inputs, Request(precision, [inputs], min_sqnr=None, **asked))
    target = Options.create(soc, **options)
    job.prepare([target])
    job.compile(target)
    return job.plans["forward"]


def run_plan(plan, inputs):
    return plan.execution.run(inputs, lambda part, x: run_finished(part.finished, plan.options, x))


def qnn_ops(plan):
    return [node.op.name for part in plan.partitions for node in part.finished.nodes]


def check_later(model, example, *later, db=40, **settings):
    """Lowered on the example, the file is right on each of the later inputs, called in turn."""
    model, reference = as_module(model), copy.deepcopy(as_module(model))
    if settings.get("precision", "fp16") != "fp16":
        settings.setdefault("calibration", [example])
    lowered = hexport.lower(model, example, **{"soc": SOC} | settings)
    calls = [example, *later]
    answers = stock.run_calls(lowered.buffer, [("forward", inputs) for inputs in calls])
    for inputs, found in zip(calls, answers, strict=True):
        with torch.no_grad():
            expected = tree_leaves(reference(*inputs))
        assert_matches(found[len(found) - len(expected) :], expected, db)
    return lowered


def cpu_operators(lowered):
    return {fallback.operator.split(".")[1] for fallback in lowered.report.fallbacks}
