"""Photographs, through the model's image processor."""

import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hexport.backend.errors import InvalidInputError
from hexport.data import folders
from hexport.data.processors import Processor, Settings
from hexport.evaluation.samples import Sample
from hexport.lowering.capture import ImageInput

_UNLIKE_SHAPES = (320, 240), (200, 400)
_USUAL_SIDE, _LARGEST_SIDE = 224, 8192


def read(path: Path) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is damaged, or in a format that Pillow lacks" if is_unknown else error
        raise InvalidInputError(f"Cannot read the image {path}: {cause}.") from None
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Images(Processor):
    kind = "images"
    suffixes = ".jpg .jpeg .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .avif .heic".split()

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._processor = self.load("AutoImageProcessor")
        if not all(0 < side <= _LARGEST_SIDE for side in settings.sizes):
            raise InvalidInputError(f"An image's side must be from 1 to {_LARGEST_SIDE} pixels.")

    def _pixels(self, image: Image.Image, **sizes: Any) -> Any:
        return self._processor(images=image, return_tensors="pt", **sizes)["pixel_values"]

    def _shapes(self, sizes: dict[str, Any]) -> set[tuple[int, ...]]:
        blanks = (Image.new("RGB", shape) for shape in _UNLIKE_SHAPES)
        return {tuple(self._pixels(blank, **sizes).shape[-2:]) for blank in blanks}

    @functools.cached_property
    def _sizes(self) -> dict[str, Any]:
        """The processor's own sizes, scaled so that its crop keeps its share of the picture."""
        (own, *others), asked = self._shapes({}), tuple(self.settings.sizes)
        if not others and asked in ((), own):
            return {}
        height, width = wanted = asked or (_USUAL_SIDE, _USUAL_SIDE)
        exact, factor = {"height": height, "width": width}, max(height / own[0], width / own[1])
        size = {key: round(n * factor) for key, n in dict(self._processor.size).items() if n}
        crop = {"crop_size": exact} if getattr(self._processor, "do_center_crop", False) else {}
        for sizes in {"size": size} | crop, {"size": exact} | crop:
            try:
                if self._shapes(sizes) == {wanted}:
                    return sizes
            except ValueError:  # It takes no size in that form.
                continue
        raise InvalidInputError(f"The processor of {self.name} cannot make images of {wanted}.")

    def pixel_input(self) -> ImageInput:
        if not getattr(self._processor, "do_normalize", False):
            return ImageInput()
        mean, std = (
            np.ravel(x).tolist() for x in (self._processor.image_mean, self._processor.image_std)
        )
        return ImageInput(mean, std)

    def prepared(self, path: Path) -> Iterator[Sample]:
        labels = folders.Labels(path, self.settings.label_column)
        class_of = functools.cache(self.class_of)
        for file in folders.found_in(path, self.suffixes):
            label = class_of(labels.listed(file))
            if label is None and path.is_dir() and file.parent != path:
                named = class_of(file.parent.name)  # A folder may be named for its class.
                label = named if isinstance(named, int) else None
            yield Sample(
                {"pixel_values": self._pixels(read(file), **self._sizes)}, label, str(file)
            )
