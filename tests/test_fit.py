"""What `fit` decides, and the inputs that it must survive or refuse."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, MCELoss, evaluate_features
from mcekiss_torch.core.names import METHODS
from mcekiss_torch.fitting import steps

from .conftest import people


def mean_ap(metric, width, scale=1):
    x, ids, _ = people(80, 2, width, seed=99)
    x = x * scale
    return evaluate_features(x[::2], x[1::2], ids[::2], ids[1::2], metric=metric).mean_ap


@pytest.mark.parametrize(
    ("identities", "width"), [(3, 16), (6, 16), (40, 16), (40, 300), (200, 16)]
)
def test_fit_beats_euclidean_on_new_people(identities, width):
    metric = MCEKISS().fit(*people(identities, 4, width))
    assert mean_ap(metric, width) > mean_ap(None, width) + 0.2


def test_few_identities_keep_what_lies_outside_their_span():
    x, ids, _ = people(55, 2, 2000)
    metric = MCEKISS(form="psd").fit(x[:40], ids[:40])
    scores = evaluate_features(x[40::2], x[41::2], ids[40::2], ids[41::2], metric=metric)
    assert scores.cmc[0] > 0.95 and metric.transform(x).shape[1] < 1000


@settings(max_examples=6)
@given(st.sampled_from([1e-18, 1e-4, 7.0, 1e6, 1e18]), st.sampled_from([16, 200]))
def test_scale_does_not_matter(scale, width):
    x, ids, cameras = people(width=width)
    plain, scaled = (MCEKISS().fit(x * s, ids, cameras) for s in (1, scale))
    assert_close(scaled(x * scale), plain(x), rtol=2e-2, atol=2e-3)


def test_columns_on_very_different_scales():
    x, ids, _ = people(100)
    scales = torch.logspace(-1.5, 1.5, 16)
    assert (
        mean_ap(MCEKISS().fit(x * scales, ids), 16, scales)
        > mean_ap(MCEKISS().fit(x, ids), 16) - 0.1
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_values_of_labels_do_not_matter(method):
    x, ids, cameras = people()
    names = np.random.default_rng(0).permutation(1000)[ids]
    expected = MCEKISS(method=method).fit(x, ids, cameras)(x)
    for renamed in (names, [f"person {name}" for name in names]):
        assert torch.equal(
            MCEKISS(method=method).fit(x, renamed, ["cba"[c] for c in cameras])(x), expected
        )


@pytest.mark.parametrize("junk", [-1, "", "Unknown", None, math.nan])
def test_junk_is_never_trained_on(junk):
    x, ids, _ = people()
    metric = MCEKISS().fit(torch.cat([x, 9 * x[:6]]), [*ids.tolist(), *[junk] * 6])
    assert torch.equal(metric(x), MCEKISS().fit(x, ids)(x))
    assert "6 junk rows" in repr(metric.report)


@pytest.mark.parametrize("method", METHODS)
def test_singular_covariances_give_a_finite_metric(method):
    x, ids, _ = people(6, 2, 40)
    x[:, 0], x[:, 1] = 3, x[:, 2]
    assert MCEKISS(method=method).fit(x, ids)(x).isfinite().all()
    twins = x[::2].repeat_interleave(2, 0)
    assert MCEKISS(method=method).fit(twins, ids)(x).isfinite().all()


def test_a_constant_part_is_harmless():
    x, ids, _ = people()
    padded = torch.cat([x, torch.ones(len(x), 200)], 1)
    metric = MCEKISS(parts=[(0, 16), (16, 20), (16, 216)]).fit(padded, ids)
    assert metric(padded).isfinite().all() and not metric.report.cosine_won


@pytest.mark.parametrize(
    ("features", "ids", "cause"),
    [
        (torch.ones(4, 3), [0, 0, 1, 1], "rows are equal"),
        (torch.eye(4), [0, 1, 2, 3], "no pair"),
        (torch.eye(4), [0, 0, 0, 0], "two or more identities"),
        (torch.eye(1), [0], "two or more identities"),
        (torch.eye(4), [0, 0, 1], "expected 4 training ids"),
        (torch.ones(4), [0, 0, 1, 1], "two dimensions"),
        (torch.tensor([[0, 1], [math.nan, 0], [1, 1], [2, math.inf]]), [0, 0, 1, 1], "rows 1, 3"),
    ],
)
def test_bad_input_is_refused_and_an_earlier_fit_kept(features, ids, cause):
    x, good, _ = people(6)
    metric = MCEKISS().fit(x, good)
    before = metric(x)
    with pytest.raises(ValueError, match=cause):
        metric.fit(features, ids)
    assert torch.equal(metric(x), before)


def test_one_camera_is_like_none():
    x, ids, _ = people()
    assert torch.equal(MCEKISS().fit(x, ids, torch.zeros_like(ids))(x), MCEKISS().fit(x, ids)(x))


def test_pairs_within_a_group_do_not_count():
    x, ids, _ = people()
    bursts = x.repeat_interleave(3, 0), ids.repeat_interleave(3)
    metric = MCEKISS(method="kiss").fit(*bursts, groups=torch.arange(len(x)).repeat_interleave(3))
    assert_close(metric(x), MCEKISS(method="kiss").fit(x, ids)(x), rtol=1e-3, atol=1e-2)
    with pytest.raises(ValueError, match="different groups"):
        MCEKISS().fit(x, ids, groups=ids)


def test_runs_repeat_and_leave_global_state_alone():
    x, ids, _ = people()
    original, state = x.clone(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        metric = MCEKISS().fit(x.clone(), ids)
    assert torch.equal(metric(x), MCEKISS().fit(x, ids)(x))
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, original)
    assert not any(t.is_inference() for t in metric.state_dict().values())


def test_many_rows_need_no_list_of_pairs():
    x, ids, _ = people(130, 500, 20)
    metric = MCEKISS(steps=20).fit(x, ids)
    assert metric.report.rows == 65000 and mean_ap(metric, 20) > 0.9


def test_steps_turn_a_useless_part_down():
    def rows(seed):
        x, ids, _ = people(100, 2, seed=seed)
        return torch.cat(
            [x, torch.randn(200, 60, generator=torch.Generator().manual_seed(seed))], 1
        ), ids

    x, ids = rows(1)
    found = {}
    for method in ("smoothed", "mce"):
        metric = MCEKISS(method=method, parts=[(0, 16), (16, 46), (46, 76)]).fit(*rows(0))
        found[method] = evaluate_features(
            x[::2], x[1::2], ids[::2], ids[1::2], metric=metric
        ).mean_ap
    assert metric.report.spectrum_steps and found["mce"] > found["smoothed"] + 0.01


def test_steps_that_hurt_held_out_identities_are_dropped(monkeypatch):
    def harmful(folds, metrics, floors, count):
        correction = torch.zeros(2, 7)
        correction[0, 2] = -9
        return correction, []

    monkeypatch.setattr(steps, "train_eigenvalues", harmful)
    x, ids, _ = people()
    metric = MCEKISS().fit(x, ids)
    assert "dropped" in repr(metric.report)
    assert torch.equal(metric(x), MCEKISS(method="smoothed").fit(x, ids)(x))


def heavy_tailed(seed):
    """Occasional large errors inflate Σ₁ in the columns that are otherwise the most telling."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.arange(300).repeat_interleave(6)
    x = torch.randn(1800, 12, generator=generator)
    x[:, :6] *= 3 * (torch.rand(1800, 1, generator=generator) < 0.1)
    return x + torch.randn(300, 12, generator=generator)[ids], ids


