import colorsys
import math

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2hsv, rgb2lab
from skimage.feature import local_binary_pattern
from torch import nn

from mcekiss_torch import extract, load_images, make_descriptor
from mcekiss_torch.descriptors import color
from mcekiss_torch.descriptors.gaussians import traceless_log
from mcekiss_torch.descriptors.paper import uniform_lbp

WIDTHS = {"paper": 19902, "lomo": 26960, "gog": 27622, "gog-fast": 23646, "default": 70508}


def noise(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed)).byte()


@given(st.integers(0, 1000), st.sampled_from([1, 51, 85]))
def test_colour_spaces_match_scikit_image(seed, step):
    image = noise(1, 3, 12, 12, seed=seed) // step * step
    rgb = image[0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(
        color.hsv(image.float())[0].permute(1, 2, 0), rgb2hsv(rgb), atol=1e-6
    )
    lab = color.lab(image.float())[0].permute(1, 2, 0).numpy() * 100 - [0, 50, 50]
    np.testing.assert_allclose(lab, rgb2lab(rgb), atol=2e-3)


@given(st.integers(0, 1000))
def test_lbp_matches_scikit_image(seed):
    # Distinct levels: an exact tie falls by rounding in scikit-image's interpolation.
    levels = torch.randperm(256, generator=torch.Generator().manual_seed(seed)).view(16, 16)
    expected = local_binary_pattern(levels.byte().numpy(), 8, 1, "nri_uniform")
    np.testing.assert_array_equal(uniform_lbp(levels[None].float())[0], expected)


@pytest.mark.parametrize(("name", "n", "bins"), [("paper", 8, 107), ("paper-joint", 6, 491)])
def test_paper_histograms_match_a_loop_over_pixels(name, n, bins):
    image = noise(1, 3, 32, 32)
    lbp = uniform_lbp(color.gray(image.float()))[0]
    expected = np.zeros((7, 4, bins))
    for row, column, y, x in np.ndindex(7, 4, 8, 8):
        y, x = 4 * row + y, 8 * column + x
        rgb = image[0, :, y, x].tolist()
        hsv = [min(int(n * v + 1e-9), n - 1) for v in colorsys.rgb_to_hsv(*(c / 255 for c in rgb))]
        levels = [*hsv, *(c * n // 256 for c in rgb)]
        if name == "paper-joint":
            levels = [a + n * b + n * n * c for a, b, c in (levels[:3], levels[3:])]
        expected[row, column, lbp[y, x]] += 1
        for histogram, level in enumerate(levels):
            expected[row, column, 59 + (bins - 59) // len(levels) * histogram + level] += 1
    actual = make_descriptor(name, (32, 32))(image)[0]
    np.testing.assert_allclose(actual, np.sqrt(expected / 64).ravel(), atol=1e-6)


def test_lomo_texture_matches_its_authors_output(shared_data):
    stored = scipy.io.loadmat(shared_data / "lomo_reference.mat")
    (expected,) = (value.T for key, value in stored.items() if not key.startswith("_"))
    images = load_images(
        [shared_data / "VIPeR" / camera / "000_45.bmp" for camera in ("cam_a", "cam_b")]
    )
    np.testing.assert_allclose(
        make_descriptor("lomo")(images)[:, 20480:], expected[:, 20480:], atol=1e-6
    )


def test_lomo_blocks_have_unit_length(pixels):
    blocks = make_descriptor("lomo")(pixels).split([20480, 3240, 3240], 1)
    torch.testing.assert_close(torch.stack([b.norm(dim=1) for b in blocks]), torch.ones(3, 6))
    assert make_descriptor("lomo", (160, 60)).width == 35722


def embed_gaussian(mean, covariance):
    block = np.block([[covariance + np.outer(mean, mean), mean[:, None]], [mean, 1]])
    values, vectors = np.linalg.eigh(block)
    log = vectors * (np.log(values) - np.log(values).mean()) @ vectors.T
    return (log * np.where(np.eye(len(log)), 1, math.sqrt(2)))[np.triu_indices(len(log))]


def test_gog_matches_a_loop_over_patches():
    image = noise(1, 3, 32, 32)
    rgb = image[0].permute(1, 2, 0).double().numpy()
    luma = np.pad(np.round(rgb @ [65.481, 128.553, 24.966] / 255) / 235, 1)
    f = np.zeros((32, 32, 8))
    for y, x in np.ndindex(32, 32):
        gx, gy = luma[y + 1, x + 2] - luma[y + 1, x], luma[y, x + 1] - luma[y + 2, x + 1]
        b, t = divmod((math.atan2(gx, gy) + math.pi) / (math.pi / 2), 1)
        f[y, x, 0], f[y, x, 5:] = (y + 1) / 32, rgb[y, x] / 255
        f[y, x, 1 + int(b) % 4] = (1 - t) * math.hypot(gx, gy)
        f[y, x, 1 + int(b + 1) % 4] = t * math.hypot(gx, gy)
    patches = np.zeros((16, 16, 45))
    for y, x in np.ndindex(16, 16):
        window = f[max(2 * y - 2, 0) : 2 * y + 3, max(2 * x - 2, 0) : 2 * x + 3].reshape(-1, 8)
        covariance = np.cov(window.T)
        ridge = 0.001 * max(covariance.trace(), 0.01) * np.eye(8)
        patches[y, x] = embed_gaussian(window.mean(0), covariance + ridge)
    weights = np.tile(np.exp(-((np.arange(16) + 1 - 8) ** 2) / (2 * 4**2)), 4)
    expected = []
    for strip in range(7):
        rows = patches[2 * strip : 2 * strip + 4].reshape(-1, 45)
        covariance = np.cov(rows.T, aweights=weights, bias=True)
        ridge = 0.001 * covariance.trace() * np.eye(45)
        expected.append(embed_gaussian(np.average(rows, 0, weights), covariance + ridge))
    np.testing.assert_allclose(
        make_descriptor("gog", (32, 32))(image)[0, :7567], np.concatenate(expected), atol=2e-3
    )


@given(st.integers(0, 1000))
def test_logarithm_by_squaring_matches_eigendecomposition(seed):
    generator = torch.Generator().manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(9, 9, generator=generator).double()).Q
    logs = -10 * torch.rand(9, generator=generator).double()
    actual = traceless_log((basis * logs.exp() @ basis.T)[None], 24)[0]
    torch.testing.assert_close(actual, basis * (logs - logs.mean()) @ basis.T, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", WIDTHS)
def test_same_image_same_features(name, pixels):
    descriptor = make_descriptor(name)
    features = descriptor(pixels[:3])
    assert features.shape == (3, WIDTHS[name])
    assert torch.equal(descriptor(pixels[:3] / 255), features)
    torch.testing.assert_close(descriptor(pixels[1:2])[0], features[1], atol=1e-4, rtol=0)
    with torch.autocast("cpu"):
        assert torch.equal(descriptor(pixels[:3]), features)
    assert descriptor(pixels[:0]).shape == (0, WIDTHS[name])


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize("size", [(128, 48), (32, 32), (45, 71)])
def test_degenerate_images_are_finite_at_any_size(name, size):
    descriptor = make_descriptor(name, size)
    for image in (torch.zeros(1, 3, 9, 9), torch.ones(1, 3, 1, 1), noise(1, 3, 200, 3)):
        features = descriptor(image)
        assert features.shape == (1, descriptor.width) and features.isfinite().all()


@pytest.mark.parametrize("name", ["gog-fast", "default"])
def test_mirror_image_has_the_same_features(name, pixels):
    descriptor = make_descriptor(name)
    torch.testing.assert_close(descriptor(pixels.flip(3)), descriptor(pixels), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.zeros(3, 8, 8), "shape"),
        (torch.zeros(1, 8, 8, 4), "shape"),
        (torch.full((1, 3, 8, 8), 200.0), r"in \[0, 1\]"),
        (torch.full((1, 3, 8, 8), math.nan), r"in \[0, 1\]"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.int64), "uint8"),
    ],
)
def test_wrong_images_are_refused(images, cause):
    with pytest.raises(ValueError, match=cause):
        make_descriptor("paper")(images)


@pytest.mark.parametrize("name", ["sift", "paper,", "timm:no_such_model"])
def test_unknown_names_are_refused(name):
    with pytest.raises(ValueError, match="unknown features|no model"):
        make_descriptor(name)


def test_own_module_runs_in_evaluation_mode_and_is_left_as_found(pixels):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d((4, 1)))
    descriptor = make_descriptor(["paper", network], (128, 48))
    features = extract(pixels, descriptor, "cpu")
    assert network.training and not network[1].running_mean.any()
    assert descriptor.parts[-1].blocks == ((descriptor.width - 16, descriptor.width),)
    torch.testing.assert_close(features[:, -16:], network.eval()(pixels / 255).flatten(1))


def test_timm_backbone_gives_stripes_of_middle_stages(pixels, monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _=False, **kw: create(name, False, **kw))
    state = torch.get_rng_state()
    descriptor = make_descriptor("timm:resnet18")
    features = descriptor(pixels)
    assert torch.equal(state, torch.get_rng_state())
    assert features.shape == (6, 8 * (64 + 128 + 256) + 512) and len(descriptor.parts) == 7
    torch.testing.assert_close(descriptor.train()(pixels[:1])[0], features[0], atol=1e-3, rtol=0)
