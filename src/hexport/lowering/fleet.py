"""`hexport.lower_fleet`: the fewest files that cover a list of SoCs, and a manifest for the app."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hexport.backend.errors import InvalidInputError, LoweringError
from hexport.backend.formats import files
from hexport.backend.formats.files import PathLike
from hexport.backend.socs import USUAL_HVX_THREADS, Soc, find_soc
from hexport.lowering.api import Lowered, lower
from hexport.lowering.job import Model
from hexport.lowering.request import Request
from hexport.quantizer.recipe import Recipe
from hexport.quantizer.replay import replayable
from hexport.quantizer.schemes import is_supported

MANIFEST, _VERSION = "manifest.json", 1
_FOR_ANY_CHIP = {4: "16a4w", 8: "16a8w"}
"""By the bits of the weights that were asked for."""

Precision = str | Recipe | Path


@dataclass(frozen=True)
class Fleet:
    files: Mapping[int, Lowered]
    """By HTP version."""
    socs: Sequence[Soc]

    def manifest(self, name: str = "model") -> dict[str, Any]:
        def described(lowered: Lowered) -> dict[str, Any]:
            report = lowered.report
            chip = {"htp": report.soc.arch, "vtcm_mb": report.soc.vtcm_mb}
            own = {"precision": report.precision, "bytes": report.size_bytes}
            return chip | own | {"qnn_version": report.qnn_version}

        names = {arch: f"{name}-v{arch}.pte" for arch in self.files}
        return {
            "version": _VERSION,
            "socs": {soc.name: names[soc.arch] for soc in self.socs},
            "files": {names[arch]: described(each) for arch, each in self.files.items()},
        }

    def save(self, folder: PathLike, name: str = "model") -> list[Path]:
        """The manifest is written last, so that it never names a file that is missing."""
        if Path(name).name != name:
            raise InvalidInputError(f"The files' name must have no folder in it, unlike {name!r}.")
        files.require_folder_of(folder)
        Path(folder).mkdir(exist_ok=True)
        manifest = self.manifest(name)
        paths = [Path(folder, file) for file in (*manifest["files"], MANIFEST)]
        for path, lowered in zip(paths, self.files.values(), strict=False):
            lowered.save(path)
        files.write(paths[-1], json.dumps(manifest, indent=2).encode())
        return paths


def _weakest(chips: Sequence[Soc]) -> Soc:
    """A chip with no more of anything than any of these, which have one HTP version."""
    least = min(chips, key=lambda soc: (soc.fp16, soc.vtcm_mb))
    threads = min(soc.hvx_threads or USUAL_HVX_THREADS for soc in chips)
    vtcm_mb = min(soc.vtcm_mb for soc in chips)
    return replace(least, vtcm_mb=vtcm_mb, hvx_threads=least.hvx_threads and threads)


def _precision_for(soc: Soc, asked: Precision, has_data: bool) -> Precision:
    recipe = Request(asked).recipe()
    lacking = [scheme for scheme in recipe.schemes if not is_supported(scheme, soc)]
    if not lacking:
        return asked
    others = {each.name: _FOR_ANY_CHIP[min(each.weight_bits or 8, 8)] for each in lacking}
    if not has_data:
        name, other = next(iter(others.items()))
        raise LoweringError(
            f"{soc.name} cannot run {name}. Give calibration data, and its file will be in {other}."
        )
    overrides = {part: others.get(name, name) for part, name in recipe.overrides.items()}
    return replace(recipe, precision=others.get(recipe.precision, recipe.precision)).changed(
        overrides
    )


def cover(
    socs: Iterable[str | Soc],
    precision: Precision,
    has_data: bool,
    lower_for: Callable[[list[Soc], Precision], Mapping[str, Lowered]],
) -> Fleet:
    """A context runs on any chip of its HTP version that has the VTCM and the types it uses."""
    chips = list(dict.fromkeys(map(find_soc, [socs] if isinstance(socs, str) else socs)))
    if not chips:
        raise InvalidInputError("Name at least one SoC.")
    targets, chosen = defaultdict[str, list[Soc]](list), dict[str, Precision]()
    for arch in sorted({soc.arch for soc in chips}):
        target = _weakest([soc for soc in chips if soc.arch == arch])
        own = _precision_for(target, precision, has_data)
        chosen[str(own)] = own
        targets[str(own)].append(target)
    results = (each for key in chosen for each in lower_for(targets[key], chosen[key]).values())
    return Fleet(dict(sorted((each.report.soc.arch, each) for each in results)), chips)


def lower_fleet(
    model: Model,
    example_inputs: Any,
    socs: Iterable[str | Soc],
    precision: Precision = "fp16",
    calibration: Any = None,
    **settings: Any,
) -> Fleet:
    """As `lower`, with one file for each HTP version. docs/socs.md says in which precision."""
    by_method = isinstance(model, Mapping) and isinstance(calibration, Mapping)
    data = (
        {m: replayable(x) for m, x in calibration.items()} if by_method else replayable(calibration)
    )
    settings["aim_data"] = replayable(settings.get("aim_data"))

    def lower_for(targets: list[Soc], scheme: Precision) -> dict[str, Lowered]:
        return lower(model, example_inputs, tuple(targets), scheme, data, **settings)

    return cover(socs, precision, calibration is not None, lower_for)
