"""`hexport.inspect`: what a .pte, a context binary or a bundle holds, whoever made it."""

from collections import Counter
from typing import Any

from hexport.backend.formats import blob, files
from hexport.backend.formats.specs import Options
from hexport.runtime import app, contexts, pte


def _end(value: Any) -> dict[str, Any]:
    if isinstance(value, pte.TensorSpec):
        return {"shape": list(value.shape), "dtype": value.dtype}
    return {"value": repr(value)}


def _method(method: pte.MethodSpec) -> dict[str, Any]:
    return {
        "inputs": [_end(method.values[index]) for index in method.inputs],
        "outputs": [_end(method.values[index]) for index in method.outputs],
        "delegates": [delegate.backend for delegate in method.delegates],
        "cpu_operators": dict(Counter(method.kernels)),
        "working_bytes": sum(method.buffer_sizes),
    }


def _options(delegate: pte.Delegate) -> dict[str, Any]:
    options = Options.from_specs(delegate.specs)
    shown = (
        "performance_mode shared_buffer protection_domain profile_level spill_fill_bytes".split()
    )
    return {name: getattr(options, name) for name in shown}


def inspect(source: files.PathLike | blob.Bytes) -> dict[str, Any]:
    data = files.read(source)
    if files.is_zip(data):
        from hexport.runtime.bundle import Bundle  # It alone needs PyTorch, which loads slowly.

        bundle = Bundle.load(data)
        own = {"kind": "test bundle", "bytes": len(data), "cases": len(bundle.cases)}
        return inspect(bundle.model) | own
    if not pte.is_pte(data):
        alone = {"context": contexts.summary(data)}
        return {"kind": "context binary", "bytes": len(data), "methods": {}, "contexts": alone}
    methods = pte.read(data)
    delegates = contexts.distinct(methods).items()
    found = {n: contexts.summary(d.data, d.specs) | {"options": _options(d)} for n, d in delegates}
    versions: list[Any] = [each["qnn_version"] for each in found.values() if each["qnn_version"]]
    needs = {"app": app.needs(methods, versions)} if found else {}
    described = {name: _method(method) for name, method in methods.items()}
    return {"kind": "pte", "bytes": len(data), "methods": described, "contexts": found} | needs


def _tensors(label: str, ends: list[dict[str, Any]]) -> list[str]:
    def show(end: dict[str, Any]) -> str:
        scale = (
            "  scale {scale:.6g}, zero point {zero_point}".format(**end) if "scale" in end else ""
        )
        return (
            end.get("value")
            or f"{end['dtype']}{end['shape']}  {end.get('name', '')}{scale}".strip()
        )

    return [f"    {label:<7}{show(end)}" for end in ends]


def _needs(needs: dict[str, Any]) -> list[str]:
    lines = [f"In Gradle: {line}" for line in needs["gradle"]] + needs["steps"]
    labels = {"libraries": "QNN's libraries", "backends": "Back ends", "kernels": "CPU kernels"}
    lines += [f"{label}: {', '.join(needs[key])}" for key, label in labels.items() if needs[key]]
    return ["the app needs", *(f"    {line}" for line in lines)]


def as_text(description: dict[str, Any]) -> str:
    lines = [f"{description['kind']}, {description['bytes']:,} bytes"]
    for name, method in description["methods"].items():
        on_cpu = ", ".join(f"{count} x {op}" for op, count in method["cpu_operators"].items())
        lines += [f"method {name}", *_tensors("input", method["inputs"])]
        lines += _tensors("output", method["outputs"])
        lines.append(f"    delegates: {', '.join(method['delegates']) or 'none'}")
        lines.append(f"    on the CPU: {on_cpu or 'nothing'}")
    for name, context in description["contexts"].items():
        version = context["qnn_version"] or "unknown without Qualcomm's libraries"
        facts = "{soc} (HTP V{htp}), QNN {0}, {bytes:,} bytes".format(version, **context)
        lines.append(f"context {name}: {facts}")
        for graph_name, graph in context["graphs"].items():
            lines += [f"  graph {graph_name}: {graph['vtcm_mb']} MB of VTCM"]
            lines += [*_tensors("input", graph["inputs"]), *_tensors("output", graph["outputs"])]
    return "\n".join(lines + (_needs(description["app"]) if "app" in description else []))
