"""Each measure, against figures that are worked out apart from it."""

import math

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hexport import InvalidInputError
from hexport.evaluation import judging
from hexport.evaluation.samples import Sample, samples_of


def figures(measure, *cases):
    """Each case has PyTorch's output, the file's, and perhaps a label."""
    answered = [(Sample(found, *label), expected) for expected, found, *label in cases]
    return judging.tally(answered, lambda found: found, measure, None).figures()


def scores(*ids, classes=8):
    return F.one_hot(torch.tensor(ids), classes).float()


def test_top_k():
    order = torch.arange(8.0)[None]
    found = figures(
        "top-k", (order, order, 7), (order, order.roll(-1), 7), (order, order.roll(-2), 5)
    )
    assert found["top1_agreement"] == found["top5_agreement"] == 1 / 3
    assert found["top1_accuracy"] == found["top1_accuracy_pytorch"] == 2 / 3
    second = torch.tensor([[0, 1, 2, 3, 4, 5, 9, 7.0]])
    assert figures("top-k", (order, second))["top5_agreement"] == 1


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=20))
def test_rank_correlation_is_spearmans_with_ties(pairs):
    pairs += [(0, 0), (1, 2), (2, 1)]
    found = figures(None, *(torch.tensor(pair).float()[:, None] for pair in pairs))
    expected = scipy.stats.spearmanr(*zip(*pairs, strict=True)).statistic
    assert found["rank_correlation"] == pytest.approx(expected)


def test_cosine_leaves_the_padding_out():
    expected, found = torch.randn(2, 1, 6, 16)
    sample = Sample(torch.zeros(1, 6), tokens=4)
    answered = judging.beside(lambda _: expected, [sample])
    cosine = judging.tally(answered, lambda _: found, None, None).figures()["cosine"]
    means = (x[:, :4].mean(1) for x in (expected, found))
    assert cosine == pytest.approx(F.cosine_similarity(*means).item())


def test_mask_overlap():
    expected, found = (scores(*ids).T.reshape(1, 8, 2, 2) for ids in ((0, 0, 1, 1), (0, 1, 1, 1)))
    measured = figures("masks", (expected, found, [[0, 255], [1, 1]]))
    assert measured["mask_overlap"] == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert measured["label_overlap"] == 1


def test_word_error_merges_repeats_and_drops_blanks():
    expected, found = scores(1, 1, 0, 1, 2, 3)[None], scores(1, 0, 1, 1, 4, 0)[None]
    measured = figures("words", (expected, found, "1 1 4"))
    assert measured["word_error"] == 2 / 4
    assert measured["word_error_on_labels"] == 0
    assert measured["word_error_on_labels_pytorch"] == 2 / 3


def test_perplexity():
    tokens, logits = torch.tensor([[1, 5, 2, 7]]), torch.randn(1, 4, 8)
    found = figures("perplexity", (torch.zeros(1, 4, 8), logits, tokens))
    expected = F.cross_entropy(logits[0, :3], tokens[0, 1:]).exp().item()
    assert (found["perplexity"], found["perplexity_ratio"]) == pytest.approx(
        (expected, expected / 8)
    )


def test_a_function_of_the_users():
    def near(expected, found, label):
        return abs(found - expected).item() < label

    one = torch.ones(1)
    assert figures(near, (one, one * 2, 3), (one, one * 5, 3))["near"] == 0.5
    assert figures(lambda a, b: b - a, (one, one * 3))["score"] == 2


def test_an_aim_knows_which_way_is_better():
    found = {"top1_agreement": 0.98, "word_error": 0.02, "cosine": math.nan}
    assert not judging.missed({"top1_agreement": 0.98, "word_error": 0.03}, found)
    assert (
        len(judging.missed({"top1_agreement": 0.99, "word_error": 0.01, "cosine": 0}, found)) == 3
    )
    with pytest.raises(InvalidInputError, match="top1_agreement"):
        judging.missed({"top1": 1}, found)


@pytest.mark.parametrize(("count", "message"), [(1, "only 1 labels"), (3, "more labels")])
def test_labels_must_be_as_many_as_the_samples(count, message):
    with pytest.raises(InvalidInputError, match=message):
        list(samples_of([torch.ones(1)] * 2, [0] * count))
