"""The command line where Qualcomm's libraries cannot load. Linux is dressed as the other host."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import SOC
from torch import nn
from torch import randn as r

import hexport

STORED = Path(__file__).parents[1] / "backend/formats/stored/0.1.0"
ELSEWHERE = """
import json, os, platform, select, sys
import cffi, torch
system, commands = sys.argv[1], json.loads(sys.argv[2])
platform.system = lambda: system
cffi.FFI.dlopen = None
if system == "Windows":
    sys.modules["fcntl"] = None
    del os.register_at_fork, select.poll
from hexport.cli import main
for command in commands:
    print(main([*command, "--json"]), end="\\0")
"""


def run_on(system, *commands):
    listed = json.dumps([list(map(str, command)) for command in commands])
    done = subprocess.run(
        [sys.executable, "-c", ELSEWHERE, system, listed],
        capture_output=True,
        text=True,
        check=False,
    )
    answers = [each.rpartition("\n") for each in done.stdout.split("\0")[:-1]]
    assert len(answers) == len(commands), done.stderr
    return [(int(status), json.loads(said)) for said, _, status in answers]


@pytest.mark.parametrize(("system", "way"), [("Windows", "WSL 2"), ("Darwin", "Linux container")])
def test_a_host_without_qnn(system, way, plug, sdk, runner, tmp_path):
    x = r(4, 16)
    lowered = hexport.lower(nn.Linear(16, 4), x, SOC, "8a8w", [x], integer_io=True)
    lowered.save(model := tmp_path / "model.pte")
    lowered.bundle().save(bundle := tmp_path / "bundle.zip")
    old_soc = next(iter(hexport.inspect(STORED / "bundle.zip")["contexts"].values()))["soc"]
    device = ["--device", plug().serial, "--sdk", sdk]
    old_device = ["--device", plug(soc=old_soc).serial, "--sdk", sdk]
    new, old, extracted, replayed, old_replayed, doctor, refused, *lowering = run_on(
        system,
        ["inspect", model],
        ["inspect", STORED / "state.pte"],
        ["extract", model, "-o", tmp_path / "contexts"],
        ["run", bundle, *device],
        ["run", STORED / "bundle.zip", *old_device, "--runner", runner],
        ["doctor", *device],
        ["run", STORED / "bundle.zip", *old_device],
        ["lower", "Linear"],
        ["run", model],
    )
    assert new == (0, json.loads(json.dumps(hexport.inspect(model))))
    for context in old[1]["contexts"].values():
        assert context["htp"] >= 73 and context["bytes"] and not context["graphs"]
    assert old[1]["methods"] == hexport.inspect(STORED / "state.pte")["methods"]
    assert extracted[0] == 0 and hexport.inspect(extracted[1][0])["kind"] == "context binary"
    assert replayed == (0, {"sqnr": hexport.Bundle.load(bundle).replay()})
    assert old_replayed[0] == doctor[0] == 0
    assert refused[0] == 4 and "--runner" in refused[1]["error"]
    for status, said in lowering:
        assert status == 3 and way in said["error"] and said["error"].count(". ") == 0
