"""The tests that `hexport test` runs. It passes what to run in a JSON file."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import pytest

from hexport import Bundle, Device, lower
from hexport.backend.passes.fp16 import SCALES_AN_END
from hexport.backend.socs import DEFAULT_SOC
from hexport.cli import requesting
from hexport.cli.arguments import parser
from hexport.test_models import zoo

_FOR_ANY_RUNNER: dict[str, Any] = {"fallback": "portable"}  # The stock one has no XNNPACK.
_LEAST_DB = {"fp16": 40.0}
_LEAST_QUANTIZED_DB = 18.0

_settings: dict[str, Any] = json.loads(Path(os.environ["HEXPORT_TEST_SETTINGS"]).read_text())


@functools.cache
def _device() -> Device | None:
    """Each of xdist's workers has one device to itself."""
    if not _settings["devices"]:
        return None
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    serial = _settings["devices"][worker % len(_settings["devices"])]
    return Device(serial, _settings["sdk"], _settings["runner"], _settings["soc"])


def _replay(bundle: Bundle, record_property: Any) -> None:
    device = _device()
    record_property("device", device.serial if device else "emulator")
    record_property("sqnr", min(bundle.replay(device)))


def _of_users_data(name: str, precision: str, soc: Any) -> Bundle:
    """With a case for the example of each bucket."""
    asked = requesting.asked(
        parser().parse_args(["lower", name, "-p", precision, *_settings["data"]])
    )
    return lower(asked.source.model, soc=soc, **asked.settings | _FOR_ANY_RUNNER).bundle()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize(("name", "precision"), _settings["cases"])


def test_model(name: str, precision: str, record_property: Any) -> None:
    """`precision` is "bundle" if `name` is the path of one."""
    if precision == "bundle":
        _replay(Bundle.load(name), record_property)
        return
    soc = device.soc if (device := _device()) else _settings["soc"] or DEFAULT_SOC
    if name.startswith("hf:"):
        _replay(_of_users_data(name, precision, soc), record_property)
        return
    specimen, least = zoo.find(name), _LEAST_DB.get(precision, _LEAST_QUANTIZED_DB)
    model, inputs, calibration = specimen.build(), specimen.inputs(), specimen.calibration()
    lowered = lower(model, inputs, soc, precision, calibration, min_sqnr=least, **_FOR_ANY_RUNNER)
    assert all(f.reason == SCALES_AN_END for f in lowered.report.fallbacks), str(lowered.report)
    _replay(lowered.bundle(), record_property)
