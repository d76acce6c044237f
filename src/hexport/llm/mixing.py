"""`precision="auto"` for a language model: as many 4-bit layers as its perplexity can bear.

A token's cycles follow the bytes that it reads. So the cache is tried in 8 bits first, and then the
layers go to 4 bits in the order of the error that each adds for the weights that it has.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from hexport.llm.passages import Passage
from hexport.llm.perplexity import Scorer
from hexport.quantizer import sensitivity
from hexport.quantizer.auto import with_most_of
from hexport.quantizer.calibration import Calibration
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.schemes import FP16, SCHEMES, is_supported

_WHOLE_MODEL = "16a8w_kv8", "16a8w", "fp16"
_FOUR_BITS = "16a4w", "16a4w_block"
"""Blocks are the more accurate, and save memory but hardly any cycles, so they come second."""


def search(
    teacher: Calibration, fixed: Recipe, score: Scorer, text: Sequence[Passage], most: float | None
) -> Recipe:
    """`fixed` holds the user's own overrides, which stay as they are."""

    def passes(recipe: Recipe) -> bool:
        return score(text, teacher.encoded(recipe)).expected_ratio <= (most or math.inf)

    soc = score.plan.options.target
    ladder = (replace(fixed, precision=n) for n in _WHOLE_MODEL if is_supported(SCHEMES[n], soc))
    for best in ladder:
        if best.precision == FP16.name or passes(best):
            break
    if best.precision == FP16.name:
        return best
    ranked = sensitivity.by_harm(teacher, replace(fixed, precision="16a4w"))
    units = [unit for unit in ranked if unit not in fixed.overrides]
    for narrow in (name for name in _FOUR_BITS if is_supported(SCHEMES[name], soc)):
        left = [unit for unit in units if unit not in best.overrides]
        best = with_most_of(best, dict.fromkeys(left, narrow), passes)
    return best
