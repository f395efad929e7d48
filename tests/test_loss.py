import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, MCELoss, evaluate_features
from mcekiss_torch.core.pairs import PairLabels
from mcekiss_torch.metric.loss import mce_terms

from .conftest import people

LOSSES = {
    "plain": MCELoss,
    "hard": lambda: MCELoss(softness=0),
    "soft": lambda: MCELoss(softness=0.02),
    "joint": lambda: MCELoss(MCEKISS(16)),
}
each_loss = pytest.mark.parametrize("make", LOSSES.values(), ids=LOSSES)


def value_and_gradient(loss, x, *arguments, **options):
    x = x.detach().requires_grad_()
    value = loss(x, *arguments, **options)
    value.backward()
    return value, x.grad


@pytest.mark.parametrize("hard", [False, True])
def test_criterion_matches_a_loop(hard):
    ids = torch.tensor([0, 0, 0, 1, 1, 2])
    distances = torch.rand(6, 6, generator=torch.Generator().manual_seed(0)).double()
    errors = []
    for i in range(5):
        own = [distances[i, j].item() for j in range(6) if ids[j] == ids[i] and j != i]
        others = distances[i, ids != ids[i]].tolist()
        soft = [d + 0.2 * math.log(sum(math.exp(-other / 0.2) for other in others)) for d in own]
        errors += [max(own) - min(others)] if hard else soft
    expected = sum(1 / (1 + math.exp(0.5 - 3 * h)) for h in errors) / len(errors)
    actual = mce_terms(distances, *PairLabels(ids).masks(), 3, 0.5, softness=0 if hard else 0.2)
    assert actual.mean().item() == pytest.approx(expected)


@pytest.mark.parametrize("noise", [0, 0.7, 9])
def test_the_default_softens_with_its_errors_and_faces_both_ends_negatives(noise):
    ids, generator = torch.arange(24) // 3, torch.Generator().manual_seed(0)
    x = (torch.eye(8)[ids] + noise * torch.randn(24, 8, generator=generator) / 3).double()
    cosines = F.normalize(x) @ F.normalize(x).T
    pairs = [(i, j) for i in range(24) for j in range(24) if ids[i] == ids[j] and i != j]
    share = sum(bool(cosines[i, j] <= cosines[i, ids != ids[i]].max()) for i, j in pairs) / 48
    width, rows = 0.005 + 0.25 * share**2, x.clone().requires_grad_()
    squares = 2 - 2 * F.normalize(rows) @ F.normalize(rows).T
    unit = squares[ids[:, None] != ids].mean() / 2
    distances = squares / ((squares.abs() + 1e-3 * unit) * unit).sqrt()
    rivals = [-width * (-distances[i, ids != ids[i]] / width).logsumexp(0) for i in range(24)]
    errors = torch.stack([distances[i, j] - min(rivals[i], rivals[j]) for i, j in pairs])
    (expected := (5 * errors - 1).sigmoid().mean()).backward()
    assert_close(value_and_gradient(MCELoss(), x, ids), (expected, rows.grad))
    assert (share == 0) == (noise == 0) and (share > 0.8) == (noise == 9)


def test_no_softness_is_the_papers_criterion():
    x, ids, _ = people(4, dtype=torch.float64)
    (positive, negative), distances = PairLabels(ids).masks(), torch.cdist(*[F.normalize(x)] * 2)
    distances *= (2 / distances[negative].square().mean()).sqrt()
    errors = (distances * positive).amax(1) - distances.where(negative, 9).amin(1)
    assert_close(
        MCELoss(softness=0, xi=2)(x, ids), (2 * errors).sigmoid().mean(), rtol=2e-3, atol=0
    )


def test_plain_loss_has_no_state_and_sees_only_directions():
    x, ids, _ = people(4, dtype=torch.float64)
    loss = MCELoss()
    assert not loss.state_dict()
    assert_close(loss(x * torch.arange(1, 17)[:, None], 900 - 7 * ids), loss(x, ids))
    assert loss(x, [f"person {i}" for i in ids]) == loss(x, ids)
    assert torch.autograd.gradcheck(lambda rows: loss(rows, ids), x.requires_grad_())


@each_loss
@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [0, 0, 0, 0], [0], [], [-1, -1, 0]])
def test_degenerate_batches_give_an_attached_zero(make, labels):
    value, gradient = value_and_gradient(make(), people()[0][: len(labels)], torch.tensor(labels))
    assert value.shape == () and value == 0 and not gradient.any()


@each_loss
def test_zero_and_repeated_rows_have_finite_gradients(make):
    x, ids, _ = people(3)
    x[0], x[1], x[5] = 0, x[2], x[2]
    assert all(t.isfinite().all() for t in value_and_gradient(make(), x, ids))


