"""This library's side of each benchmark. Each function prepares, and returns the work."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import mcekiss_torch as mk

from . import inputs


def evaluate(size, device):
    query, gallery, labels = inputs.sides(size)
    distances = torch.from_numpy(inputs.squared_distances(query, gallery)).to(device)

    def work():
        scores = mk.evaluate(distances, *labels)
        return np.array([scores.cmc[0], scores.cmc[9], scores.mean_ap, scores.mean_inp])

    return work


def evaluate_features(size, reranked, device):
    *features, labels = inputs.sides(size)
    q, g = (torch.from_numpy(x).to(device) for x in features)
    return lambda: mk.evaluate_features(q, g, *labels, rerank=reranked).mean_ap


def rerank(size, device):
    q, g = (torch.from_numpy(x).to(device) for x in inputs.sides(size)[:2])
    return lambda: mk.rerank(q, g)[:50].clone()


def describe(name, count, device):
    images, descriptor = mk.demo_data(count, 1).pixels.to(device), mk.make_descriptor(name)
    return lambda: descriptor(images)[:2].clone()


def _jpegs(count):
    folder = tempfile.TemporaryDirectory()
    paths = [Path(folder.name, f"{i}.jpg") for i in range(min(count, 256))]
    for path, pixels in zip(paths, mk.demo_data(len(paths), 1).pixels, strict=True):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((64, 128)).save(path)
    return folder, [paths[i % len(paths)] for i in range(count)]


def extract_files(name, count, device):
    (folder, paths), descriptor = _jpegs(count), mk.make_descriptor(name)
    return lambda _=folder: len(mk.extract(paths, descriptor, device))


def search_photo(command, device):
    """One photo against 256 enrolled, with the default model: in Python or as a whole command."""
    folder, paths = _jpegs(256)
    model = mk.ReIDModel.fit(mk.demo_data(316), device=device)
    gallery, files = mk.Gallery(model).add(paths), [Path(folder.name, name) for name in "mg"]
    if not command:
        return lambda _=folder: gallery.search(paths[0])[0].index
    model.save(files[0])
    gallery.save(files[1])
    work = run(
        ["search", "--model", files[0], "--gallery", files[1], paths[0], "--device", device], device
    )
    return lambda _=folder: work()


def run(arguments, device):
    command = [sys.executable, "-m", "mcekiss_torch", *arguments]
    return lambda: subprocess.run(command, check=True, capture_output=True).returncode


def fit(method, rows, device):
    features, ids, _ = inputs.clustered(rows, identities=rows // 17)
    x = torch.from_numpy(features).to(device)
    return lambda: mk.MCEKISS(method=method, pca=512, parts=[(0, 512)]).fit(x, ids) and None


def viper_at_100_dimensions():
    """The paper's descriptor after PCA on a random half: training rows, ids, and a scorer."""
    data = mk.load_data(inputs.VIPER)
    (split,), x = mk.make_splits(data), mk.extract(data.paths, mk.make_descriptor("paper"), "cpu")
    x -= x[split.train].mean(0)
    x = (x @ torch.linalg.svd(x[split.train], full_matrices=False).Vh[:100].T).numpy()

    def rank1(distance):
        distances = distance(x[split.query], x[split.gallery])
        return mk.evaluate(distances, data.ids[split.query], data.ids[split.gallery]).cmc[0]

    return x[split.train], data.ids[split.train].astype(int), rank1


def learner(device):
    x, ids, rank1 = viper_at_100_dimensions()
    return lambda: rank1(mk.MCEKISS().to(device).fit(x, ids))


def enrolled(size, batch, device):
    """A gallery of generated features, 128 wide, and some queries."""
    x, ids, _ = inputs.clustered(size + batch, 128)
    model = mk.ReIDModel.fit(
        mk.ReIDData(ids[:9000], features=torch.from_numpy(x[:9000])),
        method="kiss",
        pca=128,
        form="psd",
        device=device,
    )
    return mk.Gallery(model).add_features(x[batch:]), torch.tensor(x[:batch], device=device)


def search(size, batch, device):
    gallery, queries = enrolled(size, batch, device)
    return lambda: gallery.search_features(queries)[1]


def loss_step(loss, shape, device):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    ids = torch.arange(shape[0], device=device) // 4
    return lambda: torch.autograd.grad(loss(x, ids), x) and None


def loss(shape, device):
    return loss_step(mk.MCELoss(), shape, device)