@pytest.mark.parametrize("form", ["indefinite", "psd", "cosine"])
def test_eigenvector_steps_help_where_the_noise_is_not_gaussian(form):
    x, ids = heavy_tailed(1)
    found = {}
    for method in ("smoothed", "mce"):
        metric = MCEKISS(method=method, form=form, steps=100).fit(*heavy_tailed(0))
        found[method] = evaluate_features(
            x[::6], x[1::6], ids[::6], ids[1::6], metric=metric
        ).mean_ap
    assert metric.report.eigenvector_steps and found["mce"] > found["smoothed"] + 0.1


def test_cosine_wins_on_embeddings_that_already_separate_people(caplog):
    generator = torch.Generator().manual_seed(0)
    ids = torch.arange(40).repeat_interleave(4)
    x = torch.randn(40, 32, generator=generator)[ids] + 0.3 * torch.randn(
        160, 32, generator=generator
    )
    metric = MCEKISS().fit(x, ids)
    unit = torch.nn.functional.normalize(x)
    assert metric.report.cosine_won and "cosine wins" in caplog.text
    assert_close(metric(x), 2 - 2 * unit @ unit.T, atol=1e-5, rtol=0)


def test_validation_people_make_the_choices():
    x, ids, _ = people()
    generator = torch.Generator().manual_seed(0)
    # These people differ only along the training people's nuisance directions.
    axes = torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh
    others = 5 * torch.randn(40, 3, generator=generator)[ids] @ axes[:3]
    others += 0.3 * torch.randn(160, 13, generator=generator) @ axes[3:]
    assert MCEKISS(floor=0.01).fit(x, ids, validation=(others, ids)).report.floor is None
    metric = MCEKISS().fit(x, ids, validation=people(seed=5))
    assert metric.report.floor and "validation" in repr(metric.report)


