"""The operators of which some `OpInfo` samples run on the CPU, by the reason that is given."""

_CONVOLUTIONS = (
    "convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding "
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input"
)
_WHOLE_QUOTIENTS = "div.Tensor_mode floor_divide remainder.Tensor fmod.Tensor"

EXPECTED = {
    # HTP lacks the kernel.
    "HTP cannot tell infinity": "isnan isinf",
    "HTP has bitwise operators for bool only": "bitwise_and.Tensor __and__.Tensor "
    "bitwise_or.Tensor __or__.Tensor bitwise_xor.Tensor __xor__.Tensor",
    "HTP has no exact integer convolution": _CONVOLUTIONS,
    "HTP has no exact integer pooling": "avg_pool1d avg_pool2d avg_pool3d",
    "HTP has no integer power": "pow.Tensor_Tensor",
    "HTP ranks integers in fp16": "topk sort",
    "HTP samples only images": "grid_sampler grid_sampler_2d",
    "a norm of negative order": "linalg_vector_norm",
    "in training mode": "batch_norm instance_norm",
    # It has only fixed shapes, and none that is empty.
    "HTP has no empty tensors": "split_with_sizes split_with_sizes_copy",
    "HTP needs a mask that picks elements to be constant": "index_put _unsafe_index_put",
    "a delegate cannot take or give the shape": "cat concat concatenate addmm",
    "only known at run time": "index.Tensor",
    # fp16 would be wrong on the sample, or on one like it.
    "a whole quotient of real numbers": f"{_WHOLE_QUOTIENTS} remainder.Scalar fmod.Scalar",
    "it needs its integers exact": f"{_WHOLE_QUOTIENTS} tan baddbmm addmv",
    "integers that nothing bounds": "tan atan2 arctan2 acos arccos asinh arcsinh acosh arccosh "
    "logsumexp",
    "the best often differ by less than fp16 can tell": "sort",
    "past fp16's 65504 or not finite": "atanh arctanh erfinv special_erfinv",
    "too small for fp16": "softplus prod.dim_int",
    # `x | True` is a constant, which leaves the NPU nothing to do.
    "it only passes data": "bitwise_or.Scalar",
    # Faults of QNN, with no way round them.
    "its ElementWiseMultiply gives wrong values": "silu",
    "compiler failed on its Concat": "_upsample_nearest_exact3d.vec",
    "compiler failed on its Conv3d": "convolution conv_transpose3d.input",
}


def reasons_for(target):
    name = str(target).removeprefix("aten.").removesuffix(".default")
    return {reason for reason, operators in EXPECTED.items() if name in operators.split()}
