"""Schemes, annotation, calibration and mixed precision."""

from hexport.quantizer.pt2e import HtpQuantizer
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.schemes import SCHEMES

__all__ = ["SCHEMES", "HtpQuantizer", "Recipe"]
