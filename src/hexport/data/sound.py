"""Clips of sound, through the model's feature extractor."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from hexport.backend.errors import InvalidInputError
from hexport.backend.ir.conversion import fitted
from hexport.data import folders
from hexport.data.processors import Processor, Settings
from hexport.evaluation.measures import Choice, Words
from hexport.evaluation.samples import Sample

LONGEST_SECONDS, _LONGEST_BY_DEFAULT = 3600, 10
_SHORTEST_SECONDS = 0.05


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            yield file
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise InvalidInputError(f"Cannot read the sound {path}: {cause}. Save it as WAV.") from None


def _seconds(path: Path) -> float:
    with _opened(path) as file:
        return float(file.frames / file.samplerate)


def read(path: Path, rate: int) -> Any:
    """In one channel, at that rate."""
    if not _SHORTEST_SECONDS <= (seconds := _seconds(path)) <= LONGEST_SECONDS:
        raise InvalidInputError(
            f"{path} lasts {seconds:.2f} s, and must last from {_SHORTEST_SECONDS} s to an hour."
        )
    with _opened(path) as file:
        mono = file.read(dtype="float32", always_2d=True).mean(1)
        return soxr.resample(mono, file.samplerate, rate)


class Sound(Processor):
    kind = "sound"
    suffixes = ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .m4a .aac .wma".split()

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._extractor = self.load("AutoFeatureExtractor")
        self.rate: int = self._extractor.sampling_rate
        self.padding = dict.fromkeys(self._extractor.model_input_names, 0)
        self._window: int | None = getattr(self._extractor, "n_samples", None)
        """An extractor such as Whisper's pads every clip to this itself."""
        is_ctc = "CTC" in "".join(self.config.architectures or ())
        self._tokenizer = self.load("AutoTokenizer") if is_ctc else None

    @property
    def measure(self) -> Choice:
        return self._tokenizer and functools.partial(Words, self._tokenizer.decode)

    def meaning(self, output: Any) -> list[str]:
        if not self._tokenizer:
            return super().meaning(output)
        return [self._tokenizer.decode(output[0].argmax(-1).tolist())]

    @property
    def _lengths(self) -> Sequence[int]:
        return [self._window] if self._window else sorted(self.settings.sizes)

    def fit(self, path: Path) -> None:
        if not self._lengths:
            longest = max(map(_seconds, folders.found_in(path, self.suffixes)), default=1)
            self.settings.sizes = [min(math.ceil(longest), _LONGEST_BY_DEFAULT) * self.rate]

    def _features(self, clip: Any, length: int) -> dict[str, Any]:
        found = self._extractor(clip, sampling_rate=self.rate, return_tensors="pt")
        if not self._window and "input_values" not in found:
            raise InvalidInputError(f"hexport cannot fit the features of {self.name} to a length.")
        kept = (name for name in found if name in (self.settings.names or found))
        return {n: found[n] if self._window else fitted(found[n], (1, length), 0) for n in kept}

    def examples(self, path: Path) -> list[dict[str, Any]]:
        first = next(iter(folders.found_in(path, self.suffixes)), None)
        if first is None:
            return super().examples(path)
        clip = read(first, self.rate)
        return [self._features(clip[:length], length) for length in self._lengths]

    def prepared(self, path: Path) -> Iterator[Sample]:
        labels, lengths = folders.Labels(path, self.settings.label_column), self._lengths
        for file in folders.found_in(path, self.suffixes):
            clip = read(file, self.rate)
            label = (
                labels.transcript(file) if self._tokenizer else self.class_of(labels.listed(file))
            )
            parts = np.array_split(clip, math.ceil(len(clip) / lengths[-1]))
            for number, part in enumerate(parts, start=1):
                inputs = self._features(part, next(n for n in lengths if n >= len(part)))
                yield Sample(inputs, label, str(file), None, number, len(parts))
