import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, evaluate, evaluate_features, pair_threshold, rerank
from mcekiss_torch.core.names import FORMS
from mcekiss_torch.evaluation.neighbors import nearest

from .conftest import people


def looped_ranks(distances, query_ids, gallery_ids, query_cameras, gallery_cameras):
    for row, identity, camera in zip(distances, query_ids, query_cameras, strict=True):
        items = zip(row, gallery_ids, gallery_cameras, strict=True)
        kept = sorted(
            (d, i == identity) for d, i, c in items if i != -1 and (i, c) != (identity, camera)
        )
        if ranks := [rank for rank, (_, hit) in enumerate(kept, 1) if hit]:
            yield np.array(ranks)


@given(st.integers(0, 1000), st.sampled_from([2, 5, 1000]), st.sampled_from([1, 7, None]))
def test_scores_match_a_loop_with_ties_in_any_blocks(seed, levels, block_rows):
    random = np.random.default_rng(seed)
    distances = random.integers(levels, size=(15, 40)).astype(float) - 1
    distances[distances == 3] = np.inf
    labels = [random.integers(low, high, n) for low, high in ((-1, 6), (0, 3)) for n in (15, 40)]
    ranks = list(looped_ranks(distances, *labels))
    scores = evaluate(distances, *labels, block_rows=block_rows)
    assert (scores.queries, scores.skipped) == (len(ranks), 15 - len(ranks))
    np.testing.assert_allclose(
        scores.cmc, [np.mean([r[0] <= k for r in ranks]) for k in range(1, 51)]
    )
    assert scores.mean_ap == pytest.approx(
        np.mean([np.mean(np.arange(1, len(r) + 1) / r) for r in ranks])
    )
    assert scores.mean_inp == pytest.approx(np.mean([len(r) / r[-1] for r in ranks]))


def test_a_large_matrix_matches_scikit_learn():
    random = np.random.default_rng(0)
    distances, query, gallery = (
        random.random((60, 20000)),
        np.arange(60),
        random.integers(60, size=20000),
    )
    expected = np.mean([average_precision_score(gallery == i, -distances[i]) for i in query])
    assert evaluate(distances, query, gallery).mean_ap == pytest.approx(expected)


def test_a_constant_matrix_scores_as_badly_as_it_can():
    assert evaluate(torch.zeros(3, 3), [0, 1, 2], [0, 1, 2]).cmc[:3].tolist() == [0, 0, 1]


def test_a_gallery_shorter_than_the_largest_rank():
    scores = evaluate([[0.1, 0.5, 0.3], [0.4, 0.6, 0.2]], [1, 2], [1, 1, 2], [0, 0], [0, 1, 1])
    assert scores.cmc.tolist() == [0.5] + [1] * 49 and scores.mean_ap == 0.75
    assert "2 queries counted" in repr(scores) and "75.0%" in scores._repr_html_()


@pytest.mark.parametrize(("ap", "expected"), [("plain", 0.830357), ("trapezoid", 0.811012)])
def test_two_definitions_of_average_precision(ap, expected):
    scores = evaluate([range(7)], ["a"], list("aabacca"), ap=ap)
    assert (scores.mean_ap, scores.mean_inp, scores.ap) == (
        pytest.approx(expected, abs=1e-6),
        4 / 7,
        ap,
    )


def test_the_camera_rule_is_named_when_it_leaves_no_match():
    distances = [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="camera rule"):
        evaluate(distances, [0, 1], [0, 1], [0, 0], [0, 0])
    scores = evaluate(distances, [0, 1], ["0", "1"])
    assert scores.cmc[0] == scores.mean_ap == 1


def test_junk_never_matches_junk_and_groups_never_match_themselves():
    scores = evaluate([[0, 1, 2], [0, 1, 2]], ["unknown", "a"], ["unknown", "", "a"])
    assert (scores.queries, scores.skipped, scores.cmc[0]) == (1, 1, 1)
    grouped = evaluate([[0, 1, 2]], ["a"], list("aba"), query_groups=[5], gallery_groups=[5, 5, 6])
    assert grouped.mean_ap == 0.5


