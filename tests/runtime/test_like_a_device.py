"""What a real device's runners and chips would refuse or get wrong, on the stand-in."""

import json

import pytest
import torch
from support import SOC, assert_matches, eager, export_file
from torch import nn
from torch import randn as r

import hexport
from hexport.cli import checkup, main
from hexport.test_models.faults import FAULTS

X = (r(4, 16),)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(16, 16), nn.Buffer(torch.ones(4, 16))

    def forward(self, x):
        return self.last.copy_(self.layer(x + self.last)) * 2


def pushed(standin):
    return list((standin.root / "data/local/tmp").rglob("*"))


def test_xnnpack_is_refused_unless_the_runner_links_it(plug, sdk, runner):
    standin, model = plug(), nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    usual, portable = (
        hexport.lower(model, X, SOC, keep_on_cpu=["2"], fallback=name).buffer
        for name in ("xnnpack", "portable")
    )
    with pytest.raises(hexport.DeviceError, match=r'XnnpackBackend.*fallback="portable"'):
        hexport.Device(sdk=sdk, runner=runner).run(usual, X)
    assert not pushed(standin)
    assert_matches(hexport.Device(sdk=sdk, runner=runner).run(portable, X).outputs, eager(model, X))
    runner.write_text(runner.read_text() + "# XnnpackBackend\n")
    assert_matches(hexport.Device(sdk=sdk, runner=runner).run(usual, X).outputs, eager(model, X))


def test_a_runner_without_its_library_is_refused(plug, sdk, runner):
    plug()
    runner.write_text(runner.read_text() + "# libqnn_executorch_backend.so\n")
    with pytest.raises(hexport.DeviceError, match=r"needs libqnn_executorch_backend\.so"):
        hexport.Device(sdk=sdk, runner=runner)


@pytest.mark.parametrize(
    ("mode", "domain", "rpc"),
    [
        ("burst", "unsigned", {"rpc_control_latency": 100, "rpc_polling_time": 9999}),
        ("power_saver", "signed", {"rpc_control_latency": 100, "rpc_polling_time": 0}),
        ("default", "unsigned", {}),
    ],
)
def test_net_run_is_told_the_files_mode_and_domain(plug, sdk, mode, domain, rpc):
    standin, model = plug(), nn.Linear(16, 4)
    lowered = hexport.lower(model, X, SOC, performance_mode=mode, protection_domain=domain)
    assert_matches(hexport.Device(sdk=sdk).run(lowered.buffer, X).outputs, eager(model, X))
    core = {"core_id": 0, "perf_profile": mode} | rpc
    assert standin.configuration == {"devices": [{"pd_session": domain, "cores": [core]}]}


def test_state_is_compared_call_by_call(plug, sdk, runner, tmp_path, capsys):
    plug()
    model, calls = Counter(), [(r(4, 16),) for _ in range(3)]
    lowered, device = hexport.lower(model, X, SOC), hexport.Device(sdk=sdk, runner=runner)
    run = device.run(lowered.buffer, calls[0], iterations=5, then=calls[1:])
    with torch.no_grad():
        assert_matches([run.outputs, *run.later], [model(*inputs) for inputs in calls])
    hexport.lower({"first": model, "next": model}, {"first": X, "next": X}, SOC).save(
        path := tmp_path / "two.pte"
    )
    where = ["--device", "--sdk", str(sdk), "--runner", str(runner)]
    assert main(["run", str(path), "--method", "next", *where]) == 0
    said = capsys.readouterr().out
    assert "4 calls in a row were compared" in said and "was not tried" in said


def test_calls_of_two_buckets_cannot_share_a_process(plug, sdk):
    plug()
    model, device = nn.Linear(16, 4), hexport.Device(sdk=sdk)
    data = hexport.lower(model, X, SOC, buckets=[r(8, 16)], padding=0).buffer
    run = device.run(data, first := (r(5, 16),), then=[second := (r(7, 16),)])
    assert_matches([run.outputs, run.later], [eager(model, first), eager(model, second)])
    with pytest.raises(hexport.DeviceError, match="only one method in a process"):
        device.run(data, X, then=[(r(8, 16),)])


