"""Every lowering against eager PyTorch. CI takes a few samples of each, and `--all` takes many."""

import pytest
import torch
from expected_fallbacks import reasons_for
from op_samples import samples_of
from support import compiled_plan, own_ranges, run_plan
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from hexport.backend.frontend import lowerings  # noqa: F401
from hexport.backend.frontend.registry import LOWERINGS, Role, aten
from hexport.backend.ir.conversion import in_reals, rounded
from hexport.quantizer import calibration

# The quantize and dequantize nodes have no values of their own: see test_quantizer.py.
TARGETS = [target for target in LOWERINGS if target.namespace in ("aten", "dim_order_ops")]
ONLY_FIRST_RESULT = {
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
}
INDICES_MAY_TIE = {aten.topk.default: 2, aten.sort.default: 1}
"""With the position of the axis among the arguments."""
TOLERANCES = {"fp16": 2e-3, "16a8w": 2e-3, "8a8w": 3e-2}
"""As shares of the largest value involved. One 8-bit step can be a 128th of that."""
WITH_8_BIT_WEIGHTS = 8e-3


def one_function(target, samples):
    """A function of all the samples' tensors, which calls the operator on each sample."""
    leaves, structure = tree_flatten(samples)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def filled(tensors):
        given = dict(zip(places, tensors, strict=True))
        return tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)

    def function(*tensors):
        results = [target(*args, **kwargs) for args, kwargs in filled(tensors)]
        return [result[0] if target in ONLY_FIRST_RESULT else result for result in results]

    return function, filled, [leaves[index].clone() for index in places]


def as_quantized(plan, inputs):
    """On the steps of their encodings, so that the NPU and PyTorch are given the same numbers."""
    given = dict(zip(plan.program.user_inputs, inputs, strict=True))
    for part in plan.partitions:
        readers = part.encoded.consumers()
        for node, end in zip(part.inputs, part.encoded.inputs, strict=True):
            encoding = readers[end] and readers[end][0].output.encoding
            if encoding and node in given and given[node].is_floating_point():
                given[node] = rounded(given[node], encoding)
    return list(given.values())


def assert_close(found, expected, calibrated, sample, tolerance):
    if not expected.is_floating_point():
        torch.testing.assert_close(found, expected, msg=lambda text: f"{text}\n{sample}"[:1500])
        return
    # Rounding an input can take the result out of what calibration saw, as it does near a pole.
    held = expected.abs() <= 1.02 * calibrated.abs().max() if expected.numel() else ...
    # Sums lose their small terms, so the error is held to the largest value involved.
    tensors = (x for x in (calibrated, *tree_leaves(sample)) if torch.is_tensor(x) and x.numel())
    peak = max((x.abs().max().item() for x in tensors if x.is_floating_point()), default=0)
    assert found.shape == expected.shape
    torch.testing.assert_close(
        *(x[held] for x in (found, expected)),
        rtol=5e-3,
        atol=tolerance * peak,
        msg=lambda text: f"{text}\n{sample}"[:1500],
    )


def check_operator(target, most, precision):
    """Gives the listed reasons that it met."""
    samples, listed = samples_of(target, most), reasons_for(target)
    if target == aten.scaled_dot_product_attention.default:  # Dropout is random.
        samples = [(args, kwargs) for args, kwargs in samples if not any(args[4:5])]
    assert samples, "add a sample to op_samples.py"
    function, filled, inputs = one_function(target, samples)
    settings = {"input_ranges": own_ranges(inputs), "integer_io": precision != "fp16"}
    plan = compiled_plan(function, tuple(inputs), precision, **settings)
    unlisted = [str(f) for f in plan.fallbacks if not any(reason in f.reason for reason in listed)]
    assert not unlisted, "add each to expected_fallbacks.py, if it is right"
    if not plan.partitions and len(samples) == most < 16:
        return check_operator(target, 16, precision)
    assert plan.partitions or all("only passes data" in f.reason for f in plan.fallbacks)
    stored = (t.encoding for part in plan.partitions for t in part.finished.tensors() if t.encoding)
    tolerance = max(
        TOLERANCES[precision], WITH_8_BIT_WEIGHTS * any(each.bits == 8 for each in stored)
    )
    given = as_quantized(plan, inputs)
    actual = iter(run_plan(plan, given))
    runs = (function(*[x.clone() for x in each]) for each in (given, inputs))
    for sample, results, calibrated in zip(filled(given), *runs, strict=True):
        for expected, seen in zip(tree_leaves(results), tree_leaves(calibrated), strict=True):
            found = next(actual)
            if target in INDICES_MAY_TIE and expected is results[1]:
                source, dim = sample[0][0], (*sample[0], -1, -1)[INDICES_MAY_TIE[target]]
                found, expected, seen = source.gather(dim, found), results[0], calibrated[0]
            assert_close(*map(in_reals, (found, expected, seen)), sample, tolerance)
    return {reason for reason in listed if any(reason in f.reason for f in plan.fallbacks)}


@pytest.fixture(autouse=True)
def _in_the_schemes_own_types(monkeypatch):
    """A model's last operators get 16 bits unless `integer_io` is set. The ends stay."""
    monkeypatch.setattr(calibration, "make_ends_integer", lambda plan: None)


def cases(precision):
    """CI quantizes each lowering that computes on integers once, through its first overload."""
    first = {LOWERINGS[target].function: target for target in reversed(TARGETS)}
    for target in TARGETS:
        lowering = LOWERINGS[target]
        is_quick = precision == "fp16" or (
            lowering.role != Role.FLOAT and first[lowering.function] == target
        )
        yield pytest.param(target, precision, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize(
    ("target", "precision"), [c for p in TOLERANCES for c in cases(p)], ids=str
)
def test_a_few_samples(target, precision):
    check_operator(target, 4, precision)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_many_samples_meet_every_listed_fallback(target):
    met = check_operator(target, 40, "fp16")
    assert not reasons_for(target) - met - check_operator(target, 4, "fp16")


def test_there_are_twice_as_many_as_the_incumbent_has():
    assert sum(target.namespace == "aten" for target in LOWERINGS) >= 270
