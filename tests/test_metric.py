"""The module: its mathematics, its invariants and its behaviour as an nn.Module."""

import copy
import dataclasses
import functools
import io
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, MCELoss
from mcekiss_torch.core.names import FORMS, METHODS
from mcekiss_torch.core.pairs import PairLabels
from mcekiss_torch.data.rows import tensor_rows
from mcekiss_torch.fitting.task import Task
from mcekiss_torch.metric import Reduction, Settings, Spectra

from .conftest import people


def pair_covariances(x, labels, balanced=False):
    """From the statistics that a fit adds up over its lots."""
    rows = dataclasses.replace(tensor_rows(x, [labels.ids], x), labels=labels)
    task = Task(rows, Settings(), None, None)
    survey = task.survey(task.sample(), [Reduction([(0, x.shape[1])])], balanced)
    return tuple(survey.covariances(0))


def looped_covariances(x, labels):
    sums, counts = [0, 0], [0, 0]
    for i, j in itertools.combinations(range(len(x)), 2):
        crosses = [c is None or c[i] != c[j] for c in (labels.cameras, labels.groups)]
        other = int(labels.ids[i] != labels.ids[j])
        if (crosses[0] or not labels.across) if other else all(crosses):
            sums[other] += torch.outer(x[i] - x[j], x[i] - x[j])
            counts[other] += 1
    return sums[0] / counts[0], sums[1] / counts[1]


@given(st.integers(0, 1000), st.booleans(), st.booleans(), st.booleans())
def test_covariances_match_a_loop_over_pairs(seed, cameras, groups, across):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(24, 3, generator=generator).double() + 100
    ids, views, bursts = torch.randint(4, (3, 24), generator=generator)
    across, views = across and cameras, views % 2 if across else views
    labels = PairLabels(ids, views if cameras else None, bursts if groups else None, across)
    assert_close(pair_covariances(x, labels), looped_covariances(x, labels))
    assert torch.equal(labels.partners, labels.masks()[0].sum(1))


def test_balancing_weighs_identities_by_images():
    x, ids = (
        torch.randn(7, 2, generator=torch.Generator().manual_seed(0)).double(),
        torch.tensor([0] * 5 + [1] * 2),
    )
    expected = (5 * 2 * x[:5].T.cov() + 2 * 2 * x[5:].T.cov()) / 7
    assert_close(pair_covariances(x, PairLabels(ids), balanced=True)[0], expected)


def test_kiss_is_the_difference_of_precisions():
    x, ids, cameras = people(12, 3, 5, dtype=torch.float64)
    same, different = looped_covariances(x, PairLabels(ids, cameras))
    d = x[:, None] - x
    expected = (d @ (same.inverse() - different.inverse()) * d).sum(2)
    assert_close(MCEKISS(method="kiss").fit(x, ids, cameras)(x, x), expected)


def test_no_smoothing_and_no_steps_equals_plain_kiss():
    x, ids, _ = people(30, 2, 5, dtype=torch.float64)
    first, second = torch.cat([x[::2], x[::2]]), torch.cat([x[1::2], x[1::2].roll(1, 0)])
    same = torch.arange(60) < 30
    kiss = MCEKISS(method="kiss").fit_pairs(first, second, same)
    assert_close(MCEKISS(method="mce-paper", rank=5).fit_pairs(first, second, same)(x), kiss(x))
    pairs, d = first - second, x[:, None] - x
    matrix = (pairs[same].T @ pairs[same] / 30).inverse() - (
        pairs[~same].T @ pairs[~same] / 30
    ).inverse()
    assert_close(kiss(x), (d @ matrix * d).sum(2))


def test_kiss_and_the_paper_share_their_negatives():
    x, ids, _ = people(40, 2, 5, dtype=torch.float64)
    found = {}
    for negatives in (None, "all", 1, 3000):
        found[negatives] = MCEKISS(method="kiss", negatives=negatives).fit(x, ids)(x)
        paper = MCEKISS(method="mce-paper", rank=5, steps=0, negatives=negatives).fit(x, ids)
        assert_close(paper(x), found[negatives])
    assert torch.equal(found[None], found["all"])
    assert (found[1] - found["all"]).abs().max() > 10 * (found[3000] - found["all"]).abs().max()


@pytest.mark.parametrize("form", FORMS)
def test_before_its_steps_the_default_holds_the_smoothed_covariances(form):
    x, ids, _ = people(30, 3, 6, dtype=torch.float64)
    metric = MCEKISS(steps=0, floor=0.2, form=form).fit(x, ids)
    covariances = torch.stack(looped_covariances(x, PairLabels(ids)))
    values, vectors = (t.flip(-1) for t in torch.linalg.eigh(covariances))
    (spectra,) = metric.spectra
    assert_close(spectra.eigenvalues(), values + 0.2 * values[1].mean())
    assert_close((spectra.eigenvectors * vectors).sum(1).abs(), torch.ones(2, 6).double())


