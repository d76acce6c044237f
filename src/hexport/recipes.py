"""hexport's recipes for `executorch.export`. Importing this module registers them."""

from collections.abc import Sequence
from typing import Any

from executorch.export import (
    BackendRecipeProvider,
    ExportRecipe,
    LoweringRecipe,
    QuantizationRecipe,
    RecipeType,
    recipe_registry,
)

from hexport.backend.formats.specs import compile_specs
from hexport.backend.socs import DEFAULT_SOC, Soc, find_soc
from hexport.partitioner.htp import HtpPartitioner
from hexport.quantizer.pt2e import HtpQuantizer
from hexport.quantizer.replay import replayable
from hexport.quantizer.schemes import FP16, SCHEMES, require_support

_BACKEND = "hexport"


class HtpRecipeType(RecipeType):
    """A for the bits of the activations, and W for those of the weights."""

    FP16 = "hexport_fp16"
    FP16_W8 = "hexport_fp16a8w"
    A16_W16 = "hexport_16a16w"
    A16_W8 = "hexport_16a8w"
    A16_W8_KV8 = "hexport_16a8w_kv8"
    A16_W4 = "hexport_16a4w"
    A16_W4_KV8 = "hexport_16a4w_kv8"
    A16_W4_BLOCK = "hexport_16a4w_block"
    A8_W8 = "hexport_8a8w"
    A8_W4 = "hexport_8a4w"

    @classmethod
    def get_backend_name(cls) -> str:
        return _BACKEND


class HtpRecipeProvider(BackendRecipeProvider):
    @property
    def backend_name(self) -> str:
        return _BACKEND

    def get_supported_recipes(self) -> Sequence[RecipeType]:
        return list(HtpRecipeType.__members__.values())

    def create_recipe(
        self,
        recipe_type: Any,
        soc: str | Soc = DEFAULT_SOC,
        calibration: Any = None,
        overrides: Any = None,
        keep_on_cpu: Any = (),
        input_ranges: Any = None,
        **options: Any,
    ) -> ExportRecipe | None:
        """With no `calibration`, ExecuTorch calibrates on the example inputs."""
        if not self.supports_recipe(recipe_type):
            return None
        scheme, quantization = SCHEMES[recipe_type.value.removeprefix(f"{_BACKEND}_")], None
        require_support(scheme, find_soc(soc))
        if scheme != FP16 or overrides:
            data = replayable(calibration)
            quantization = QuantizationRecipe(
                [HtpQuantizer(scheme.name, overrides, soc=soc)],
                calibration_inputs_fn=None if data is None else lambda: map(_as_arguments, data),
            )
        specs = compile_specs(soc, **options)
        lowering = LoweringRecipe([HtpPartitioner(specs, keep_on_cpu, input_ranges=input_ranges)])
        return ExportRecipe(recipe_type.value, quantization, lowering_recipe=lowering, strict=False)


def _as_arguments(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


recipe_registry.register_backend_recipe_provider(HtpRecipeProvider())