@pytest.mark.parametrize("gallery", [[0, 1, 2], [0, -1, 2]])
def test_nan_is_refused_and_its_rows_named(gallery):
    distances = torch.ones(3, 3)
    distances[1, 1] = distances[2] = math.nan
    with pytest.raises(ValueError, match="NaN in rows 1, 2"):
        evaluate(distances, [0, 1, 2], gallery)
    with pytest.raises(ValueError, match="query features hold NaN or infinity in rows 1, 2"):
        evaluate_features(distances, torch.eye(3), [0, 1, 2], gallery)


def test_mismatched_arguments_are_refused():
    with pytest.raises(ValueError, match="expected 3 gallery ids"):
        evaluate(torch.ones(2, 3), [0, 1], [0, 1])
    with pytest.raises(ValueError, match="for both"):
        evaluate(torch.ones(2, 2), [0, 1], [0, 1], [0, 0])
    with pytest.raises(ValueError, match="no query's id"):
        evaluate(torch.ones(2, 2), [0, 1], [2, 3])


def dense_rerank(distances, queries, k1, k2, weight=0.3):
    low = distances.min(1, keepdims=True)
    scaled = (distances - low) / (distances.max(1, keepdims=True) - low)
    order = np.argsort(np.where(np.eye(len(scaled)), -1, scaled), 1)

    def reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    v = np.zeros_like(scaled)
    for i in range(len(v)):
        own = reciprocal(i, k1)
        halves = [reciprocal(j, round(k1 / 2)) for j in own]
        members = list(own.union(*(h for h in halves if 3 * len(h & own) > 2 * len(h))))
        v[i, members] = np.exp(-scaled[i, members]) / np.exp(-scaled[i, members]).sum()
    v = v[order[:, :k2]].mean(1)
    overlap = np.minimum(v[:queries, None], v[queries:]).sum(2)
    return (1 - weight) * (1 - overlap / (2 - overlap)) + weight * scaled[:queries, queries:]


@given(
    st.integers(0, 1000),
    st.sampled_from([None, *FORMS]),
    st.sampled_from([(20, 6), (7, 1), (3, 6), (99, 2)]),
)
def test_reranking_matches_the_dense_definition(seed, form, sizes):
    x, _, _ = people(15, 4, 8, seed, torch.float64)
    metric = form and MCEKISS(method="kiss", form=form).fit(*people(6, 4, 8, dtype=torch.float64))
    distances = metric(x).detach() if metric else (x[:, None] - x).square().sum(2)
    actual = rerank(x[:20], x[20:], metric, k1=sizes[0], k2=sizes[1])
    np.testing.assert_allclose(actual, dense_rerank(distances.numpy(), 20, *sizes), atol=1e-9)


def test_reranking_survives_identical_rows():
    assert rerank(torch.ones(3, 4), torch.ones(40, 4)).isfinite().all()


@pytest.mark.parametrize("reranked", [False, True])
@pytest.mark.parametrize("block_rows", [1, 7, None])
def test_scoring_from_features_equals_scoring_the_matrix(reranked, block_rows):
    x, ids, cameras = people(seed=3, dtype=torch.float64)
    metric = MCEKISS(method="kiss").fit(*people(8))
    q, g = x[::4], x[1::2]
    labels = ids[::4], ids[1::2], cameras[::4], cameras[1::2]
    expected = evaluate(rerank(q, g, metric) if reranked else metric(q, g), *labels)
    scores = evaluate_features(q, g, *labels, metric=metric, rerank=reranked, block_rows=block_rows)
    assert scores.summary() == pytest.approx(expected.summary())


@pytest.mark.parametrize(("queries", "size", "k"), [(1, 5, 9), (3, 4001, 10), (300, 40001, 21)])
def test_nearest_neighbours_are_exact(queries, size, k):
    x = torch.randn(queries + size, 4, generator=torch.Generator().manual_seed(0)).double()
    values, index = nearest(x[:queries], x[queries:].tensor_split(2), k)
    expected = (x[:queries] @ x[queries:].T).topk(min(k, size))
    assert_close((values, index), tuple(expected))


def test_pair_threshold():
    threshold, true_accepts = pair_threshold([1, 2, 3, 6], [4, 5, 7, 8], 0)
    assert 3 <= threshold < 4 and true_accepts == 0.75
    assert pair_threshold([1, 2, 3, 6], [4, 5, 7, 8], 0.5) == (6, 1)
    distances = torch.tensor([[1.0, 2, 3, 6], [4, 5, 7, 8]], requires_grad=True)
    assert pair_threshold(*distances, 0.5) == (6, 1)
