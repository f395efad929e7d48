"""Files from release 0.1.0 open and rank as they did, and the descriptors keep their values."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, Gallery, MCELoss, ReIDModel, load_data, make_descriptor
from mcekiss_torch.descriptors.version1 import TimmDescriptor
from mcekiss_torch.metric.version1 import Thresholds

from .version1.make import BACKBONE, DESCRIPTORS, HERE, STRIDE, own_module

EXPECTED = {name: torch.from_numpy(x) for name, x in np.load(HERE / "expected.npz").items()}
FEATURE_MODELS = [name.split(".")[0] for name in EXPECTED if name.endswith(".features")]
FEATURE_GALLERIES = [name.split(".")[0] for name in EXPECTED if name.endswith(".threshold")]


def assert_same_distances(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


def need_backbone():
    try:
        return TimmDescriptor(BACKBONE)
    except (OSError, ValueError, ImportError) as error:
        pytest.skip(f"the backbone's weights cannot be had: {error}")


@pytest.mark.parametrize("name", FEATURE_MODELS)
def test_models_on_features(name, tmp_path):
    model = ReIDModel.load(HERE / f"{name}.safetensors", device="cpu")
    x, expected = EXPECTED[f"{name}.features"], EXPECTED[f"{name}.distances"]
    assert_same_distances(model.metric(x), expected)
    assert model.metric.settings.method in repr(model) and model.metric.calibration.rate == 0.1
    assert model.metric.report.cosine_won or name != "cosine-win"
    model.save(tmp_path / "again")
    assert_same_distances(ReIDModel.load(tmp_path / "again", device="cpu").metric(x), expected)


@pytest.mark.parametrize("name", FEATURE_GALLERIES)
def test_galleries_of_features_also_after_their_model_is_saved_again(name, tmp_path):
    x, expected = EXPECTED[f"{name}.features"], EXPECTED[f"{name}.distances"]
    ReIDModel.load(HERE / f"{name}.safetensors").save(tmp_path / "again")
    for path in (HERE / f"{name}.safetensors", tmp_path / "again"):
        gallery = Gallery.load(HERE / f"{name}.gallery", ReIDModel.load(path, device="cpu"))
        assert gallery.ids == list("aabbccdd")
        assert gallery.judge().value == pytest.approx(EXPECTED[f"{name}.threshold"].item())
        found = gallery.search(x[0])
        named = bool(expected[0, 4:].min() <= EXPECTED[f"{name}.threshold"])
        assert found.verdict == ("known" if named else "new") and "version 1" in found.caveat
        distances, index = gallery.add_features(x[2:4]).search_features(x[:2], 10)
        wanted = torch.cat([expected[:2, 4:], expected[:2, 2:4]], 1).sort(1)
        assert_same_distances(distances, wanted.values)
        assert torch.equal(index, wanted.indices)


@pytest.mark.parametrize("name", ["paper", "default", "timm", "module"])
def test_models_and_galleries_of_images(name):
    if name == "timm":
        need_backbone()
    module = own_module() if name == "module" else None
    model = ReIDModel.load(HERE / f"{name}.safetensors", module, device="cpu")
    pixels, expected = EXPECTED["pixels"], EXPECTED[f"{name}.distances"]
    assert_close(model.distances(pixels[:2], pixels[2:]), expected, rtol=1e-2, atol=0)
    if name != "default":
        found = Gallery.load(HERE / f"{name}.gallery", model).search(pixels[0])
        assert [m.path for m in found] == [f"/photos/{i}.png" for i in expected[0].argsort()]


def test_state_dicts_alone_and_inside_a_checkpoint():
    x, alone = EXPECTED["sketch.features"], MCEKISS()
    alone.load_state_dict(torch.load(HERE / "state_dict.pt", weights_only=True))
    assert_same_distances(alone(x), EXPECTED["checkpoint.fitted"])
    checkpoint = nn.ModuleDict({"fitted": MCEKISS(), "fresh": MCEKISS(80, rank=4)})
    held_by_an_optimiser = list(checkpoint["fresh"].parameters())
    checkpoint.load_state_dict(torch.load(HERE / "checkpoint.pt", weights_only=True))
    for name, metric in checkpoint.items():
        assert_same_distances(metric(x), EXPECTED[f"checkpoint.{name}"])
    MCELoss(checkpoint["fresh"])(x, torch.arange(12) // 2).backward()
    assert all(parameter.grad.any() for parameter in held_by_an_optimiser)


def test_the_threshold_is_looser_only_across_cameras():
    model = ReIDModel.load(HERE / "paper.safetensors", device="cpu")
    fields = vars(model.metric.calibration) | {"cross_camera": None}
    looser = {kind: [x + 1 for x in table] for kind, table in fields["tables"].items()}
    model.metric.calibration = Thresholds(**fields | {"cross_camera": fields | {"tables": looser}})
    found = {
        cross: Gallery(model, cross_camera=cross).add(EXPECTED["pixels"]).judge().value
        for cross in (None, True, False)
    }
    assert found[None] == found[False] == pytest.approx(found[True] - 1)


def test_a_feature_file():
    data = load_data(HERE / "features.npz")
    assert torch.equal(data.features, EXPECTED["features"])
    assert data.counts()["identities"] == 6 and data.parts[0].blocks == ((0, 2),)


@pytest.mark.parametrize("name", [*DESCRIPTORS, BACKBONE])
def test_descriptors_keep_their_values(name):
    descriptor = need_backbone() if name == BACKBONE else make_descriptor(name)
    found = descriptor(EXPECTED["descriptors.pixels"])[:, ::STRIDE]
    expected = EXPECTED[f"descriptors.{name}"]
    # Another processor may round a pixel or two into the next bin.
    assert (found - expected).norm() < 2e-3 * expected.norm()
