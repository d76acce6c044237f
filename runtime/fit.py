"""Refuses a file that a device could not load, before anything is pushed."""

from hexport.backend.errors import DeviceError
from hexport.backend.formats.specs import Options
from hexport.backend.qnn.releases import is_newer
from hexport.backend.socs import Soc
from hexport.runtime import contexts, pte


def _misfit(delegate: pte.Delegate, soc: Soc, sdk_version: str) -> str | None:
    built_for, info = Options.from_specs(delegate.specs).target, contexts.known_of(delegate.data)
    arch = info.arch if info else built_for.arch
    vtcm_mb = max(graph.vtcm_mb for graph in info.graphs.values()) if info else built_for.vtcm_mb
    again = f"Lower it again with soc={soc.name}."
    if arch != soc.arch:
        return f"was built for HTP V{arch}, and {soc.name} has V{soc.arch}. {again}"
    if vtcm_mb > soc.vtcm_mb:
        return f"needs {vtcm_mb} MB of VTCM, and {soc.name} has {soc.vtcm_mb}. {again}"
    if info and info.uses_fp16 and not soc.fp16:
        return f"computes in fp16, which {soc.name} lacks. {again[:-1]}, in a quantized scheme."
    if info and is_newer(info.qnn_version, sdk_version):
        return (
            f"was compiled by QNN {info.qnn_version}, and the SDK is the older {sdk_version}. "
            "Use a newer SDK, or lower with this one."
        )
    return None


def require_fit(method: pte.MethodSpec, soc: Soc, sdk_version: str) -> None:
    if not all(isinstance(end, pte.TensorSpec) and not end.dynamic for end in method.ends):
        raise DeviceError("The runners take and give only tensors of fixed shape.")
    for delegate in method.delegates:
        if delegate.backend == contexts.QNN and (fault := _misfit(delegate, soc, sdk_version)):
            raise DeviceError(f"The file {fault}")
