"""A model with inputs and the outputs that it should give. docs/devices.md has the format."""

import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hexport.backend.analysis.accuracy import worst_sqnr
from hexport.backend.errors import AccuracyError, InvalidInputError
from hexport.backend.formats import blob, files
from hexport.backend.formats.flatbuffer import DAMAGE
from hexport.backend.ir.conversion import as_real
from hexport.runtime import contexts, pte, tensors
from hexport.runtime.device import Device
from hexport.runtime.loading import load

VERSION = 1
MAX_UNPACKED_BYTES = 16 * 2**30
_MANIFEST, _MODEL = "manifest.json", "model.pte"
_MOST_INFLATION = 100
_UNREADABLE = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError
_SIDES = "inputs", "expected"


@dataclass(frozen=True)
class Case:
    method: str
    inputs: Sequence[Any]
    expected: Sequence[Any]
    """None stands for an output that is not compared."""


def comparable(data: blob.Bytes, case: Case, outputs: Sequence[Any]) -> list[Any]:
    """One for each that the case expects, with quantized ones read by the file's own scales."""
    real = as_real(outputs, contexts.edge_encodings(case.method, pte.read(data)[case.method])[1])
    # Inputs that were changed in place come first among the outputs.
    real = real[max(len(real) - len(case.expected), 0) :]
    found, wanted = ([[*getattr(x, "shape", ())] for x in side] for side in (real, case.expected))
    shapes = zip(found, wanted, case.expected, strict=False)
    if len(found) != len(wanted) or any(a != b and x is not None for a, b, x in shapes):
        raise InvalidInputError(
            f"The outputs have the shapes {found}, and those expected {wanted}."
        )
    return real


def score(data: blob.Bytes, case: Case, outputs: Sequence[Any]) -> float:
    """The worst output's SQNR."""
    return worst_sqnr([case.expected], [comparable(data, case, outputs)])


@dataclass(frozen=True)
class Bundle:
    model: blob.Bytes
    cases: Sequence[Case]
    min_sqnr: float | None

    def replay(self, device: Device | None = None) -> list[float]:
        """Each case's SQNR, from fresh state. Raises AccuracyError if one is too low."""
        scores = []
        for number, case in enumerate(self.cases):
            if device:
                outputs = device.run(self.model, case.inputs, case.method, iterations=0).outputs
            else:
                with load(self.model) as model:
                    outputs = model.run_flat(case.method, case.inputs)
            scores.append(score(self.model, case, outputs))
            if self.min_sqnr is not None and not scores[-1] >= self.min_sqnr:
                raise AccuracyError(
                    f"Case {number} reaches {scores[-1]:.1f} dB, and needs {self.min_sqnr:g}."
                )
        return scores

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:

            def entry(value: Any) -> Any:
                if not isinstance(value, torch.Tensor):
                    return value
                name = f"tensors/{len(archive.namelist())}.raw"
                archive.writestr(name, tensors.to_bytes(value))
                return {"file": name, "dtype": tensors.type_name(value), "shape": list(value.shape)}

            cases = [
                {"method": case.method}
                | {side: list(map(entry, getattr(case, side))) for side in _SIDES}
                for case in self.cases
            ]
            manifest = {"version": VERSION, "min_sqnr": self.min_sqnr, "cases": cases}
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=2))
            archive.writestr(_MODEL, self.model)
        return buffer.getvalue()

    def save(self, path: files.PathLike) -> None:
        files.write(path, self.to_bytes())

    @classmethod
    def load(cls, source: files.PathLike | blob.Bytes) -> Bundle:
        data = files.read(source)
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                allowance = min(MAX_UNPACKED_BYTES, _MOST_INFLATION * len(data) + 2**26)
                return cls._read(archive, allowance)
        except InvalidInputError:
            raise
        except (*DAMAGE, *_UNREADABLE) as error:
            raise InvalidInputError(f"This is no test bundle, or a damaged one: {error}.") from None

    @classmethod
    def _read(cls, archive: zipfile.ZipFile, allowance: int) -> Bundle:
        def member(name: str) -> bytes:
            nonlocal allowance
            allowance -= archive.getinfo(name).file_size
            if allowance < 0:
                raise InvalidInputError("The bundle unpacks to over 16 GiB, or 100 times its size.")
            with archive.open(name) as file:
                return file.read(archive.getinfo(name).file_size + 1)

        def value(entry: Any) -> Any:
            if not isinstance(entry, dict):
                return entry
            return tensors.from_bytes(member(entry["file"]), entry["dtype"], entry["shape"])

        manifest = json.loads(member(_MANIFEST))
        if manifest["version"] != VERSION:
            raise InvalidInputError(
                f"The bundle has version {manifest['version']}, and this hexport reads {VERSION}."
            )
        cases = [
            Case(str(case["method"]), *(list(map(value, case[side])) for side in _SIDES))
            for case in manifest["cases"]
        ]
        if not cases:
            raise InvalidInputError("The bundle has no cases.")
        least = manifest["min_sqnr"]
        return cls(member(_MODEL), cases, None if least is None else float(least))