@pytest.mark.parametrize("width", [16, 300])
def test_fit_pairs(width):
    x, _, _ = people(60, 2, width)
    first, second = torch.cat([x[::2], x[::2]]), torch.cat([x[1::2], x[1::2].roll(1, 0)])
    metric = MCEKISS().fit_pairs(first, second, [1] * 60 + [-1] * 60)
    assert mean_ap(metric, width) > mean_ap(None, width) + 0.2
    with pytest.raises(ValueError, match="both same-person and different-person"):
        MCEKISS().fit_pairs(first, second, [True] * 120)


def test_kiss_fits_pairs_that_link_every_row():
    x, _, _ = people(10, 4)
    first, second = torch.cat([x[:-1], x[:20]]), torch.cat([x[1:], x[20:]])
    assert (
        MCEKISS(method="kiss").fit_pairs(first, second, torch.arange(59) < 39)(x).isfinite().all()
    )


def test_fit_pairs_takes_the_covariances_of_the_listed_pairs():
    x, _, _ = people(60, 2, dtype=torch.float64)
    first, second = torch.cat([x[::2], x[:40:2]]), torch.cat([x[1::2], x[41:81:2]])
    (spectra,) = MCEKISS(floor=1e-7).fit_pairs(first, second, torch.arange(80) < 60).spectra
    for found, d in zip(spectra.eigenvalues(), (first - second).split(60), strict=True):
        assert torch.allclose(found, torch.linalg.eigvalsh(d.T @ d / len(d)).flip(0), atol=1e-4)


def test_reduced_matmul_precision_does_not_reach_the_fit():
    x, ids, _ = people(width=300)
    expected = MCEKISS().fit(x, ids)
    torch.set_float32_matmul_precision("medium")
    try:
        metric = MCEKISS().fit(x, ids)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(metric(x), expected(x))


def test_the_steps_descend_on_the_loss_through_the_modules_own_parameters(monkeypatch):
    moved, forward = set(), MCELoss.forward

    def spy(loss, *arguments):
        spectra = loss.metric.spectra[0]
        names = ("log_eigenvalues", "eigenvectors")
        moved.update(name for name in names if getattr(spectra, name).requires_grad)
        return forward(loss, *arguments)

    monkeypatch.setattr(MCELoss, "forward", spy)
    trained, closed = (MCEKISS(steps=n).fit(*heavy_tailed(0)) for n in (100, 0))
    assert moved == {"log_eigenvalues", "eigenvectors"}
    after, before = trained.spectra[0], closed.spectra[0]
    assert (after.log_eigenvalues - before.log_eigenvalues).abs().max() > 0.1
    assert (after.eigenvectors * before.eigenvectors).sum(1).abs().min() < 0.9
    assert_close(after.basis(), after.eigenvectors)


@pytest.mark.parametrize("width", [16, 300])
def test_declaring_one_part_changes_nothing(width):
    x, ids, _ = people(width=width)
    assert torch.equal(MCEKISS(parts=[(0, width)]).fit(x, ids)(x), MCEKISS().fit(x, ids)(x))


def test_a_numpy_seed_is_a_seed():
    x, ids, _ = people()
    assert torch.equal(*(MCEKISS(seed=seed).fit(x, ids)(x) for seed in (3, np.int64(3))))
