"""Every lowering against eager PyTorch. CI takes a few samples of each, and `--all` takes many."""

import pytest
import torch
from op_samples import samples_of
from support import compiled_plan, own_ranges, run_plan
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from hexport.backend.frontend import ops  # noqa: F401
from hexport.backend.frontend.registry import LOWERINGS, aten

# The quantize and dequantize nodes have no values of their own: see test_quantizer.py.
TARGETS = [target for target in LOWERINGS if target.namespace in ("aten", "dim_order_ops")]

REFUSALS = (
    "it is random",
    "training mode",
    "bitwise operators for bool only",
    "no integer power",
    "whole quotient of real numbers",
    "no exact integer",
    "ranks integers in fp16",
    "a delegate cannot take or give the shape",
    "a mask that picks elements",
    "only known at run time",
    "samples only images",
    "norm of negative order",
    "only a positive real number",
    "needs its integers exact",
    "only passes data between CPU operators",
    "the example",
    "cannot tell infinity",
    "integers that nothing bounds",
    "differ by less than fp16 can tell",
    "Qualcomm's",
)
"""What a sample may be left on the CPU for. Each operator must still have some on the NPU."""
ONLY_FIRST_RESULT = {
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
}
INDICES_MAY_TIE = {aten.topk.default, aten.sort.default}


def one_function(target, samples):
    """A function of all the samples' tensors, which calls the operator on each sample."""
    leaves, structure = tree_flatten(samples)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        filled = dict(zip(places, tensors, strict=True))
        calls = tree_unflatten([filled.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        results = [target(*args, **kwargs) for args, kwargs in calls]
        return [result[0] if target in ONLY_FIRST_RESULT else result for result in results]

    return function, [leaves[index].clone() for index in places]


def check_operator(target, most):
    samples = samples_of(target, most)
    if target == aten.scaled_dot_product_attention.default:  # Dropout is random.
        samples = [(args, kwargs) for args, kwargs in samples if not any(args[4:5])]
    assert samples, "add a sample to op_samples.py"
    function, inputs = one_function(target, samples)
    plan = compiled_plan(function, tuple(inputs), input_ranges=own_ranges(inputs))
    for fallback in plan.fallbacks:
        assert any(reason in fallback.reason for reason in REFUSALS), str(fallback)
    if not plan.partitions and len(samples) == most < 16:
        check_operator(target, 16)
        return
    does_nothing = all("only passes data" in fallback.reason for fallback in plan.fallbacks)
    assert plan.partitions or does_nothing, [str(fallback) for fallback in plan.fallbacks]
    actual = iter(run_plan(plan, inputs))
    for sample, results in zip(samples, function(*[x.clone() for x in inputs]), strict=True):
        for expected, found in zip(tree_leaves(results), actual, strict=False):
            if expected.is_complex():
                expected, found = map(torch.view_as_real, (expected, found))
            if target in INDICES_MAY_TIE and expected is results[1]:
                source, dim = (
                    sample[0][0],
                    (*sample[0], -1, -1)[2 if target == aten.topk.default else 1],
                )
                expected, found = (source.gather(dim, index) for index in (expected, found))
            # Sums lose their small terms, so the error is held to the largest value involved.
            reals = [
                x
                for x in (expected, *tree_leaves(sample))
                if torch.is_tensor(x) and x.is_floating_point() and x.numel()
            ]
            peak = (
                max((x.abs().max().item() for x in reals), default=0)
                if expected.is_floating_point()
                else 0
            )
            torch.testing.assert_close(
                found,
                expected,
                rtol=5e-3 if peak else 0,
                atol=2e-3 * peak,
                msg=lambda text, sample=sample: f"{text}\n{sample}"[:1500],
            )


@pytest.mark.xdist_group("opinfo")
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_few_samples(target):
    check_operator(target, 4)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_many_samples(target):
    check_operator(target, 40)


def test_there_are_twice_as_many_as_the_incumbent_has():
    assert sum(target.namespace == "aten" for target in LOWERINGS) >= 270
