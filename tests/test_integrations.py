import faiss
import numpy as np
import onnxruntime
import pytest
import torch
from pytorch_metric_learning import losses, miners, reducers
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, Gallery, MCELoss
from mcekiss_torch.core.names import FORMS
from mcekiss_torch.integrations import pml
from mcekiss_torch.integrations.sklearn import MCEKISSTransformer

from .conftest import people


@pytest.mark.parametrize("miner", [None, miners.BatchHardMiner(), miners.MultiSimilarityMiner()])
def test_pml_loss_equals_ours(miner):
    x, ids, _ = people(6)
    mined = miner and miner(x, ids)
    value = pml.MCELoss()(x, ids, mined)
    assert value > 0
    assert_close(value, MCELoss()(x, ids, mined))


@pytest.mark.parametrize("softness", [0, None])
def test_pml_reducers_get_each_term_and_stats_are_recorded(softness):
    x, ids, _ = people(6)
    ours, weights = MCELoss(softness=softness), torch.eye(6)
    reducer = reducers.ClassWeightedReducer
    shares = [pml.MCELoss(softness=softness, reducer=reducer(w))(x, ids) for w in weights]
    assert_close(sum(shares), ours(x, ids))
    assert len({share.item() for share in shares}) == 6
    loss = pml.MCELoss(softness=softness, collect_stats=True)
    loss(x, ids)
    assert (loss.anchors, loss.error_rate) == (24, ours.stats.error_rate)
    assert not hasattr(pml.MCELoss(), "anchors")
    empty = loss(x.requires_grad_(), torch.arange(24))
    assert empty == 0 and empty.requires_grad and loss.anchors == 0


def test_cross_batch_memory_leaves_out_self_pairs():
    x, ids, _ = people(6)
    memory = pml.CrossBatchMemory(pml.MCELoss(), 16, memory_size=100)
    assert_close(memory(x, ids), MCELoss()(x, ids))
    rows = (x + 0.1).requires_grad_()
    memory(rows, ids).backward()
    assert rows.grad.isfinite().all() and rows.grad.any()


def test_junk_is_nobody_to_a_miner_or_a_memory():
    x, ids, _ = people(6)
    labels, named = torch.where(ids == 5, -1, ids), ids < 5
    expected, every_pair = MCELoss()(x[named], ids[named]), miners.PairMarginMiner(-9, 9)
    assert_close(pml.MCELoss()(x, labels, every_pair(x, labels)), expected)
    assert_close(pml.CrossBatchMemory(pml.MCELoss(), 16, memory_size=100)(x, labels), expected)


@pytest.mark.parametrize("form", FORMS)
def test_pml_distance_serves_miners_and_losses(form):
    x, ids, _ = people(12)
    metric = MCEKISS(form=form).fit(x, ids)
    distance, squared = pml.MCEKISSDistance(metric), metric(x)
    assert_close(distance(x) * distance(x).abs(), squared)
    assert_close(
        distance.pairwise_distance(x[:9], x[9:18]),
        distance(x[:9], x[9:18]).diagonal(),
        atol=1e-3,
        rtol=1e-3,
    )
    anchors, positives, negatives = miners.BatchHardMiner(distance=distance)(x, ids)
    assert torch.equal(negatives, squared.masked_fill(ids[:, None] == ids, torch.inf).argmin(1))
    losses.TripletMarginLoss(5.0, distance=distance)(
        x, ids, (anchors, positives, negatives)
    ).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in metric.parameters())


def test_scikit_learn_checks():
    results = check_estimator(MCEKISSTransformer(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def test_scikit_learn_random_states_and_classes_of_minus_one():
    x, ids, _ = (t.numpy() for t in people(2, 30))
    expected = MCEKISSTransformer(random_state=3).fit_transform(x, ids)
    signed = MCEKISSTransformer(random_state=np.int64(3)).fit(x, 2 * ids - 1)
    np.testing.assert_array_equal(signed.transform(x), expected)
    drawn = [MCEKISSTransformer(random_state=np.random.RandomState(3)).fit(x, ids) for _ in "ab"]
    assert drawn[0].metric_.settings.seed == drawn[1].metric_.settings.seed != 0


def test_scikit_learn_pipeline():
    x, ids, _ = (t.numpy() for t in people(40, 6))
    scores = [
        make_pipeline(*first, KNeighborsClassifier(1))
        .fit(x[::2], ids[::2])
        .score(x[1::2], ids[1::2])
        for first in ([], [MCEKISSTransformer()])
    ]
    assert scores[1] > scores[0] + 0.2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("method", "form"), [*(("mce", form) for form in FORMS), ("mce-paper", "indefinite")]
)
def test_onnx_and_faiss_give_our_ranking(method, form, tmp_path):
    x, ids, _ = people(12, 4, 900)
    metric = MCEKISS(
        method=method,
        form=form,
        parts=[(0, 850), (800, 900)],
        pca=None if method == "mce" else 20,
        rank=9,
    )
    frozen = metric.fit(x, ids).freeze()
    assert not list(frozen.parameters())
    torch.onnx.export(
        frozen,
        (x[:3],),
        tmp_path / "metric.onnx",
        input_names=["features"],
        dynamic_shapes=[{0: "rows"}],
        verbose=False,
    )
    new = people(20, 4, 900, seed=1)[0]
    session = onnxruntime.InferenceSession(tmp_path / "metric.onnx")
    queries, gallery = session.run(None, {"features": new.numpy()})
    assert_close((torch.tensor(queries), torch.tensor(gallery)), frozen(new), rtol=1e-3, atol=1e-3)
    index = faiss.IndexFlatIP(gallery.shape[1])
    index.add(gallery[10:])
    expected = Gallery(metric).add(new[10:]).search_features(new[:10], 5)[1]
    np.testing.assert_array_equal(index.search(queries[:10], 5)[1], expected)
