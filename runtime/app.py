"""What a file needs of the Android app that loads it."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from hexport.backend.formats.specs import SHARED_BUFFER_NEEDS, Options
from hexport.backend.qnn.releases import IN_STOCK_APPS, gradle_line, is_newer
from hexport.runtime import contexts, pte

_EXECUTORCH = 'implementation("org.pytorch:executorch-android-qnn:1.7.0")'
_JAVAS_TYPES = {"uint8", "int8", "int32", "int64", "float16", "float32", "float64"}
_ALWAYS = (
    "In Gradle: packaging { jniLibs { useLegacyPackaging = true } }",
    'In the manifest: <uses-native-library android:name="libcdsprpc.so" android:required="false"/>',
    'Before loading: Os.setenv("ADSP_LIBRARY_PATH", applicationInfo.nativeLibraryDir, true)',
)


def libraries(arch: int) -> list[str]:
    """The last runs on the NPU itself."""
    own = (f"libQnnHtpV{arch}{part}.so" for part in ("Stub", "Skel"))
    return ["libQnnHtp.so", "libQnnSystem.so", *own]


def _steps(methods: Iterable[pte.MethodSpec], options: list[Options]) -> list[str]:
    ends = [end for method in methods for end in method.ends if isinstance(end, pte.TensorSpec)]
    is_planned = all(end.place or not end.nbytes or end.data is not None for end in ends)
    shares_buffers = any(each.shared_buffer for each in options)
    foreign = ", ".join(sorted({end.dtype for end in ends} - _JAVAS_TYPES))
    conditions = {
        "Pass memory for each input and output, which the file does not plan.": not is_planned,
        SHARED_BUFFER_NEEDS: shares_buffers,
        "This file plans them, so its shared_buffer does nothing.": shares_buffers and is_planned,
        f"Call it from C++, since Java's Tensor has no {foreign}.": foreign,
        "Give the methods one planned memory, zeroed at first, since they share state.": (
            sum(method.shares_state for method in methods) > 1
        ),
        "Ship a skel that the device's maker has signed.": any(
            each.protection_domain == "signed" for each in options
        ),
        "Load no other QNN file in the process, since its contexts share a spill-fill buffer.": any(
            each.spill_fill_bytes for each in options
        ),
    }
    return [*_ALWAYS, *(step for step, applies in conditions.items() if applies)]


def needs(methods: Mapping[str, pte.MethodSpec], versions: Iterable[str]) -> dict[str, Any]:
    """`versions` are those of QNN that compiled its contexts, as far as they are known."""
    options = [Options.from_specs(each.specs) for each in contexts.distinct(methods).values()]
    version = functools.reduce(lambda a, b: b if is_newer(b, a) else a, versions, "")
    archs = sorted({each.soc.arch for each in options})
    is_past_stock = is_newer(version, IN_STOCK_APPS)
    return {
        "qnn_version": version or None,
        "gradle": [_EXECUTORCH, *([gradle_line(version)] if is_past_stock else [])],
        "libraries": [*dict.fromkeys(name for arch in archs for name in libraries(arch))],
        "backends": sorted({each.backend for m in methods.values() for each in m.delegates}),
        "kernels": sorted({kernel for method in methods.values() for kernel in method.kernels}),
        "steps": _steps(methods.values(), options),
    }
