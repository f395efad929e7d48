"""Short vectors, small galleries and a gate for one pair."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, Gallery, MCELoss, demo_data, evaluate_features, make_descriptor
from mcekiss_torch.core.names import METHODS
from mcekiss_torch.reid import codes

from .conftest import people


def mean_ap(x, ids, metric):
    each = np.arange(len(x))
    return evaluate_features(x, x, ids, ids, each, each, metric=metric).mean_ap


@pytest.mark.parametrize("method", METHODS)
def test_dims_caps_every_methods_vectors(method):
    x, ids, _ = people(width=24)
    metric = MCEKISS(method=method, form="psd", dims=5).fit(x, ids, false_accept_rate=0.1)
    vectors, loaded = metric.transform(x).detach(), MCEKISS()
    loaded.load_state_dict(metric.state_dict())
    assert vectors.shape == (160, 5) and Gallery(metric).add(x).vectors.shape == (160, 6)
    assert_close(loaded(x), torch.cdist(vectors, vectors) ** 2, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("form", ["indefinite", "psd"])
def test_dims_keeps_the_directions_that_tell_people_apart(form):
    def rows(seed):
        x, ids, _ = people(150, 4, 10, seed)
        noise = torch.randn(600, 50, generator=torch.Generator().manual_seed(seed + 9))
        return torch.cat([3 * noise, x], 1), ids

    full, short = (MCEKISS(form=form, dims=dims).fit(*rows(0)) for dims in (None, 10))
    x, ids = rows(1)
    assert short.embed(x).vectors.shape[1] == 10
    assert mean_ap(x, ids, short) > mean_ap(x, ids, full) - 0.01 > 0.4
    later = torch.arange(600) % 4 == 0
    found = Gallery(short).add(x[~later], ids[~later]).search_each(x[later])
    assert np.mean([result.verdict == "new" for result in found]) <= 0.1
    MCELoss(short)(x, ids).backward()
    assert short.spectra[0].log_eigenvalues.grad.any()


def test_a_default_gallery_takes_under_4_kb_an_image_and_ranks_as_well(tmp_path):
    data, descriptor = demo_data(110, 2), make_descriptor("default")
    x, ids = descriptor(data.pixels), data.ids
    metric = MCEKISS(parts=descriptor.parts, steps=0).fit(x[:100], ids[:100])
    compact, whole = metric.freeze(), metric.freeze(compact=False)
    assert whole.embed(x[:1]).vectors.shape[1] > 4000
    assert mean_ap(x[100:], ids[100:], compact) > mean_ap(x[100:], ids[100:], whole) - 0.01
    Gallery(metric).add(x[::2], ids[::2]).save(tmp_path / "gallery")
    assert (tmp_path / "gallery").stat().st_size < 110 * 3800
    distances, index = Gallery.load(tmp_path / "gallery", metric).search_features(x[1::2], 110)
    expected = compact.embed(x[1::2]).distances(compact.embed(x[::2]))
    assert (distances - expected.gather(1, index)).std() < 1e-3 * expected.std()


@given(st.integers(1, 40), st.integers(2, 70), st.floats(1e-6, 1e6))
def test_codes_keep_a_vector_to_half_a_step(rows, width, scale):
    x = scale * torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))
    block = codes.encode(x)
    decoded, largest = codes.decode(block[:rows]), x[:, :-1].abs().amax(1, keepdim=True)
    assert torch.equal(decoded[:, -1], x[:, -1]) and ((decoded - x).abs() <= largest / 250).all()
    expected = decoded @ x.T
    assert_close(codes.block_products(block, x), expected, rtol=0, atol=1e-5 * expected.abs().max())


def test_a_gate_passes_about_the_share_of_strangers_asked_for():
    metric, (x, ids, _) = MCEKISS(form="cosine").fit(*people(150)), people(300, seed=1)
    distances, same = metric(x), ids[:, None] == ids
    for rate in (0.01, 0.1, 0.9):
        assert 0.6 * rate < (distances[~same] < metric.gate(rate)).float().mean() < 1.4 * rate
    with pytest.raises(ValueError, match="support a gate at rates from"):
        metric.gate(1e-7)
    with pytest.raises(ValueError, match="calibrate"):
        MCEKISS(16).gate()
    assert metric.calibrate(x, ids).gate(0.01) == pytest.approx(
        distances[~same].quantile(0.01).item(), rel=0.02
    )
