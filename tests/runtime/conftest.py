"""Debian's real adb, and stand-in devices for it. No real device is used."""

import itertools
import os
import shutil
import socket
import subprocess
import time

import pytest
from standin import StandIn, make_sdk


def adb(*arguments):
    return subprocess.run(
        ["adb", *arguments], capture_output=True, text=True, timeout=30, check=False
    ).stdout


@pytest.fixture
def plug(tmp_path, monkeypatch):
    """An adb server of the test's own, which looks for nothing, and a way to attach devices."""
    if not shutil.which("adb"):
        pytest.skip("adb is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"ADB_MDNS": "0", "ADB_EMU": "0", "ADB_USB": "0", "ADB_LOCAL_TRANSPORT_MAX_PORT": "0"}
    for name, value in (quiet | {"ANDROID_ADB_SERVER_PORT": str(port)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("ADB_SERVER_SOCKET", raising=False)
    server = subprocess.Popen(
        ["adb", "nodaemon", "server"],
        env=os.environ | {"HOME": str(tmp_path)},
        stderr=subprocess.DEVNULL,
    )
    for _ in range(200):
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.02)
    devices, numbers = [], itertools.count()

    def attach(**settings):
        devices.append(StandIn(tmp_path / f"device{next(numbers)}", **settings))
        adb("connect", devices[-1].serial)
        return devices[-1]

    yield attach
    server.kill()
    server.wait()
    for device in devices:
        device.close()


@pytest.fixture
def sdk(tmp_path):
    return make_sdk(tmp_path / "Qualcomm's SDK $(touch pwned)")


@pytest.fixture
def runner(sdk):
    return sdk / "bin/aarch64-android/qnn_executor_runner"
