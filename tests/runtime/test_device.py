"""The device runner, through Debian's real adb, on a stand-in device. No real device is used."""

import json
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
import torch
from standin import make_sdk
from support import SOC, Function, assert_matches, eager
from torch import nn

import hexport
from hexport.cli import main
from hexport.runtime.device import Latency
from hexport.test_models import ZOO

SPECIMEN = ZOO["Conv2dCat"]


@pytest.fixture(scope="module")
def lowered():
    return hexport.lower(SPECIMEN.build(), SPECIMEN.inputs(), SOC)


@pytest.mark.parametrize("with_runner", [True, False], ids=["qnn_executor_runner", "qnn-net-run"])
def test_runs_times_and_pushes_only_what_changed(plug, sdk, runner, lowered, with_runner):
    standin = plug()
    device = hexport.Device(sdk=sdk, runner=runner if with_runner else None)
    assert (device.serial, device.soc.name) == (standin.serial, SOC)
    first = device.run(lowered.buffer, SPECIMEN.inputs(), iterations=11)
    assert_matches(first.outputs, eager(SPECIMEN.build(), SPECIMEN.inputs()))
    assert first.latency == Latency(warm_up=50, median=6, p90=10)
    assert "libQnnHtpV73Skel.so" in first.pushed
    second = device.run(lowered.buffer, SPECIMEN.inputs(1))
    assert_matches(second.outputs, eager(SPECIMEN.build(), SPECIMEN.inputs(1)))
    assert second.pushed == []
    other = hexport.lower(nn.ReLU(), (torch.randn(3),), SOC)
    assert len(device.run(other.buffer, [np.ones(3, "float32")]).pushed) == 1
    assert not any((standin.root / "data/local/tmp/hexport/runs").iterdir())


def test_net_run_takes_an_index_cast_but_no_other_cpu_work(plug, sdk):
    plug()
    device, table, ids = (
        hexport.Device(sdk=sdk),
        nn.Embedding(2**15, 32),
        (torch.tensor([[5, 30000]]),),
    )
    assert_matches(
        device.run(hexport.lower(table, ids, SOC).buffer, ids).outputs, eager(table, ids)
    )
    mixed = hexport.lower(Function(lambda x: x.relu() + torch.rand(3)), (torch.ones(3),), SOC)
    with pytest.raises(hexport.DeviceError, match="wholly one delegate"):
        device.run(mixed.buffer, [torch.ones(3)])


def test_refuses_another_htp_or_a_newer_qnn(plug, sdk, lowered, tmp_path):
    newer, same = plug(soc="SM8650"), plug()
    with pytest.raises(hexport.DeviceError, match=r"built for HTP V73.*has V75.*soc=SM8650"):
        hexport.Device(newer.serial, sdk).run(lowered.buffer, SPECIMEN.inputs())
    with pytest.raises(hexport.DeviceError, match=r"older 2\.37"):
        hexport.Device(same.serial, make_sdk(tmp_path / "old", "2.37.0")).run(
            lowered.buffer, SPECIMEN.inputs()
        )
    with pytest.raises(hexport.InvalidInputError, match="Expected 2 inputs"):
        hexport.Device(same.serial, sdk).run(lowered.buffer, SPECIMEN.inputs()[:1])


