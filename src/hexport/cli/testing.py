"""`hexport test`. pytest does the running, and pytest-xdist shares it among devices."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from xml.etree import ElementTree

from hexport.backend.errors import HexportError, InvalidInputError
from hexport.backend.formats import files
from hexport.backend.host import require_linux
from hexport.backend.progress import on_terminal
from hexport.cli.outcome import Outcome
from hexport.runtime import adb
from hexport.runtime.sdk import Sdk

_PYTEST = (
    "-m pytest --pyargs hexport.cli.suite -q --tb=no --noconftest -p no:cacheprovider -W ignore "
    "-o junit_family=legacy"
).split()


def _cases(arguments: Namespace) -> list[tuple[str, str]]:
    paths = [Path(target) for target in arguments.targets if Path(target).exists()]
    names = [target for target in arguments.targets if not Path(target).exists()]
    bundles = [f for p in paths for f in (sorted(p.glob("*.zip")) if p.is_dir() else [p])]
    if names or not paths:
        require_linux()
        zoo = importlib.import_module("hexport.test_models.zoo")
        names = [
            n if n.startswith("hf:") else zoo.find(n).module.__name__ for n in names or zoo.ZOO
        ]
    cases = [(str(path), "bundle") for path in bundles]
    cases += [(name, precision) for name in names for precision in arguments.precision]
    if not cases:
        raise InvalidInputError(f"There are no .zip bundles in {', '.join(arguments.targets)}.")
    return cases


def _devices(arguments: Namespace) -> list[str]:
    if arguments.device is None:
        return []
    serials = [adb.Adb(name).serial for name in arguments.device or list(adb.attached()) or [None]]
    Sdk.find(arguments.sdk)
    return serials


def test(arguments: Namespace) -> Outcome:
    devices = _devices(arguments)
    settings = {name: getattr(arguments, name) for name in ("sdk", "runner", "soc")}
    given = {name: getattr(arguments, name) for name in ("calibration", "length", "image_size")}
    settings["data"] = [f"--{name.replace('_', '-')}={x}" for name, x in given.items() if x]
    with tempfile.TemporaryDirectory(prefix="hexport-") as folder:
        report, asked = Path(folder, "junit.xml"), Path(folder, "settings.json")
        asked.write_text(json.dumps(settings | {"devices": devices, "cases": _cases(arguments)}))
        command = [sys.executable, *_PYTEST, "-c", os.devnull, "--rootdir", folder]
        command += ["--junitxml", str(report), "-n", str(len(devices) if len(devices) > 1 else 0)]
        shown = sys.stderr if on_terminal() else subprocess.PIPE
        environment = os.environ | {"HEXPORT_TEST_SETTINGS": str(asked)}
        done = subprocess.run(
            command, env=environment, stdout=shown, stderr=subprocess.STDOUT, text=True, check=False
        )
        if done.returncode > 1 or not report.exists():
            raise HexportError(f"pytest could not run the tests.\n{done.stdout or ''}")
        xml = report.read_bytes()
    if arguments.junit:
        files.write(arguments.junit, xml)
    cases = list(ElementTree.fromstring(xml).iter("testcase"))
    failures = {
        case.attrib["name"].removeprefix("test_model"): fault.attrib["message"]
        for case in cases
        for fault in (*case.iter("failure"), *case.iter("error"))
    }
    counts = {"passed": len(cases) - len(failures), "failed": len(failures)}
    lines = [f"FAILED {name} {why}" for name, why in failures.items()]
    lines.append("{passed} passed, {failed} failed".format(**counts))
    return Outcome("\n".join(lines), counts | {"failures": failures}, not failures)
