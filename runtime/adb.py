"""The `adb` client. Every call has a time limit, and every name reaches the shell as a name."""

import contextlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path, PurePosixPath

from hexport.backend.errors import DeviceError, InvalidInputError
from hexport.backend.socs import Soc, find_soc

HOME = PurePosixPath("/data/local/tmp/hexport")

_SECONDS = 30.0
_SLOWEST_BYTES_A_SECOND = 1e6
_ADVICE = {
    "unauthorized": "Unlock it, and accept the prompt to allow USB debugging.",
    "offline": "Plug it in again, or run `adb reconnect`.",
    "no permissions": "Add a udev rule for it, or add yourself to the plugdev group.",
}
_STATUS = re.compile(r"(.*)\bhexport-status:(\d+)\s*$", re.DOTALL)


def _adb(*arguments: str | Path | PurePosixPath, timeout: float, doing: str) -> str:
    if shutil.which("adb") is None:
        raise DeviceError("adb is not on PATH. Install Android's platform tools (Debian: adb).")
    try:
        done = subprocess.run(
            ["adb", *map(str, arguments)], stdin=subprocess.DEVNULL, capture_output=True,
            text=True, errors="replace", timeout=timeout, check=False,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise DeviceError(f"No answer in {timeout:g} s while {doing}.") from None
    if done.returncode:
        said = (done.stdout + done.stderr).strip()[-400:]
        raise DeviceError(explained(f"adb failed while {doing}: {said}"))
    return done.stdout


def explained(message: str) -> str:
    if "No space left" in message:
        return f"{message}\nThe device's disk is full. `adb shell rm -r {HOME}` frees ours."
    return message


def attached() -> dict[str, str]:
    """Each device's state, by serial."""
    lines = _adb("devices", timeout=_SECONDS, doing="listing devices").splitlines()
    return dict(line.split("\t", 1) for line in lines if "\t" in line)


def quoted(*words: object) -> str:
    return shlex.join(map(str, words))


class Adb:
    def __init__(self, serial: str | None = None) -> None:
        """With no serial, the one device that is attached."""
        states = attached()
        if serial is None and len(states) > 1:
            raise DeviceError(f"Several devices are attached: {', '.join(states)}. Name one.")
        if not states:
            raise DeviceError("No device is attached. Plug one in, and turn on USB debugging.")
        self.serial = serial or next(iter(states))
        if self.serial not in states:
            raise DeviceError(f"No device is called {serial}. Attached: {', '.join(states)}.")
        if (state := states[self.serial]) != "device":
            advice = next((text for key, text in _ADVICE.items() if state.startswith(key)), "")
            raise DeviceError(f"{self.serial} is {state}. {advice}")

    def shell(
        self, script: str, timeout: float = _SECONDS, doing: str = "running a command"
    ) -> tuple[int, str]:
        """The exit status, and all that it printed. Old devices do not pass the status on."""
        command = f"exec 2>&1; ({script}); echo hexport-status:$?"
        said = _adb("-s", self.serial, "shell", command, timeout=timeout, doing=doing)
        found = _STATUS.match(said)
        if found is None:
            raise DeviceError(f"{self.serial} was unplugged while {doing}.")
        return int(found[2]), found[1].replace("\r\n", "\n").strip()

    def check(self, script: str, doing: str) -> str:
        status, said = self.shell(script, doing=doing)
        if status:
            raise DeviceError(explained(f"{self.serial} failed while {doing}: {said}"))
        return said

    def push(self, local: Path, remote: PurePosixPath) -> None:
        size = sum(file.stat().st_size for file in (local.iterdir() if local.is_dir() else [local]))
        timeout = _SECONDS + size / _SLOWEST_BYTES_A_SECOND
        _adb(
            "-s",
            self.serial,
            "push",
            local.resolve(),
            remote,
            timeout=timeout,
            doing=f"pushing {local.name}",
        )

    def pull(self, remote: PurePosixPath, local: Path, size: int) -> None:
        timeout = _SECONDS + size / _SLOWEST_BYTES_A_SECOND
        _adb("-s", self.serial, "pull", remote, local, timeout=timeout, doing="pulling the outputs")


def soc_of(adb: Adb) -> Soc:
    _, said = adb.shell(
        "getprop ro.soc.model; cat /sys/devices/soc0/machine 2>/dev/null",
        doing="asking for its SoC",
    )
    for name in said.split():
        with contextlib.suppress(InvalidInputError):
            return find_soc(name)
    raise DeviceError(
        f"{adb.serial} calls its SoC {said!r}, which hexport does not know. Name it with --soc."
    )
