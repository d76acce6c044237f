"""Lowers the incumbent's hand-written Llama at SmolLM2's sizes, with its recipe for that model.

    python scripts/incumbent_llama.py LAYERS CONTEXT TOKENS [FILE]

llm_benchmark.py runs this behind the meter. The weights are random, so only the cycles count.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from executorch.backends.qualcomm import _passes as passes
from executorch.backends.qualcomm._passes.build_quant_io import BuildQuantIo
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import constants, utils
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

CHIP, PACKAGE = QcomChipset.QCS9100, "executorch.examples.qualcomm.oss_scripts.llama"
SIZES = {"dim": 576, "hidden_dim": 1536, "n_heads": 9, "n_kv_heads": 3, "vocab_size": 49152}


def from_its_examples(module: str) -> Any:
    """The package is entered without being run, since it imports much that is not installed."""
    spec = importlib.util.find_spec(PACKAGE)
    assert spec
    sys.modules.setdefault(PACKAGE, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{PACKAGE}.{module}")


def llama(layers: int, context: int, tokens: int) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    lengths = {"max_seq_len": context, "max_context_len": context, "max_batch_size": 1}
    settings = ModelArgs(n_layers=layers, use_kv_cache=True, use_hf_rope=False, **SIZES, **lengths)
    settings.kv_io_bit_width = 16
    model = from_its_examples("model.static_llama").LlamaModel(settings, ar_len=tokens)
    for block in model.layers:
        block.attention.prepare_attention_conv()
        block.feed_forward.prepare_feedforward_conv()
    ids, masks, positions, *caches = model.get_example_inputs()
    past = [torch.randn_like(x) for cache in caches for x in cache]
    return utils.convert_linear_to_conv2d(model).eval(), (ids, *masks, positions, *past)


def type_held_by_the_runner(node: torch.fx.Node) -> torch.dtype | None:
    is_input = node.op == "placeholder" and any(word in node.name for word in ("args_", "mask"))
    is_output = "output" in {user.op for user in node.users}
    return torch.uint16 if (is_input or is_output) and node.meta["val"].dim() > 2 else None


@torch.no_grad()
def main() -> None:
    model, inputs = llama(*map(int, sys.argv[1:4]))
    quantizer = QnnQuantizer(soc_model=CHIP)
    quantizer.set_recipe(from_its_examples("static_llm_quant_recipe").Smollm2QuantRecipe().recipe)
    observed = prepare_pt2e(torch.export.export(model, inputs, strict=True).module(), quantizer)
    observed(*inputs)
    manager = get_qnn_pass_manager_cls()
    steps = manager.get_capture_program_passes()
    tagging = steps[passes.TagQuantIO]
    tagging[constants.QCOM_PASS_ACTIVATE_KEY] = True
    defaults = tagging[constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]
    defaults["get_quant_io_dtype_fn"] = type_held_by_the_runner
    on_integers = utils.generate_htp_compiler_spec(use_fp16=False)
    specs = utils.generate_qnn_executorch_compiler_spec(CHIP, on_integers, use_mha2sha=True)
    order = manager.get_passes_dependency_for_capture_program()
    edge = utils.to_edge_transform_and_lower_to_qnn(
        convert_pt2e(observed), inputs, specs, passes_job=steps, dep_table=order
    )
    for path in sys.argv[4:]:
        ends = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
        config = ExecutorchBackendConfig(memory_planning_pass=ends, passes=[BuildQuantIo()])
        Path(path).write_bytes(edge.to_executorch(config).buffer)


if __name__ == "__main__":
    main()
