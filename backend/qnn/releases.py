"""QNN's releases: which loads what, and where each can be had."""

import re

from hexport.backend.errors import LoweringError

IN_STOCK_APPS = "2.51"
PACKAGES = {
    "2.47": "2.3.0", "2.48": "2.4.0", "2.49": "2.5.0", "2.50": "2.6.0", "2.51": "2.7.0",
    "2.53": "2.9.0",
}  # fmt: skip
"""The release of `onnxruntime-qnn` that has each."""


def release(build: str) -> str:
    """The release, such as 2.51.0, in a build id such as v2.51.0.260929."""
    return ".".join(re.findall(r"\d+", build)[:3])


def _rank(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2] if part]


def is_newer(first: str, second: str) -> bool:
    """A context binary loads on its own release of QNN and later ones. Patches do not count."""
    return _rank(first) > _rank(second)


def gradle_line(version: str) -> str:
    """Maven numbers the patches in its own way, so any of them is taken."""
    major, minor = _rank(version)
    return f'implementation("com.qualcomm.qti:qnn-runtime:{major}.{minor}.+")'


def require_loadable(compiler: str, app: str) -> None:
    if not is_newer(compiler, app):
        return
    remedy = f"set QNN_SDK_ROOT to Qualcomm's AI Runtime SDK {app}, unpacked"
    if older := [package for qnn, package in PACKAGES.items() if not is_newer(qnn, app)]:
        install = f"pip install --no-deps --target qnn-{app} onnxruntime-qnn=={older[-1]}"
        remedy = f"run `{install}`, and set HEXPORT_QNN_LIBS=qnn-{app}"
    raise LoweringError(
        f"An app with QNN {app} cannot load what QNN {compiler} compiles. To lower for it, "
        f"{remedy}. Or give the app {gradle_line(compiler)}."
    )
