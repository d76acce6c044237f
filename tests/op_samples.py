"""Calls to every operator that has a lowering: from PyTorch's OpInfo samples where it has them."""

import contextlib
import functools
import itertools
from collections import defaultdict
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hexport.backend.frontend.registry import LOWERINGS, aten

_SAMPLES = {torch.float32: 40, torch.int64: 6, torch.bool: 3}


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if target == aten.scaled_dot_product_attention.default:
            # OpInfo's inputs give scores in the hundreds, which fp16 holds only to 0.1.
            args = (args[0] / 8, *args[1:])
        if target in LOWERINGS and "dropout" not in str(target):
            self.calls[target].append(_in_fp16((args, kwargs)))
        if target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return target.decompose(*args, **kwargs)
        return target(*args, **kwargs)


def _in_fp16(call):
    """Inputs that fp16 holds exactly, so that a comparison or a floor has one right answer."""

    def rounded(x):
        return (x.half().float() if x.dtype == torch.float32 else x.clone()).contiguous()

    return tree_map_only(torch.Tensor, rounded, call)


def _stem(name):
    return name.split(".")[-1].strip("_").removesuffix("_copy")


@functools.cache
def _recorded():
    from torch.testing._internal.common_methods_invocations import op_db

    stems = {_stem(target.overloadpacket.__name__) for target in LOWERINGS}
    stems |= {
        "interpolate",
        "grid_sample",
        "logsigmoid",
        "getitem",
        "T",
        "vector_norm",
        "native_batch_norm_legit",
    }
    calls = defaultdict(list)
    for info in (info for info in op_db if _stem(info.name) in stems):
        for dtype, count in _SAMPLES.items():
            if not info.supports_dtype(dtype, "cpu"):
                continue
            with mock.patch("inspect.stack", list):  # OpInfo would take minutes to find its test.
                samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 400))
            for sample in samples[:: -(-len(samples) // count) or 1]:
                with torch.inference_mode(), _Recorder(calls), contextlib.suppress(RuntimeError):
                    info.op(sample.input, *sample.args, **sample.kwargs)
    return calls


def _written():
    """For operators that no OpInfo reaches, or reaches only outside their domain."""
    r, calls = torch.randn, defaultdict(list)
    image, norm = r(2, 3, 6, 7), (r(3), r(3), r(3), torch.rand(3) + 0.5)

    def add(target, *args, **kwargs):
        calls[getattr(target, "default", target)].append(_in_fp16((args, kwargs)))

    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
        add(getattr(aten, name), image, 0.5, False)
    for corners in (True, False):
        add(aten.affine_grid_generator, r(2, 2, 3), [2, 1, 5, 4], corners)
        add(aten.affine_grid_generator, r(1, 3, 4), [1, 1, 2, 5, 4], corners)
        for target in (
            aten._upsample_bilinear2d_aa,
            aten._upsample_bicubic2d_aa,
            aten.upsample_bilinear2d,
        ):
            add(target.vec, image, [4, 11], corners, None)
            add(target.vec, image, None, corners, [1.7, 0.6])
    add(aten.upsample_nearest2d.vec, image, None, [1.5, 2.3])
    add(aten.upsample_nearest2d.vec, image, None, [2.0, 3.0])
    add(aten._native_batch_norm_legit_no_training, image, *norm, 0.1, 1e-5)
    add(aten._native_batch_norm_legit.no_stats, image, *norm[:2], True, 0.1, 1e-5)
    add(aten.batch_norm, image, *norm, False, 0.1, 1e-5, False)
    add(aten.col2im, r(2, 12, 20), [5, 6], [2, 2], [1, 1], [0, 0], [1, 1])
    add(aten.col2im, r(1, 9, 9), [5, 6], [3, 3], [1, 1], [1, 1], [2, 2])
    add(aten.copy.default, image, r(7))
    add(aten.fill.Tensor, image, r(()))
    add(aten.movedim.int, image, 1, -1)
    add(aten.max_pool1d, r(2, 3, 9), [3], [2], [1], [1], True)
    add(aten.max_pool3d, r(1, 2, 5, 6, 7), [2, 3, 2], [2, 2, 1], [1, 1, 0], [1, 1, 1], True)
    add(aten.max_pool3d, r(2, 4, 4, 6), [2, 2, 2])
    add(aten.instance_norm, image, *norm[:2], None, None, True, 0.1, 1e-5, False)
    add(aten.instance_norm, image, *norm, False, 0.1, 1e-5, False)
    add(aten._safe_softmax, image, -1)
    add(aten.lift_fresh_copy, image)
    add(aten.sort.default, image, -1, True)
    for suffix in ("", "_copy"):
        add(getattr(aten, f"view_as_complex{suffix}"), r(3, 5, 2))
        add(getattr(aten, f"view_as_real{suffix}"), r(3, 5, dtype=torch.complex64))
    add(aten.detach.default, image)
    add(aten.type_as, image > 0, image)
    add(aten.to.other, image, image > 0)
    add(aten.to.dtype, image, torch.int32)
    add(aten.to.device, image, torch.device("cpu"), torch.int64)
    add(aten.to.dtype_layout, image > 0, dtype=torch.int32)
    add(
        torch.ops.dim_order_ops._to_dim_order_copy, image, dtype=torch.int32, dim_order=[0, 1, 2, 3]
    )
    add(torch.ops.dim_order_ops._clone_dim_order, image, dim_order=[0, 1, 2, 3])
    add(aten.where.ScalarSelf, image > 0, 2.0, image)
    add(aten.where.ScalarOther, image > 0, image, 2.0)
    add(aten.where.Scalar, image > 0, 1.0, -3.0)
    add(aten.pow.Scalar, 2.5, image)
    add(aten.pow.Tensor_Tensor, image.abs() + 0.5, image)
    add(aten.as_strided_copy, image, [3, 4], [7, 2], 1)
    add(aten.repeat_interleave.self_int, image, 2, 1)
    add(aten.index.Tensor, image, [None, torch.tensor([-1, 0]), None, torch.tensor([[1], [-7]])])
    add(aten.index_put.default, image, [None, None, torch.tensor([-1, 2])], r(2, 7))
    add(aten.index_put.default, image, [image > 0], r(()))
    add(aten.var.dim, image, [1, 3], False, True)
    for name in (
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "remainder",
        "fmod",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ):
        for x, number in ((image * 4, 1.5), (torch.arange(-9, 9), 4), (torch.arange(-9, 9), -4)):
            add(getattr(aten, name).Scalar, x, number)
    for mode in ("floor", "trunc"):
        add(aten.div.Scalar_mode, torch.arange(-9, 9), 3, rounding_mode=mode)
    for name in ("and", "or", "xor"):
        add(getattr(aten, f"bitwise_{name}").Scalar, image > 0, True)
    for target in (aten.clamp_min, aten.clamp_max):
        add(target.default, image, 0.25)
    add(aten.clamp.default, image, -0.5, 0.25)
    add(aten.clamp.default, torch.arange(-9, 9), -2, 4000)
    return calls


def _is_usable(target, args, kwargs):
    """Whether fp16 can hold what goes in and what comes out."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    plain = (torch.float32, torch.complex64, torch.int64, torch.int32, torch.bool)
    try:
        target._schema.arguments[len(args) - 1]
        results = tree_leaves(target(*_in_fp16(args), **kwargs))
    except Exception:
        return False
    if not any(x.numel() for x in tensors) or not results or not results[0].numel():
        return False
    return all(x.dtype in plain and ((x * 1.0).abs() < 3e4).all() for x in tensors + results)


def samples_of(target, most):
    """Up to `most`, spread evenly. An alias borrows those of the operator that it is short for."""
    function = LOWERINGS[target].function
    kin = [target, *(other for other in LOWERINGS if LOWERINGS[other].function is function)]
    for source in kin:
        written, recorded = (
            [call for call in calls[source] if _is_usable(target, *call)]
            for calls in (_written(), _recorded())
        )
        if written or recorded:
            return written + recorded[:: -(-len(recorded) // most) or 1]
    return []