def test_says_which_device_is_wrong(plug, sdk):
    with pytest.raises(hexport.DeviceError, match="No device is attached"):
        hexport.Device(sdk=sdk)
    locked = plug(authorized=False)
    with pytest.raises(hexport.DeviceError, match=r"unauthorized.*accept the prompt"):
        hexport.Device(sdk=sdk)
    odd = plug(soc="MT6989")
    with pytest.raises(hexport.DeviceError, match=f"Several devices.*{locked.serial}"):
        hexport.Device(sdk=sdk)
    with pytest.raises(hexport.DeviceError, match="No device is called nope"):
        hexport.Device("nope", sdk)
    with pytest.raises(hexport.DeviceError, match=r"MT6989.*--soc"):
        hexport.Device(odd.serial, sdk)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("silent", "exited 0, but wrote no"),
        ("crash", "status 139"),
        ("hang", "did not finish in 2 s"),
        ("short", "has 3 bytes"),
        ("full", "disk is full"),
        ("unplug", "unplugged|adb failed"),
    ],
)
def test_a_fault_is_a_clear_error_and_never_old_outputs(plug, sdk, runner, lowered, fault, message):
    standin = plug()
    device = hexport.Device(sdk=sdk, runner=runner)
    device.run(lowered.buffer, SPECIMEN.inputs(), iterations=0)
    standin.fault = fault
    with pytest.raises(hexport.DeviceError, match=message):
        device.run(
            lowered.buffer, SPECIMEN.inputs(), iterations=0, timeout=2 if fault == "hang" else 60
        )


def test_a_run_that_times_out_leaves_no_process(plug, sdk, lowered):
    standin = plug()
    standin.fault = "hang"
    with pytest.raises(hexport.DeviceError, match="was stopped"):
        hexport.Device(sdk=sdk).run(lowered.buffer, SPECIMEN.inputs(), timeout=2)
    assert standin.processes and not any(map(psutil.pid_exists, standin.processes))


def test_two_runs_share_a_device(plug, sdk, runner, lowered):
    plug()

    def run(inputs):
        return hexport.Device(sdk=sdk, runner=runner).run(lowered.buffer, inputs, iterations=0)

    model, calls = SPECIMEN.build(), [SPECIMEN.inputs(seed) for seed in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for inputs, result in zip(calls, pool.map(run, calls), strict=True):
            assert_matches(result.outputs, eager(model, inputs))


def test_the_run_command_with_awkward_names(
    plug, sdk, runner, lowered, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    standin, model = plug(), tmp_path / 'it\'s a "model"; touch pwned.pte'
    lowered.save(model)
    renamed = runner.parent / "a $(touch pwned) b" / runner.name
    renamed.parent.mkdir()
    runner.rename(renamed)
    assert (
        main(["run", str(model), "--device", "--sdk", str(sdk), "--runner", str(renamed), "--json"])
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["sqnr"], result["latency_ms"]["median"]) == ("inf", 5.5)
    assert standin.serial in result["on"]
    assert not list(tmp_path.rglob("pwned*"))


def test_doctor_finds_each_fault(plug, sdk, capsys):
    standin, command = plug(), ["doctor", "--device", "--sdk", str(sdk)]
    assert main(command) == 0
    (sdk / "lib/hexagon-v73/unsigned/libQnnHtpV73Skel.so").unlink()
    (sdk / "sdk.yaml").write_text("version: 2.37.0")
    (standin.root / "vendor/lib64/libcdsprpc.so").unlink()
    capsys.readouterr()
    assert main([*command, "--json"]) == 1
    failed = {f["check"]: f["detail"] for f in json.loads(capsys.readouterr().out) if not f["ok"]}
    assert failed.keys() == {"FastRPC library", "SDK", "stub and skel"}
    assert "Get a newer SDK" in failed["SDK"]


@pytest.mark.slow
def test_the_whole_zoo_over_two_devices(plug, sdk, runner, lowered, tmp_path):
    standins, junit = [plug(), plug(soc="SM8650")], tmp_path / "junit.xml"
    assert (
        main(
            ["test", "--device", "--sdk", str(sdk), "--runner", str(runner), "--junit", str(junit)]
        )
        == 0
    )
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == (str(len(ZOO)), "0")
    assert all(standin.runs for standin in standins)
    assert sum(standin.runs for standin in standins) == len(ZOO)


def test_a_bundle_replays_on_a_device(plug, sdk, lowered):
    plug()
    bundle = lowered.bundle([SPECIMEN.inputs(seed) for seed in range(2)])
    assert bundle.replay(hexport.Device(sdk=sdk)) == bundle.replay()
