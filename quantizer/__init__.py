"""Schemes, annotation, calibration and mixed precision."""
