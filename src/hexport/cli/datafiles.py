"""Reads inputs and calibration data from files. Nothing in them is ever run."""

import contextlib
import itertools
import math
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.data import folders, tables
from hexport.runtime import tensors

MAX_BYTES = 4 * 2**30
_MAX_LIST_BYTES, _LONGEST_ENTRY = 64 * 2**20, 2000
_GROUPS = tuple, list, Mapping
_SUFFIXES = (".npy", ".npz", ".pt")


class Wanted(NamedTuple):
    """An input of the model. A raw file says nothing of its own shape."""

    name: str
    dtype: str
    shape: Sequence[int]


def _arrays(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return tensors.as_tensor(np.array(np.load(path, mmap_mode="r", allow_pickle=False)))
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError("it unpacks to over 4 GiB")
    if path.suffix.lower() == ".pt":
        return torch.load(path, map_location="cpu", weights_only=True)
    with np.load(path, allow_pickle=False) as arrays:
        named = {name: tensors.as_tensor(arrays[name]) for name in arrays.files}
    return tuple(named.values()) if all(re.fullmatch(r"arr_\d+", name) for name in named) else named


def _from_arrays(path: Path) -> list[Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InvalidInputError(f"{path} is over the limit of 4 GiB. Split it into several files.")
    try:
        loaded = _arrays(path)
    except pickle.UnpicklingError:
        raise InvalidInputError(f"{path} holds more than tensors, so it was not loaded.") from None
    except Exception as error:  # NumPy, PyTorch and zipfile each have several kinds for damage.
        raise InvalidInputError(
            f"Cannot read {path}: {str(error).splitlines()[0] if str(error) else 'it is damaged'}"
        ) from None
    is_several = isinstance(loaded, list) and all(isinstance(x, _GROUPS) for x in loaded)
    return loaded if is_several else [loaded]


def _narrowed(inputs: Any, wanted: Sequence[Wanted]) -> Any:
    """NumPy saves float64 unless told otherwise."""
    if {"float32", "float64"} & {each.dtype for each in wanted} != {"float32"}:
        return inputs
    return pytree.tree_map(
        lambda x: x.float() if getattr(x, "dtype", None) == torch.float64 else x, inputs
    )


def _locate(name: str, folder: Path) -> Path | None:
    name = name.strip().strip("\"'").replace("\\", "/")
    places = (folder / name, Path(name))
    # Path.is_file would raise for a name that is too long.
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def _entries(line: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """Spaces part the files, and may also be inside their names: a name ends where it exists."""
    pending = ""
    for word in re.findall(r"""(?:"[^"]*"|\S)+\s*""", line):
        pending += word
        name, _, file = pending.rpartition(":=")
        if found := _locate(file, folder):
            yield name.strip(), found
            pending = ""
        elif word.startswith("#") and pending == word:
            return
    if pending:
        raise InvalidInputError(f"there is no file {pending.rpartition(':=')[2].strip()!r}.")


def _raw(path: Path, wanted: Wanted) -> torch.Tensor:
    """In the input's own type, or in float32 as Qualcomm's tools write by default."""
    data, native = files.read(path, MAX_BYTES), getattr(torch, wanted.dtype)
    if len(data) == 4 * math.prod(wanted.shape) and native.itemsize != 4:
        return tensors.from_bytes(data, "float32", wanted.shape).to(native)
    return tensors.from_bytes(data, wanted.dtype, wanted.shape)


def _from_list(path: Path, wanted: Sequence[Wanted]) -> Iterator[tuple[torch.Tensor, ...]]:
    if not wanted:
        raise InvalidInputError(
            f"The raw files in {path} have no shapes. Give a .npy or .npz example too."
        )
    for number, line in enumerate(files.read_text(path, _MAX_LIST_BYTES).splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith(("#", "%")):
            continue
        try:
            entries = list(itertools.islice(_entries(line.strip(), path.parent), len(wanted) + 1))
            if len(entries) != len(wanted):
                raise InvalidInputError(
                    f"the model takes {len(wanted)} inputs, which is not how many files there are."
                )
            if {name for name, _ in entries} == {each.name for each in wanted}:
                entries = [(each.name, dict(entries)[each.name]) for each in wanted]
            elif len(entries) > 1 and any(dict(entries)) and all(each.name for each in wanted):
                raise InvalidInputError(
                    f"the inputs are named {', '.join(w.name for w in wanted)}."
                )
            yield tuple(_raw(file, each) for (_, file), each in zip(entries, wanted, strict=True))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, line {number}: {error}") from None


def has_arrays(path: Path) -> bool:
    return any(folders.found_in(path, _SUFFIXES, is_deep=False))


def is_input_list(path: Path) -> bool:
    """Whether a `.txt` file names raw files, and is not itself the text."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    lines = (" ".join(record.values()) for _, record in tables.records(path))
    first = next((line for line in lines if not line.startswith(("#", "%"))), "")[:_LONGEST_ENTRY]
    with contextlib.suppress(InvalidInputError):
        return any(_entries(first, path.parent))
    return bool(re.search(r"\.raw\b", first))


def samples(source: files.PathLike, wanted: Sequence[Wanted] = ()) -> Iterator[Any]:
    """Each set of inputs in a file, an input list, or a folder of files."""
    path, kinds = Path(source), ", ".join(_SUFFIXES)
    if has_arrays(path):
        for file in folders.found_in(path, _SUFFIXES, is_deep=False):
            yield from (_narrowed(each, wanted) for each in _from_arrays(file))
    elif path.suffix.lower() == ".txt":
        yield from _from_list(path, wanted)
    else:
        raise InvalidInputError(
            f"{path} has no tensors: {kinds} files, or a .txt list. Images, sound and text need "
            "the model's processor, which comes with an hf: model or with --processor."
        )


def example(sources: Sequence[files.PathLike], wanted: Sequence[Wanted] = ()) -> Any:
    """One set of inputs: the first in one source, or an input from each of several."""
    firsts = [next(samples(source, wanted), None) for source in sources]
    if any(first is None for first in firsts):
        raise InvalidInputError(f"There are no inputs in {', '.join(map(str, sources))}.")
    return firsts[0] if len(firsts) == 1 else tuple(firsts)
