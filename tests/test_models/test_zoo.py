"""The whole zoo, in each precision, on the stock runtime."""

import pytest
from support import LEAST_DB, check

from hexport.test_models import ZOO

STATEFUL = {"IndexPut": ("copy_", "index_put_")}  # ExecuTorch keeps the state, and writes it back.
SCALED = {("EinsumBilinear", "fp16")}  # On larger inputs, a product of three outgrows fp16.


def check_specimen(name, precision, route):
    specimen = ZOO[name]
    on_cpu = ("Xnnpack", "mul") if (name, precision) in SCALED else STATEFUL.get(name, ())
    check(
        specimen.build(),
        specimen.inputs(),
        precision,
        route,
        on_cpu=on_cpu,
        calibration=specimen.calibration(),
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [  # CI takes fp16, and the two quantized schemes in turn.
        pytest.param(name, precision, marks=[pytest.mark.slow] * (place == 1 + n % 2))
        for n, name in enumerate(ZOO)
        for place, precision in enumerate(LEAST_DB)
    ],
)
def test_through_lower(name, precision):
    check_specimen(name, precision, "lower")


ROUTE_CASES = [
    (name, precision, route)
    for name in ZOO
    for precision in LEAST_DB
    for route in ("transform_and_lower", "to_edge")
]


@pytest.mark.parametrize(
    ("name", "precision", "route"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * bool(n % 7))
        for n, case in enumerate(ROUTE_CASES)
    ],
)
def test_through_executorch(name, precision, route):
    check_specimen(name, precision, route)
