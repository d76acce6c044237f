"""`hexport.load`."""

from hexport.backend.formats import files
from hexport.backend.formats.blob import Bytes
from hexport.runtime import pte
from hexport.runtime.language import LanguageModel, is_language_model
from hexport.runtime.model import Model


def load(source: files.PathLike | Bytes) -> Model:
    """Open a .pte from its path or its bytes. A language model can also `generate`."""
    data = files.read(source)
    methods = pte.read(data)
    if not is_language_model(methods):
        return Model(data, methods)
    return LanguageModel(data, methods, None if data is source else source)
