"""Lets calibration data that can be read only once be read again."""

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hexport.backend.compat.pytorch import pytree


class _Spool:
    """Batches wait in a file with no name, so that memory stays flat and nothing is left behind."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._file = source, tempfile.TemporaryFile()  # noqa: SIM115
        self._starts = [0]
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Any]:
        for number in itertools.count():
            self._file.seek(self._starts[number])
            if number + 1 < len(self._starts):
                yield pickle.load(self._file)
                continue
            for batch in itertools.islice(self._source, 1):
                # A view would bring all of its storage along.
                own = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), batch)
                pickle.dump(own, self._file)
                self._starts.append(self._file.tell())
                yield batch
                break
            else:
                return


def replayable(data: Any) -> Iterable[Any]:
    return _Spool(data) if isinstance(data, Iterator) else data