@pytest.mark.parametrize("unit_length", [False, True])
@pytest.mark.parametrize("form", ["indefinite", "psd"])
def test_the_default_distance_is_a_difference_of_precisions(form, unit_length):
    generator = torch.Generator().manual_seed(0)
    x, vectors, logs, tail = (
        torch.randn(shape, generator=generator).double() for shape in ((9, 7), (2, 5, 5), (2, 5), 2)
    )
    length, gamma = torch.tensor([0.3, 0.8]).double()
    spectra = Spectra(
        vectors, logs, tail.sort().values, length if unit_length else None, gamma, 2, 5
    )
    same, different = (
        torch.block_diag(v / s.exp() @ v.T, torch.eye(2) / t.exp())
        for v, s, t in zip(spectra.basis(), logs, spectra.log_tail, strict=True)
    )
    root = torch.linalg.cholesky(same)
    values, axes = torch.linalg.eigh(root.inverse() @ (same - gamma * different) @ root.inverse().T)
    assert values.min() < 0
    z = x @ root @ axes
    z = length.exp() * z / z.norm(dim=1, keepdim=True) if unit_length else z
    expected = (z[:, None] - z).square() @ (values.relu() if form == "psd" else values)
    metric = MCEKISS.of([spectra], form)
    frozen = metric.freeze().embed(x)
    assert_close((metric(x), frozen.distances(frozen)), (expected, expected), rtol=1e-6, atol=1e-6)


def test_frozen_vectors_do_not_depend_on_rounding_and_follow_the_parameters():
    """Smoothing makes many eigenvalues equal. A saved gallery needs the same axes among them."""
    x, ids, _ = people(6, 2, 60)
    metric = MCEKISS(method="smoothed", form="indefinite").fit(x, ids)
    before = metric.freeze().embed(x).vectors
    other = copy.deepcopy(metric).double()
    other.spectra[0].eigenvectors.data *= 1 + 1e-15 * torch.linspace(-1, 1, 11)[:, None].double()
    assert_close(other.freeze().embed(x).vectors.float(), before, atol=1e-3, rtol=0)
    metric.spectra[0].log_eigenvalues.data[0, :3] += 1
    after = metric.freeze().embed(x)
    assert_close(after.distances(after) + after.offsets, metric(x), atol=1e-4, rtol=0)


def test_distance_is_equation_13():
    x, ids, _ = people(20, 3, 6, dtype=torch.float64)
    metric = MCEKISS(method="mce-paper", rank=3, steps=5).fit(x, ids)
    spectra, y = metric.spectra[0], metric.reductions[0](x[:5])
    expected = torch.zeros(5, 5, dtype=torch.float64)
    for a, b, i in itertools.product(range(5), range(5), range(2)):
        d = y[a] - y[b]
        along = [(spectra.basis()[i, :, n] @ d) ** 2 for n in range(3)]
        q = sum(along[n] / spectra.log_eigenvalues[i, n].exp() for n in range(3))
        expected[a, b] += (-1) ** i * (q + (d @ d - sum(along)) / spectra.log_tail[i].exp())
    assert_close(metric(x[:5], x[:5]), expected)


def test_smoothing_replaces_the_tail_by_its_mean():
    x, ids, _ = people(20, 3, 6, dtype=torch.float64)
    spectra = MCEKISS(method="mce-paper", rank=2, steps=0).fit(x, ids).spectra[0]
    values = torch.linalg.eigvalsh(looped_covariances(x, PairLabels(ids))[0]).flip(0)
    assert_close(spectra.eigenvalues()[0], values[:2])
    assert_close(spectra.log_tail[0].exp(), values[2:].mean())


def test_psd_form_drops_the_negative_directions():
    x, ids, _ = people(5, 6, 8, dtype=torch.float64)
    same, different = looped_covariances(x, PairLabels(ids))
    values, vectors = torch.linalg.eigh(same.inverse() - different.inverse())
    assert values.min() < 0
    expected = torch.cdist(*[x @ vectors * values.relu().sqrt()] * 2) ** 2
    assert_close(MCEKISS(method="kiss", form="psd").fit(x, ids)(x), expected)


def test_xqda_matches_its_generalised_eigenproblem():
    x, ids, cameras = people(15, 2, 6, dtype=torch.float64)
    same, different = looped_covariances(x, PairLabels(ids, cameras, across=True))
    same += 0.001 * (x - x.mean(0)).square().sum(1).mean() * torch.eye(6)
    values, vectors = torch.linalg.eig(same.inverse() @ different)
    w = vectors.real[:, values.real > 1]
    matrix = w @ ((w.T @ same @ w).inverse() - (w.T @ different @ w).inverse()) @ w.T
    d = x[:, None] - x
    assert_close(MCEKISS(method="xqda").fit(x, ids, cameras)(x), (d @ matrix * d).sum(2))


def fitted(method, form, width=8, **options):
    x, ids, _ = people(12, 3, width, dtype=torch.float64)
    return MCEKISS(method=method, form=form, **options).fit(x, ids), x, ids


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["mce", "mce-paper"])
def test_gradcheck(method, form):
    metric, x, ids = fitted(method, form, 4, rank=2, steps=1)
    loss = MCELoss(metric)
    names, values = zip(*loss.named_parameters(), strict=True)

    def of(rows, *values):
        return functional_call(loss, dict(zip(names, values, strict=True)), (rows, ids[:9]))

    assert torch.autograd.gradcheck(of, (x[:9].requires_grad_(), *values))


