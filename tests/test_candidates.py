"""A fit is no worse than not fitting, and keeps a gain that is really there."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, MCELoss, ReIDData, compare, evaluate_features
from mcekiss_torch.core.pairs import PairLabels
from mcekiss_torch.fitting import steps
from mcekiss_torch.fitting.folds import Fold
from mcekiss_torch.metric import Spectra

from .conftest import people


def gaussians(identities, images, noise, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.arange(identities).repeat_interleave(images)
    x = torch.randn(identities, len(noise), generator=generator)[ids]
    return x + noise * torch.randn(x.shape, generator=generator), ids


def scores(training, test):
    """mAP on the test rows of the default fit, and of the better plain distance."""
    (x, ids), found = test, {}
    for method in ("mce", "cosine", "euclidean"):
        metric, each = MCEKISS(method=method).fit(*training), np.arange(len(x))
        found[method] = evaluate_features(x, x, ids, ids, each, each, metric=metric).mean_ap
    return found["mce"], max(found["cosine"], found["euclidean"])


@pytest.mark.parametrize("identities", [30, 60, 99, 100])
def test_a_large_gain_is_kept_though_cosine_does_well_on_the_folds(identities):
    noise = torch.linspace(0.1, 1.9, 64)
    fitted, plain = scores(gaussians(identities, 4, noise, 0), gaussians(200, 4, noise, 1))
    assert fitted > 0.95 and plain < 0.8


@pytest.mark.parametrize(
    ("identities", "images", "width", "noise"),
    [(30, 4, 2, 0.03), (100, 4, 3, 0.03), (8, 50, 64, 1), (3, 50, 64, 1), (2, 9, 64, 1)],
)
def test_with_nothing_to_learn_a_plain_distance_is_kept(identities, images, width, noise):
    noise = torch.full((width,), noise)
    fitted, plain = scores(gaussians(identities, images, noise, 0), gaussians(100, 4, noise, 1))
    assert fitted > plain - 0.005


def test_five_digits_do_no_harm_to_the_other_five():
    x, digits = load_digits(return_X_y=True)
    fitted, plain = scores(*((x[rows], digits[rows]) for rows in (digits < 5, digits >= 5)))
    assert fitted > plain - 0.005


def test_a_network_that_was_trained_on_these_people_still_gains():
    x, ids, _ = people(60, 6, 48)
    new, new_ids, _ = people(200, 4, 48, seed=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(48, 256), nn.ReLU(), nn.Linear(256, 64))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        MCELoss()(network(x), ids).backward()
        optimizer.step()
    training = network(x).detach(), ids
    report = MCEKISS().fit(*training).report
    assert report.held_out["cosine"] > 0.99 and "a network was trained" in repr(report)
    fitted, plain = scores(training, (network(new).detach(), new_ids))
    assert fitted > plain


def test_cosine_is_a_method_even_with_nothing_to_train_on():
    x, ids, _ = people()
    unit = F.normalize(x)
    for form in ("auto", "psd", "indefinite"):
        metric = MCEKISS(method="cosine", form=form).fit(x, ids)
        assert_close(metric(x), 2 - 2 * unit @ unit.T, atol=1e-5, rtol=0)
    data = ReIDData(ids, features=x, roles=["query", "gallery"] * 80)
    results = compare(data, "cosine,euclidean")
    for method, rows in (("cosine", unit), ("euclidean", x)):
        expected = evaluate_features(rows[::2], rows[1::2], ids[::2], ids[1::2]).mean_ap
        assert results.mean(method)["mAP"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("log_length", [None, torch.zeros(())])
def test_weighing_turns_down_a_part_that_is_noise_and_keeps_the_spread(log_length):
    generator, ids = torch.Generator().manual_seed(0), torch.arange(160) // 4
    x = torch.randn(160, 16, generator=generator)
    x[:, :8] = 0.5 * x[:, :8] + torch.randn(40, 8, generator=generator)[ids]
    logs = torch.tensor([[0.0], [1.0]]).expand(2, 8)
    metric = MCEKISS.of(
        [Spectra(torch.eye(8)[None], logs, None, log_length) for _ in range(2)], "indefinite"
    )
    fold = Fold.of_unseen(None, x, PairLabels(ids))
    with torch.no_grad():
        correction = steps.weigh_parts([fold], [metric])
        weighed = steps.with_values(metric, steps.corrected(metric, [1.0, 1.0], correction))
        before, after = metric(x), weighed(x)
    assert fold.precision(after).mean() > fold.precision(before).mean() + 0.2
    assert float(after.std()) == pytest.approx(float(before.std()), rel=1e-3)
