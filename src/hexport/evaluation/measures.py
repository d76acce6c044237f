"""The measures of a task. Each takes the samples one by one, and keeps only a few numbers."""

import inspect
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from hexport.backend.compat.pytorch import pytree
from hexport.backend.errors import InvalidInputError, did_you_mean
from hexport.evaluation.samples import Sample

OF_PYTORCH = "_pytorch"
"""Ends the name of PyTorch's own figure against the labels."""
LESS_IS_BETTER = "word_error", "perplexity"
_UNLABELLED_PIXEL = 255


def first_tensor(outputs: Any) -> Tensor:
    found = next((x for x in pytree.tree_leaves(outputs) if isinstance(x, Tensor)), None)
    if found is None:
        raise InvalidInputError("The model gives no tensor to measure.")
    return found.float()


class Measure:
    def __init__(self) -> None:
        self._totals = defaultdict[str, list[float]](lambda: [0.0, 0.0])

    def count(self, name: str, total: Any, weight: Any = 1) -> None:
        self._totals[name][0] += float(total)
        self._totals[name][1] += float(weight)

    def add(self, expected: Any, found: Any, sample: Sample) -> float:
        """Takes the outputs as the model gives them. The score is low if they are bad."""
        expected, found = first_tensor(expected), first_tensor(found)
        try:
            return self.compare(expected, found, sample)
        except InvalidInputError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise InvalidInputError(
                f"The measure does not fit an output of shape {list(found.shape)}. {error}"
            ) from error

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        raise NotImplementedError

    def figures(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self._totals.items() if weight}


def _labels(sample: Sample, like: Tensor) -> Tensor | None:
    """A part of a sample need not deserve the label of the whole."""
    if sample.label is None or sample.parts > 1:
        return None
    try:
        return torch.as_tensor(sample.label).reshape(like.shape)
    except TypeError, ValueError, RuntimeError:
        raise InvalidInputError(
            f"The label {sample.label!r:.40} does not give {like.numel()} number(s), as needed."
        ) from None


class TopK(Measure):
    """The classes are along the last axis."""

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        best, ranked = expected.argmax(-1), found.topk(min(5, found.shape[-1])).indices
        agrees = found.argmax(-1) == best
        self.count("top1_agreement", agrees.sum(), best.numel())
        if found.shape[-1] > 5:
            self.count("top5_agreement", (ranked == best[..., None]).sum(), best.numel())
        if (labels := _labels(sample, best)) is not None:
            for ending, chosen in ("", found.argmax(-1)), (OF_PYTORCH, best):
                self.count(f"top1_accuracy{ending}", (chosen == labels).sum(), best.numel())
        return agrees.float().mean().item()


def _spearman(pairs: Sequence[tuple[float, float]]) -> float | None:
    def ranks(values: Sequence[float]) -> Any:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - (counts - 1) / 2)[places]

    first, second = map(ranks, zip(*pairs, strict=True)) if len(pairs) > 2 else (np.ones(1),) * 2
    if not first.std():
        return None
    return float(np.corrcoef(first, second)[0, 1]) if second.std() else 0.0


