"""Trained and later images score alike, and verdicts keep their promises."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, Gallery, MCELoss, ReIDData, ReIDModel, compare, demo_data
from mcekiss_torch import make_descriptor as describe
from mcekiss_torch.core.choice import Choices, fit_weights
from mcekiss_torch.core.names import METHODS
from mcekiss_torch.evaluation.shortlists import Shortlist, identity_distances
from mcekiss_torch.fitting import offsets, recipe
from mcekiss_torch.integrations.sklearn import MCEKISSTransformer

from .conftest import people

PAPER = describe("paper")


def verdicts(gallery, rows):
    return np.array([result.verdict for result in gallery.search_each(rows, k=1)])


@pytest.fixture(scope="module")
def uneven():
    """20 people are trained on with one photo and 70 with three. The fourth photos are queries."""
    data = demo_data(90, 4)
    x, ids, photo = PAPER(data.pixels), np.arange(360) // 4, np.arange(360) % 4
    rows = np.flatnonzero(photo < np.where(ids < 20, 1, 3))
    plain = MCEKISS(method="cosine").fit(x[rows], ids[rows])(x[3::4], x[rows])
    return x[rows], ids[rows], x[3::4], ids[rows][plain.argmin(1)] == np.arange(90)


def test_people_with_one_photo_are_found_as_well_as_with_no_metric(uneven):
    x, ids, queries, plain = uneven
    metric = MCEKISS(parts=PAPER.parts).fit(x, ids)
    found = Gallery(metric).add(x, ids).search_each(queries)
    right = np.array([int(result[0].id) for result in found]) == np.arange(90)
    assert right[:20].mean() > plain[:20].mean() + 0.2 and right.mean() > plain.mean()
    by_delta = ids[metric(queries, x).argmin(1)] == np.arange(90)
    assert by_delta[:20].mean() < right[:20].mean() - 0.2
    frozen = metric.freeze()
    products = frozen.query_vectors(queries) @ frozen.gallery_vectors(x).T
    assert products.argmax(1).tolist() == [result[0].index for result in found]


def test_so_are_they_through_scikit_learn(uneven):
    x, ids, queries, plain = uneven
    adapter = MCEKISSTransformer(parts=PAPER.parts).fit(x.numpy(), ids)
    index = NearestNeighbors(n_neighbors=1).fit(adapter.transform(x.numpy()))
    right = ids[index.kneighbors(adapter.transform(queries.numpy()))[1][:, 0]] == np.arange(90)
    by_delta = adapter.metric_(queries, x)
    assert right[:20].mean() > plain[:20].mean() and right.mean() > plain.mean()
    distances = torch.cdist(*(torch.from_numpy(adapter.transform(v.numpy())) for v in (queries, x)))
    ranks = [(d[:20] < d[:20, :20].diagonal()[:, None]).sum() for d in (distances, by_delta)]
    assert ranks[0] < 0.85 * ranks[1]


def test_a_closed_set_of_pairs_is_estimated_and_not_zero():
    assert compare(demo_data(60, 2), features="paper", train_ids="all").mean("mce")["rank1"] > 0.3


def test_a_photo_or_a_person_added_later_takes_no_names_away():
    data = demo_data(13, 14)
    x, ids, photo = PAPER(data.pixels), np.arange(182) // 14, np.arange(182) % 14
    trained, queries = (photo < 4) & (ids < 12), (photo > 4) & (ids < 12)
    metric = MCEKISS(parts=PAPER.parts).fit(x[trained], ids[trained])

    def named(rows):
        found = Gallery(metric).add(x[rows], ids[rows]).search_each(x[queries])
        return np.mean([r.identity == str(i) for r, i in zip(found, ids[queries], strict=True)])

    before = named(trained)
    assert before > 0.6
    for more in (np.arange(182) == 4, (ids == 12) & (photo < 4)):
        assert named(trained | more) > before - 0.06


def test_a_reencoded_copy_of_a_trained_image_is_named():
    data = demo_data(30, 3)
    rows = np.flatnonzero((np.arange(90) % 3 == 0) | (np.arange(90) >= 30))
    data = ReIDData(data.ids[rows], pixels=data.pixels[rows])
    gallery = Gallery(ReIDModel.fit(data, "paper", device="cpu")).add(data.pixels, data.ids)
    copies = []
    for pixels in data.pixels[:16]:
        file = io.BytesIO()
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((60, 160)).save(file, "jpeg")
        copies.append(Image.open(file))
    found = gallery.search_each(copies)
    assert [result.identity for result in found] == data.ids[:16].tolist()
    assert all(result[0].distance != 0 for result in found)


@pytest.fixture(scope="module")
def calibrated():
    x, ids, _ = people(400, 4)
    return MCEKISS(steps=0).fit(x, ids)


@pytest.mark.parametrize(("size", "images"), [(2, 2), (10, 1), (25, 4), (300, 1), (300, 4)])
def test_verdicts_hold_in_galleries_of_any_size(calibrated, size, images):
    named, lost = [], []
    for seed in range(2, 12):
        x, ids, _ = people(size, images + 1, seed=seed)
        later = torch.arange(len(x)) % (images + 1) == 0
        gallery = Gallery(calibrated).add(x[~later], ids[~later])
        named += list(verdicts(gallery, people(150, 1, seed=100 + seed)[0]) == "known")
        lost += list(verdicts(gallery, x[later]) == "new")
    assert 0.05 < np.mean(named) < (0.15 if size <= 10 else 0.13) and np.mean(lost) <= 0.1
    assert gallery.search(x[0]).caveat is None


@pytest.mark.parametrize("method", ["kiss", "xqda"])
def test_skewed_distances_keep_the_rate_in_a_gallery_larger_than_their_training(method):
    named = []
    for seed in range(3):
        x, ids, _ = people(60, 2, seed=seed)
        metric = MCEKISS(method=method).fit(x, ids, false_accept_rate=0.1)
        others = people(900, 1, seed=50 + seed)[0]
        named += list(verdicts(Gallery(metric).add(others[:300]), others[300:]) == "known")
    assert 0.07 < np.mean(named) < 0.13


def test_probabilities_match_the_observed_shares(calibrated):
    x, ids, _ = people(600, 3, seed=1)
    enrolled = (torch.arange(1800) % 3 > 0) & (ids < 300)
    found = Gallery(calibrated).add(x[enrolled], ids[enrolled]).search_each(x[::3])
    chances = np.array([result.candidates[0].probability for result in found])
    right = np.array([result.candidates[0].id == str(i) for i, result in enumerate(found)])
    assert np.abs(np.bincount((10 * chances).astype(int), chances - right)).sum() / 600 < 0.07
    assert chances[right].mean() > chances[~right].mean() + 0.3
    for result in found:
        own = [candidate.probability for candidate in result.candidates]
        assert own == sorted(own, reverse=True) and sum(own) < 1 + 1e-9
        assert (result.identity is not None) == (result.verdict == "known")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [3, 8])
def test_a_few_individuals_get_names_and_a_word_on_their_certainty(method, count):
    generator = torch.Generator().manual_seed(0)
    ids = torch.arange(count + 40).repeat_interleave(12)
    x = torch.randn(count + 40, 12, generator=generator)[ids]
    x += 0.2 * torch.randn(x.shape, generator=generator)
    trained = (ids < count) & (torch.arange(len(x)) % 12 < 8)
    metric = MCEKISS(method=method).fit(x[trained], ids[trained], false_accept_rate=0.1)
    gallery, later = Gallery(metric).add(x[trained], ids[trained]), (ids < count) & ~trained
    found = gallery.search_each(x[later])
    assert [int(result.candidates[0].id) for result in found] == ids[later].tolist()
    # Fitted on two identities, these have one direction to tell a third by, so they stay unsure.
    if count > 3 or method not in ("kiss", "mce-paper", "xqda"):
        assert np.mean([result.verdict == "known" for result in found]) > 0.6
    assert (verdicts(gallery, x[ids >= count]) == "known").mean() < 0.35
    assert count > 3 or "too few" in found[0].caveat


@pytest.mark.parametrize("method", ["kiss", "mce-paper", "xqda", "mce"])
def test_three_individuals_are_named_from_images_and_few_strangers_are(method):
    x = PAPER(demo_data(24, 12).pixels).view(24, 12, -1)
    ids, named, strangers = torch.arange(24) // 8, [], []
    for known in torch.arange(12).split(3):
        rows = x[known, :8].flatten(0, 1)
        metric = MCEKISS(method=method, parts=PAPER.parts).fit(rows, ids, false_accept_rate=0.1)
        gallery = Gallery(metric).add(rows, ids)
        found = gallery.search_each(x[known, 8:].flatten(0, 1))
        named += [result.identity == str(i // 4) for i, result in enumerate(found)]
        strangers += list(verdicts(gallery, x[12:].flatten(0, 1)) == "known")
    assert np.mean(named) > 0.3 and np.mean(strangers) < 0.2


def test_kiss_names_few_strangers_among_its_own_training_images():
    data = demo_data(160, 2)
    x = PAPER(data.pixels)
    metric = MCEKISS(method="kiss").fit(x[:120], data.ids[:120], false_accept_rate=0.1)
    assert (
        5 < (verdicts(Gallery(metric).add(x[:120], data.ids[:120]), x[120:]) == "known").sum() < 40
    )
    assert metric.freeze().embed(x).offsets is None


def test_a_calibration_is_dropped_when_the_parameters_move_and_can_be_made_again():
    (x, ids, _), strangers = people(100), people(600, 1, seed=2)[0]
    metric = MCEKISS().fit(x, ids)
    assert metric.double().float().calibration is not None
    optimizer = torch.optim.Adam(metric.parameters(), 0.01)
    MCELoss(metric)(x, ids).backward()
    optimizer.step()
    loaded = MCEKISS()
    loaded.load_state_dict(metric.state_dict())
    for stale in (metric, loaded):
        found = Gallery(stale).add(x, ids).search(strangers[0])
        assert (stale.calibration, found.verdict, found.is_new) == (None, "unsure", None)
        assert found.candidates[0].probability is None and "calibrate" in found.caveat
    metric.calibrate(*people(150, seed=1), false_accept_rate=0.2)
    assert 0.13 < (verdicts(Gallery(metric).add(x, ids), strangers) == "known").mean() < 0.27
    with pytest.raises(ValueError, match="three or more"):
        metric.calibrate(*people(2))


def test_a_rate_or_a_size_that_the_data_cannot_support_is_flagged():
    assert "too few" in MCEKISS().fit(*people(12), false_accept_rate=0.01).calibration.caveat(12)
    calibration = MCEKISS().fit(*people(40)).calibration
    assert calibration.caveat(40) is None and "extrapolated" in calibration.caveat(4000)


@given(st.lists(st.integers(0, 4), min_size=3, max_size=12), st.integers(0, 99))
def test_identity_distances_against_a_loop(ids, seed):
    identity, width = torch.tensor(ids), 0.3
    distances = torch.randn(2, len(ids), generator=torch.Generator().manual_seed(seed)).double()
    distances[1, 0] = torch.inf
    for row, found in zip(distances, identity_distances(distances, identity, width), strict=True):
        for person, value in enumerate(found):
            own = row[(identity == person) & row.isfinite()]
            expected = -width * (-own / width).exp().mean().log() if len(own) else torch.inf
            assert float(value) == pytest.approx(float(expected))


@given(st.integers(1, 80), st.floats(1e-3, 1e3), st.floats(-50, 50))
def test_a_lead_does_not_depend_on_the_distances_units(size, scale, shift):
    distances = torch.randn(3, size, generator=torch.Generator().manual_seed(size)).double()
    moved = Shortlist.of(scale * distances + shift).leads(shift, scale)
    assert_close(moved, Shortlist.of(distances).leads(0, 1), rtol=1e-6, atol=1e-6)


def test_fitted_choice_weights_recover_those_that_made_the_choices():
    generator, true = torch.Generator().manual_seed(0), torch.tensor([2.0, -1.0])
    features = torch.randn(4000, 2, 5, generator=generator)
    picked = (true @ features).softmax(1).multinomial(1, generator=generator)
    right = torch.arange(5) == picked
    choices = Choices(features.transpose(0, 1), torch.ones_like(right), right, torch.ones(4000))
    assert_close(fit_weights([choices], 0 * true, torch.full((2,), 9.0)), true, atol=0.1, rtol=0)


def test_a_cohort_row_is_what_a_regression_on_other_identities_explains():
    x, ids, _ = people(6, 3, 30, dtype=torch.float64)
    found, size = offsets._unexplained(x, ids, x), x.square().sum(1).mean().sqrt()
    rows = torch.cat([x / size, torch.ones(18, 1)], 1)
    for i in range(18):
        others = rows[ids != ids[i]]
        ridge = others @ others.T + recipe.COHORT_RIDGE * torch.eye(15)
        left = rows[i] - torch.linalg.solve(ridge, others @ rows[i]) @ others
        assert_close(found[i], left[:-1] * size, atol=1e-6, rtol=1e-5)
