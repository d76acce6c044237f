"""Finds, on this machine, the files that an Android device needs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hexport.backend.errors import DeviceError
from hexport.backend.formats import files

_ANDROID = "aarch64-android"
_BACKEND = "libqnn_executorch_backend.so"


@dataclass(frozen=True)
class Sdk:
    """Qualcomm's AI Engine Direct SDK, as it unpacks. Android's libraries are not in any wheel."""

    root: Path

    @classmethod
    def find(cls, given: files.PathLike | None = None) -> "Sdk":
        root = given or os.environ.get("QNN_SDK_ROOT")
        if not root:
            raise DeviceError(
                "A device needs Qualcomm's Android libraries. Give the SDK's folder with --sdk."
            )
        if not Path(root, "lib", _ANDROID).is_dir():
            raise DeviceError(f"{root} is not Qualcomm's SDK: it has no lib/{_ANDROID}.")
        return cls(Path(root))

    @property
    def version(self) -> str:
        manifest = self.root / "sdk.yaml"
        text = files.read_text(manifest, 2**20)
        found = re.search(r"^version:\W*(\d+\.\d+(?:\.\d+)?)", text, re.MULTILINE)
        if found is None:
            raise DeviceError(f"{manifest} does not say which version the SDK is.")
        return found[1]

    def libraries(self, arch: int) -> list[Path]:
        names = ("libQnnHtp.so", "libQnnSystem.so", f"libQnnHtpV{arch}Stub.so")
        needed = [self.root / "lib" / _ANDROID / name for name in names]
        needed.append(self.root / f"lib/hexagon-v{arch}/unsigned/libQnnHtpV{arch}Skel.so")
        if missing := [str(path) for path in needed if not path.is_file()]:
            raise DeviceError(
                f"The SDK lacks {', '.join(missing)}. Use one that supports HTP V{arch}."
            )
        return needed

    def net_runner(self) -> list[Path]:
        """qnn-net-run, then the tool that reads its timings if the SDK has that."""
        tools = [self.root / "bin" / _ANDROID / n for n in ("qnn-net-run", "qnn-profile-viewer")]
        if not tools[0].is_file():
            raise DeviceError(f"There is no {tools[0]}. Give ExecuTorch's runner with --runner.")
        return [tool for tool in tools if tool.is_file()]


def runner_files(runner: files.PathLike) -> list[Path]:
    """ExecuTorch's runner, then its back end's library if that is beside it or in its build."""
    path = Path(runner)
    if not path.is_file():
        raise DeviceError(f"There is no runner at {path}.")
    builds = [folder / "backends" / "qualcomm" for folder in path.resolve().parents[:4]]
    libraries = (folder / _BACKEND for folder in (path.parent, *builds))
    return [path, *[library for library in libraries if library.is_file()][:1]]