LBFGS = functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, LBFGS])
@pytest.mark.parametrize("form", FORMS)
def test_steps_keep_eigenvalues_positive_and_eigenvectors_orthonormal(form, optimizer):
    metric, x, ids = fitted("mce-paper", form, rank=5, steps=0)
    loss, steps = MCELoss(metric), optimizer(metric.parameters(), lr=0.05)
    before = loss(x, ids).item()

    def closure():
        steps.zero_grad()
        value = loss(x, ids)
        value.backward()
        return value

    for _ in range(1 if optimizer is LBFGS else 15):
        steps.step(closure)
    basis = metric.spectra[0].basis()
    assert loss(x, ids) < before and (metric.spectra[0].eigenvalues() > 0).all()
    assert_close(basis.mT @ basis, torch.eye(basis.shape[2]).double().expand(len(basis), -1, -1))


@pytest.mark.parametrize("width", [8, 900])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", METHODS)
def test_every_use_agrees(method, form, width):
    metric, x, _ = fitted(method, form, width, pca=10 if method in ("kiss", "mce-paper") else None)
    distances, frozen = metric(x[:7], x[7:]), metric.freeze()
    assert_close(metric(x[7:], x[:7]).T, distances)
    assert_close(metric.paired(x[:7], x[7:14]), distances.diagonal())
    queries, gallery = frozen(x)
    offsets = frozen.embed(x[7:]).offsets
    assert (offsets is not None) == (method in ("smoothed", "mce"))
    ranked = frozen.embed(x[:7]).norms()[:, None] - queries[:7] @ gallery[7:].T
    assert_close(ranked, distances if offsets is None else distances - offsets)
    if form == "indefinite":
        with pytest.raises(ValueError, match='form="psd"'):
            metric.transform(x)
    else:
        z = metric.transform(x)
        assert_close((z[:7, None] - z[7:]).square().sum(2), distances)
    if form == "cosine":
        assert_close(z.norm(dim=1), torch.ones(36).double())


@pytest.mark.parametrize("form", FORMS)
def test_distance_to_itself(form):
    x, ids, _ = people()
    metric = MCEKISS(form=form).fit(1e4 * x, ids)
    rows = (1e4 * torch.cat([x[:2], x[:1], x[:1] + 1e-6, x.mean(0, keepdim=True)])).requires_grad_()
    distances = metric(rows, rows)
    distances.sum().backward()
    assert all(
        t.isfinite().all() for t in (distances, rows.grad, *(p.grad for p in metric.parameters()))
    )
    assert distances[0, 2].abs() < 1e-4 * distances[0, 1].abs()
    assert form == "indefinite" or distances.min() >= 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", METHODS)
def test_checkpoints(method, dtype):
    x, ids, _ = people(12, 3, 80, dtype=dtype)
    metric = MCEKISS(
        method=method, parts=[(0, 40), slice(20, 80)], pca=10 if "ss" in method else None
    )
    metric.fit(x, ids, false_accept_rate=0.2)
    buffer = io.BytesIO()
    torch.save(torch.nn.Sequential(metric).state_dict(), buffer)
    buffer.seek(0)
    fresh = MCEKISS()
    torch.nn.Sequential(fresh).load_state_dict(torch.load(buffer, weights_only=True))
    for other in (fresh, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert torch.equal(other(x), metric(x))
        assert (other.report, other.calibration, other.parts) == (
            metric.report,
            metric.calibration,
            metric.parts,
        )


def test_loading_keeps_the_parameters_an_optimiser_holds():
    metric = MCEKISS(6)
    before = list(metric.parameters())
    metric.load_state_dict(MCEKISS(6).state_dict())
    assert all(a is b for a, b in zip(before, metric.parameters(), strict=True))


def test_precision_follows_the_wider_of_module_and_input():
    x, ids, _ = people()
    metric = MCEKISS().fit(x.numpy(), ids.numpy())
    single = metric(x)
    assert (single.dtype, metric(x.double()).dtype, metric(x.half()).dtype) == (
        torch.float32,
        torch.float64,
        torch.float32,
    )
    with torch.autocast("cpu"):
        assert torch.equal(metric(x), single)
    assert_close(metric.double()(x), single.double(), rtol=1e-3, atol=1e-4)
    assert MCEKISS().double().fit(x, ids)(x).dtype == torch.float64


def test_misuse_names_its_cause():
    with pytest.raises(RuntimeError, match="call fit"):
        MCEKISS()(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="takes 4 features, got 3"):
        MCEKISS(4)(torch.zeros(2, 3))
    for options in (
        {"form": "round"},
        {"method": "lmnn"},
        {"pca": 0},
        {"parts": [(4, 2)]},
        {"negatives": 0},
    ):
        with pytest.raises(ValueError, match="expected"):
            MCEKISS(**options)