@each_loss
def test_listed_pairs_and_references(make):
    x, ids, _ = people(4)
    loss, (positive, negative) = make(), PairLabels(ids).masks()
    listed = (*positive.nonzero().T, *negative.nonzero().T)
    triplets = tuple((positive[:, :, None] & negative[:, None]).nonzero().T)
    for indices in (listed, triplets):
        assert_close(loss(x, None, indices), loss(x, ids))
        assert_close(loss(x, ids, indices, x.clone(), ids), loss(x, ids))
    empty = torch.tensor([], dtype=torch.long)
    for indices in ((empty,) * 3, (empty,) * 4, (*listed[:2], empty, empty)):
        assert value_and_gradient(loss, x, ids, indices)[0] == 0
    assert loss(x[::2], ids[::2], ref_emb=x[1::2], ref_labels=ids[1::2]) > 0


def test_cameras_drop_pairs_within_one():
    x, ids, _ = people(4)
    assert MCELoss()(x, ids, cameras=ids) == 0


@each_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_matches_float32(make, dtype):
    x, ids, _ = people(8)
    x, loss = (300 * x).to(dtype), make()
    expected, slope = value_and_gradient(loss, x.float(), ids)
    scaler, rows = torch.amp.GradScaler("cpu"), x.clone().requires_grad_()
    with torch.autocast("cpu", dtype):
        value = loss(rows, ids)
    scaler.scale(value).backward()
    assert torch.equal(value, expected)
    assert_close(rows.grad.float() / scaler.get_scale(), slope, rtol=1e-2, atol=1e-9)
    assert all(p.dtype == p.grad.dtype == torch.float32 for p in loss.parameters())


@pytest.mark.parametrize("make", [*LOSSES.values(), lambda: MCELoss(MCEKISS().fit(*people()))])
def test_compiles_without_a_graph_break(make):
    x, ids, _ = people(4)
    loss = make()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(value_and_gradient(compiled, x, ids), value_and_gradient(loss, x, ids))


@each_loss
def test_training_improves_the_ranking_of_new_people(make):
    x, ids, _ = people(100)
    new, new_ids, _ = people(80, 2, seed=1)
    loss, network = make(), nn.Linear(16, 16, bias=False)
    nn.init.eye_(network.weight)

    def mean_ap():
        z = F.normalize(network(new)).detach()
        return evaluate_features(
            z[::2], z[1::2], new_ids[::2], new_ids[1::2], metric=loss.metric
        ).mean_ap

    before, optimizer = (
        mean_ap(),
        torch.optim.Adam([*network.parameters(), *loss.parameters()], 0.02),
    )
    for _ in range(60):
        optimizer.zero_grad()
        loss(network(x), ids).backward()
        optimizer.step()
    assert mean_ap() > before + 0.3
    assert all(p.grad.any() for p in loss.parameters())


def test_stats_count_the_anchors_in_error():
    angles = torch.tensor([0.0, 10, 90, 60, 70, 180, 5]).deg2rad()
    x, ids = torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0, 0, 1, 1, 2, -1])
    loss = MCELoss()
    assert loss.stats is None
    loss(x, ids)
    same = 2 - 2 * torch.tensor([10.0, 90, 80, 10]).deg2rad().cos().mean().item()
    assert loss.stats[:3] == pytest.approx((5, 0.6, same)) and not loss.state_dict()
    assert loss.stats.different_distance > same and copy.deepcopy(loss).stats is None


@each_loss
def test_stats_tell_a_broken_sampler_from_a_perfect_network(make):
    loss, ids = make(), torch.arange(8) // 2
    loss(torch.eye(16)[ids], ids)
    assert loss.stats[:2] == (8, 0)
    for count in (8, 0):
        loss(torch.eye(16)[:count], torch.arange(count))
        assert loss.stats.anchors == 0 and math.isnan(loss.stats.error_rate)


def test_wrong_arguments_are_refused():
    x, ids, _ = people(2)
    with pytest.raises(ValueError, match="one label per row"):
        MCELoss()(x, ids[:3])
    with pytest.raises(ValueError, match="expected labels"):
        MCELoss()(x)


@each_loss
def test_junk_takes_part_in_no_listed_pair(make):
    x, ids, _ = people(5)
    mined = PairLabels(ids).masks()
    listed = (*mined[0].nonzero().T, *mined[1].nonzero().T)
    labels, loss = torch.where(ids == 4, -1, ids), make()
    for indices in (listed, mined):
        assert_close(loss(x, labels, indices), loss(x[:16], ids[:16]))


def test_standardized_distances_have_no_scale_and_no_offset():
    x, ids, _ = people(4, dtype=torch.float64)
    positive, negative = PairLabels(ids).masks()
    distances = torch.cdist(*[F.normalize(x)] * 2).square()
    expected = mce_terms(
        distances / distances[negative].std(correction=0), positive, negative, 2
    ).mean()
    assert_close(MCELoss(standardize=True, softness=0, xi=2)(x, ids), expected, rtol=1e-3, atol=0)