class Rank(Measure):
    """Of scores, across the samples."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs = defaultdict[str, list[tuple[float, float]]](list)

    def pair(self, name: str, first: Tensor, second: Tensor) -> None:
        self._pairs[name] += zip(first.flatten().tolist(), second.flatten().tolist(), strict=True)

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        self.pair("rank_correlation", expected, found)
        if (labels := _labels(sample, found)) is not None:
            self.pair("label_correlation", labels, found)
            self.pair("label_correlation" + OF_PYTORCH, labels, expected)
        return -(found - expected).abs().max().item()

    def figures(self) -> dict[str, float]:
        found = {name: _spearman(pairs) for name, pairs in self._pairs.items()}
        return super().figures() | {name: x for name, x in found.items() if x is not None}


class Cosine(Rank):
    """Of embeddings, as means over any tokens. It also ranks how alike each is to the last."""

    _last: Tensor | None = None

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        both = torch.stack([torch.atleast_2d(x) for x in (expected, found)])
        both = (both.mean(2) if both.dim() == 4 else both).flatten(2)
        cosines = F.cosine_similarity(both[0], both[1], -1).where((both[0] != both[1]).any(-1), 1)
        self.count("cosine", cosines.sum(), len(cosines))
        follows = self._last is not None and self._last.shape[-1] == both.shape[-1]
        rows = torch.cat([self._last, both], 1) if self._last is not None and follows else both
        self.pair("rank_correlation", *F.cosine_similarity(rows[:, 1:], rows[:, :-1], dim=-1))
        self._last = both[:, -1:]
        return cosines.min().item()


class Masks(Measure):
    """The classes are along axis 1. With one channel, what is above zero is inside."""

    def __init__(self) -> None:
        super().__init__()
        self._shared, self._either = (defaultdict[str, Counter[int]](Counter) for _ in range(2))

    def _overlap(self, name: str, first: Tensor, second: Tensor) -> None:
        shared = Counter(dict(enumerate(first[first == second].bincount().tolist())))
        both = Counter(dict(enumerate(torch.cat([first, second]).flatten().bincount().tolist())))
        self._shared[name] += shared
        self._either[name] += both - shared

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        exact, ours = (
            x.argmax(1) if x.shape[1] > 1 else (x[:, 0] > 0).long() for x in (expected, found)
        )
        self._overlap("mask_overlap", exact, ours)
        if (labels := _labels(sample, exact)) is not None:
            known = (labels >= 0) & (labels != _UNLABELLED_PIXEL)
            for ending, chosen in ("", ours), (OF_PYTORCH, exact):
                self._overlap(f"label_overlap{ending}", labels[known].long(), chosen[known])
        return (exact == ours).float().mean().item()

    def figures(self) -> dict[str, float]:
        """Intersection over union, as a mean of the classes that occur."""
        return {
            name: sum(self._shared[name][kind] / count for kind, count in union.items())
            / len(union)
            for name, union in self._either.items()
            if union
        }


def _merged_tokens(ids: list[int]) -> str:
    return " ".join(str(token) for token, _ in itertools.groupby(ids) if token)


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.casefold().replace("\u2019", "'"))


class Words(Measure):
    """Of CTC logits. With no way to `decode` the best ids, each token but 0 counts as a word."""

    def __init__(self, decode: Callable[[list[int]], str] = _merged_tokens) -> None:
        super().__init__()
        self._decode, self._heard = decode, (list[str](), list[str]())

    def _errors(self, name: str, wanted: list[str], heard: list[str]) -> int:
        self.count(name, errors := Levenshtein.distance(wanted, heard), len(wanted))
        return errors

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        exact, ours = (
            [
                word
                for ids in torch.atleast_2d(x.argmax(-1))
                for word in _words(self._decode(ids.tolist()))
            ]
            for x in (expected, found)
        )
        before = self._heard if sample.part > 1 else ([], [])
        self._heard = before[0] + exact, before[1] + ours
        if sample.label is not None and sample.part == sample.parts:
            for ending, heard in zip((OF_PYTORCH, ""), self._heard, strict=True):
                self._errors(f"word_error_on_labels{ending}", _words(str(sample.label)), heard)
        return -self._errors("word_error", exact, ours) / max(len(exact), 1)


class Perplexity(Measure):
    """Of each next token. The first input holds the tokens, unless a label does."""

    def compare(self, expected: Tensor, found: Tensor, sample: Sample) -> float:
        tokens = first_tensor(sample.inputs if sample.label is None else sample.label).long()
        following = tokens.reshape(len(found), -1)[:, 1 : found.shape[1] + 1]
        losses = [
            F.cross_entropy(x[:, : following.shape[1]].mT, following, reduction="sum")
            for x in (found, expected)
        ]
        for ending, loss in zip(("", OF_PYTORCH), losses, strict=True):
            self.count(f"perplexity{ending}", loss, following.numel())
        return float(losses[1] - losses[0]) / max(following.numel(), 1)

    def figures(self) -> dict[str, float]:
        found = {name: math.exp(min(loss, 700)) for name, loss in super().figures().items()}
        ratio = found and {"perplexity_ratio": found["perplexity"] / found["perplexity_pytorch"]}
        return found | ratio


class Own(Measure):
    """A user's `function(expected, found)`, or one that also takes the label. More is better."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function, parameters = function, inspect.signature(function).parameters.values()
        self._takes_label = sum(each.default is each.empty for each in parameters) > 2
        name = getattr(function, "__name__", "")
        self._name = name if name.isidentifier() else "score"

    def add(self, expected: Any, found: Any, sample: Sample) -> float:
        score = float(self._function(expected, found, *[sample.label] * self._takes_label))
        self.count(self._name, score)
        return score


MEASURES: dict[str, Callable[[], Measure]] = {
    "top-k": TopK,
    "cosine": Cosine,
    "rank": Rank,
    "masks": Masks,
    "words": Words,
    "perplexity": Perplexity,
}
Choice = str | Callable[..., Any] | None
"""A name, a function, or what makes a `Measure` from no arguments."""
_BY_HEAD = {
    "Classification": ["top-k"], "MaskedLM": ["top-k"], "QuestionAnswering": ["top-k"],
    "SemanticSegmentation": ["masks"], "CTC": ["words"], "CausalLM": ["perplexity", "top-k"],
    "LMHeadModel": ["perplexity", "top-k"],
}  # fmt: skip


def _usual(model: Any, output: Tensor) -> list[str]:
    """By the head that a `transformers` class is named for, and else by the output's shape."""
    if output.dim() < 2 or output.shape[1:].numel() == 1:
        return ["rank"]
    names = (type(module).__name__ for module in getattr(model, "modules", list)())
    heads = (found for name in names for head, found in _BY_HEAD.items() if head in name)
    return next(heads, ["cosine", "top-k"] if output.dim() == 2 else ["cosine"])


def require_known(choice: Choice) -> None:
    if not (choice is None or callable(choice) or choice in MEASURES):
        hint = did_you_mean(str(choice), [*MEASURES])
        raise InvalidInputError(
            f"Unknown measure {choice!r}.{hint} Use one of {', '.join(MEASURES)}, or a function."
        )


def measures_for(choice: Choice, model: Any, outputs: Any) -> list[Measure]:
    if callable(choice):
        is_factory = inspect.isclass(getattr(choice, "func", choice))
        return [choice() if is_factory else Own(choice)]
    return [
        MEASURES[name]() for name in ([choice] if choice else _usual(model, first_tensor(outputs)))
    ]