def test_tensors_travel_in_the_order_that_the_file_stores_them(plug, sdk, runner):
    plug()
    inputs = (r(1, 3, 4, 5).contiguous(memory_format=torch.channels_last),)
    data = export_file(torch.nn.Identity(), inputs, route="to_edge")
    run = hexport.Device(sdk=sdk, runner=runner).run(data, inputs)
    assert_matches(run.outputs, inputs)


def test_shared_buffers_leave_the_ends_to_the_app(plug, sdk, runner):
    standin, model = plug(), nn.Linear(16, 4)
    lowered = hexport.lower(model, X, SOC, shared_buffer=True)
    described = hexport.inspect(lowered.buffer)
    assert not described["methods"]["forward"]["working_bytes"]
    for said in (lowered.report.notes, described["app"]["steps"]):
        assert "QnnExecuTorchAllocCustomMem" in " ".join(said)
    run = hexport.Device(sdk=sdk, runner=runner).run(lowered.buffer, X)
    assert_matches(run.outputs, eager(model, X))
    assert "--shared_buffer" in standin.command
    planned = export_file(model, X, route="transform_and_lower", shared_buffer=True)
    assert "does nothing" in " ".join(hexport.inspect(planned)["app"]["steps"])


def test_a_file_must_fit_the_chips_vtcm_and_types(plug, sdk):
    standin, model = plug(soc="SM7675P"), nn.Linear(16, 4)
    device = hexport.Device(sdk=sdk)
    with pytest.raises(hexport.DeviceError, match="needs 8 MB of VTCM, and SM7675 has 4"):
        device.run(hexport.lower(model, X, "SM8550").buffer, X)
    with pytest.raises(hexport.DeviceError, match="fp16, which SM7675 lacks"):
        device.run(hexport.lower(model, X, "SM8550", vtcm_mb=4).buffer, X)
    assert not pushed(standin)
    fitting = hexport.lower(model, X, "SM8635", "16a8w", [X]).buffer
    assert_matches(device.run(fitting, X).outputs, eager(model, X), 33)


def full_doctor(sdk, path, *more):
    status = main(["doctor", "--device", "--full", "--sdk", str(sdk), "-o", str(path), *more])
    report = json.loads(path.read_text())
    return status, report, {(each["name"], each["precision"]): each for each in report["results"]}


def test_the_full_doctor_writes_one_file(plug, sdk, tmp_path, monkeypatch):
    standin, every = plug(soc="SM8650"), checkup._trials
    kept = {("layers", "8a8w"), ("state", "fp16"), ("a SiLU of 10 rows, not worked round", "16a8w")}
    monkeypatch.setattr(
        checkup, "_trials", lambda soc: [t for t in every(soc) if (t.name, t.precision) in kept]
    )
    status, report, results = full_doctor(sdk, path := tmp_path / "report.json")
    assert status == 0 and [each["verdict"] for each in results.values()] == [
        "ok",
        "skipped",
        "note",
    ]
    layers, _, fault = results.values()
    assert layers["device_against_emulator_db"] == "inf" and layers["estimated_cycles"] > 0
    assert layers["latency_ms"]["median"] == 5.5 and layers["device_against_pytorch_db"] > 25
    assert fault["emulator_against_pytorch_db"] < 30
    assert report["versions"].keys() >= {"hexport", "compiler", "sdk", "ro.soc.model"}
    assert standin.serial not in path.read_text() and str(tmp_path) not in path.read_text()
    standin.fault = "wrong"
    status, _, results = full_doctor(sdk, path)
    assert status == 1 and results["layers", "8a8w"]["verdict"] == "FAIL"


@pytest.mark.slow
def test_the_whole_of_the_full_doctor(plug, sdk, runner, tmp_path):
    """The stand-in is the emulator, so it cannot load shared weights."""
    plug()
    _, _, results = full_doctor(sdk, tmp_path / "report.json", "--runner", str(runner))
    assert {name for name, _ in results} >= {"layers", "state", "shards", *FAULTS}
    faulty = {name for (name, _), each in results.items() if each["verdict"] not in ("ok", "note")}
    assert faulty == {"shared weights"}
    assert all(r["device_against_pytorch_db"] for r in results.values() if r["verdict"] == "ok")
