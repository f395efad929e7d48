"""How the files in this folder were made, from generated data. They are never made again.

It runs only against release 0.1.0, with that checkout first on `PYTHONPATH`.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import mcekiss_torch as mk

HERE = Path(__file__).parent
SMALL = (32, 32)
DESCRIPTORS = ["paper", "lomo", "gog", "gog-fast", "default", "lomo-sym", "paper-sym-whole"]
BACKBONE = "timm:resnet18.a1_in1k"
#: Every so many columns of a descriptor are recorded.
STRIDE = 37


def own_module():
    """A user's network, with weights from a formula."""
    module = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d((4, 1)))
    for weights in module.parameters():
        weights.data = (torch.arange(weights.numel()) * 7 % 11 - 4).view_as(weights) / 16
    return module


def rows(identities, images, width, noise):
    generator = torch.Generator().manual_seed(width)
    ids = torch.arange(identities).repeat_interleave(images)
    x = torch.randn(identities, width, generator=generator)[ids]
    return x + noise * torch.randn(x.shape, generator=generator), ids


def feature_models(expected):
    narrow, wide = rows(40, 4, 12, torch.linspace(0.3, 3, 12)), rows(12, 2, 80, 1.5)
    noise = torch.ones(1800, 12)
    noise[:, :6] = 3 * (torch.arange(1800) % 11 == 0)[:, None]
    cases = {
        f"{method}-{form}": (narrow, {"method": method, "form": form})
        for method in ("euclidean", "kiss", "smoothed", "mce-paper", "mce", "xqda")
        for form in ("indefinite", "psd", "cosine")
    }
    cases["mce-paper-indefinite"][1]["rank"] = 5
    cases |= {
        "sketch": (wide, {"parts": [(0, 80), (10, 50)]}),
        "rest": (wide, {"parts": [(0, 80)], "pca": 6}),
        "cosine-win": (rows(40, 4, 32, 0.3), {}),
        "scaled": ((narrow[0] * 1e6, narrow[1]), {}),
        "double": ((narrow[0].double(), narrow[1]), {}),
        "eigenvector-steps": (rows(300, 6, 12, noise), {"parts": [(0, 12)], "steps": 100}),
    }
    for name, ((x, ids), options) in cases.items():
        data = mk.ReIDData(ids, features=x, parts=options.pop("parts", None))
        model = mk.ReIDModel.fit(data, device="cpu", **options)
        model.save(HERE / f"{name}.safetensors")
        probe = x[:12] + x.flip(0)[:12] / 2
        expected[f"{name}.features"], expected[f"{name}.distances"] = probe, model.metric(probe)
        report, (reduction, *_) = model.metric.report, model.metric.reductions
        assert report.cosine_won or name != "cosine-win"
        assert reduction.leak is not None or name != "sketch"
        assert report.eigenvector_steps or name != "eigenvector-steps"
        if name in ("sketch", "mce-indefinite", "mce-paper-indefinite", "cosine-win", "xqda-psd"):
            gallery = mk.Gallery(model).add_features(probe[4:], list("aabbccdd"))
            gallery.save(HERE / f"{name}.gallery")
            expected[f"{name}.threshold"] = torch.tensor(gallery.threshold().value)

    fitted = mk.MCEKISS().fit(*wide)
    checkpoint = nn.ModuleDict({"fitted": fitted, "fresh": mk.MCEKISS(80, rank=4)})
    torch.save(checkpoint.state_dict(), HERE / "checkpoint.pt")
    torch.save(fitted.state_dict(), HERE / "state_dict.pt")
    for name, metric in checkpoint.items():
        expected[f"checkpoint.{name}"] = metric(expected["sketch.features"])


def image_models(expected):
    data, pixels = mk.demo_data(12, 2), mk.load_images(mk.demo_data(3, 2, seed=1).pixels, SMALL)
    expected["pixels"] = pixels
    cases = {
        "paper": ("paper", {"pca": 2}),
        "default": ("default", {"method": "euclidean"}),
        "timm": (BACKBONE, {"method": "kiss", "pca": 3}),
        "module": (own_module(), {}),
    }
    for name, (features, options) in cases.items():
        model = mk.ReIDModel.fit(data, features, size=SMALL, device="cpu", **options)
        model.save(HERE / f"{name}.safetensors")
        expected[f"{name}.distances"] = model.distances(pixels[:2], pixels[2:])
        if name != "default":
            gallery = mk.Gallery(model).add(pixels[2:], list("aabb"))
            gallery.paths = [f"/photos/{i}.png" for i in range(4)]
            gallery.save(HERE / f"{name}.gallery")

    expected["descriptors.pixels"] = pixels = mk.demo_data(1, 2, seed=2).pixels
    for name in [*DESCRIPTORS, BACKBONE]:
        expected[f"descriptors.{name}"] = mk.make_descriptor(name)(pixels)[:, ::STRIDE]


if __name__ == "__main__":
    assert mk.__version__ == "0.1.0"
    expected = {}
    feature_models(expected)
    image_models(expected)
    x, ids = rows(6, 2, 4, 1.0)
    data = mk.ReIDData(ids, cameras=np.arange(12) % 2, features=x)
    mk.data.write_npz(HERE / "features.npz", data, x, [mk.Part("left", ((0, 2),))])
    expected["features"] = x
    arrays = {name: values.detach().numpy() for name, values in expected.items()}
    np.savez_compressed(HERE / "expected.npz", **arrays)
