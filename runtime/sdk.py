"""Finds, on this machine, the files that an Android device needs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hexport.backend.errors import DeviceError
from hexport.backend.formats import files
from hexport.runtime import app

EXTENSIONS = "libQnnHtpNetRunExtensions.so"
_ANDROID = "aarch64-android"
_BACKEND = "libqnn_executorch_backend.so"


@dataclass(frozen=True)
class Sdk:
    """Qualcomm's AI Engine Direct SDK, as it unpacks. Android's libraries are not in any wheel."""

    root: Path

    @classmethod
    def find(cls, given: files.PathLike | None = None) -> Sdk:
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
        *names, skel = app.libraries(arch)
        needed = [self.root / "lib" / _ANDROID / name for name in names]
        needed.append(self.root / f"lib/hexagon-v{arch}/unsigned" / skel)
        if missing := [str(path) for path in needed if not path.is_file()]:
            raise DeviceError(
                f"The SDK lacks {', '.join(missing)}. Use one that supports HTP V{arch}."
            )
        return needed

    def net_runner(self) -> list[Path]:
        """qnn-net-run, its library for HTP's options, and any tool that reads its timings."""
        tools = self.root / "bin" / _ANDROID
        viewer = tools / "qnn-profile-viewer"
        needed = [tools / "qnn-net-run", self.root / "lib" / _ANDROID / EXTENSIONS]
        for path in (path for path in needed if not path.is_file()):
            raise DeviceError(f"There is no {path}. Give ExecuTorch's runner with --runner.")
        return needed + [viewer] * viewer.is_file()


def runner_files(runner: files.PathLike) -> list[Path]:
    """ExecuTorch's runner, then its back end's library if that is beside it or in its build."""
    path = Path(runner)
    if not path.is_file():
        raise DeviceError(f"There is no runner at {path}.")
    builds = [folder / "backends" / "qualcomm" for folder in path.resolve().parents[:4]]
    libraries = (folder / _BACKEND for folder in (path.parent, *builds))
    found = [library for library in libraries if library.is_file()][:1]
    if not found and _BACKEND.encode() in path.read_bytes():
        raise DeviceError(f"{path} needs {_BACKEND}. Copy it there from the same build.")
    return [path, *found]
