"""Networks on animals, and the fit beside fine-tuning. See docs/results.md."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import mcekiss_torch as mk
from examples import finetune

from . import catalogue, losses
from .accuracy import DINO
from .harness import duration, print_header, print_row

COW_SPLITS, TRIPLET_MARGIN = 3, 0.3


def scores(data, x, query, gallery, metric):
    views = data.cameras if data.groups is None else data.groups
    labels = data.ids[query], data.ids[gallery], views[query], views[gallery]
    found = mk.evaluate_features(x[query], x[gallery], *labels, metric=metric)
    return np.array([100 * found.cmc[0], 100 * found.mean_ap])


def cows(options):
    """Half of the cows train. Each frame of the others searches their frames of other days."""
    data = catalogue.cows(options.data)
    descriptor = mk.make_descriptor(f"default,{DINO}")
    x = mk.extract(data.paths, descriptor)
    print_header(f"{len(data):,} frames", "rank-1", "mAP")
    for method in ("cosine", "mce"):
        found = []
        for split in mk.make_splits(data, COW_SPLITS):
            train, test = split.train, np.setdiff1d(np.arange(len(data)), split.train)
            metric = mk.MCEKISS(parts=descriptor.parts, method=method)
            metric.fit(x[train], data.ids[train], groups=data.groups[train])
            found.append(scores(data, x, test, test, metric.freeze()))
        print_row(method, *(f"{value:.1f}" for value in np.mean(found, 0)))


def fine_tuning(options):
    """Both see the same people at the same size. The times run from files to a trained model."""
    data, device = mk.load_data(options.data), torch.device("cpu")
    (split,) = mk.make_splits(data)
    train = split.train[np.isin(data.ids[split.train].astype(int), np.loadtxt(options.people))]
    test = np.r_[split.query, split.gallery]
    print_header("ResNet-18", "rank-1", "mAP", "training")

    def report(name, features, metric, seconds):
        x = features.new_zeros((len(data), features.shape[1]))
        x[test] = features
        found = scores(data, x, split.query, split.gallery, metric)
        print_row(name, *(f"{value:.1f}" for value in found), duration(seconds))

    start = time.perf_counter()
    descriptor = mk.make_descriptor(f"timm:{losses.BACKBONE}", finetune.SIZE)
    x = mk.extract(data.paths[train], descriptor)
    metric = mk.MCEKISS(parts=descriptor.parts).fit(x, data.ids[train], data.cameras[train])
    seconds = time.perf_counter() - start
    report(
        "frozen, with the fit", mk.extract(data.paths[test], descriptor), metric.freeze(), seconds
    )

    torch.manual_seed(0)
    start, triplet = time.perf_counter(), losses.LOSSES["batch-hard triplet"][2](TRIPLET_MARGIN)
    pixels, criterion = finetune.images(data, train), finetune.with_classification(triplet)
    network = losses.train_backbone(
        pixels, data.ids[train], criterion, options.steps, device, options.bf16
    )
    seconds = time.perf_counter() - start
    x = F.normalize(losses.embed(network, finetune.images(data, test), device, options.bf16))
    report(f"fine-tuned for {options.steps} steps", x, None, seconds)


def main():
    runs = {"cows": cows, "fine-tuning": fine_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("data", help="the Cattle-ID set's datasets_v2, or Market-1501's folder")
    parser.add_argument("--people", type=Path, help="fine-tuning: a file of training ids")
    parser.add_argument("--steps", type=int, default=600, help="of fine-tuning")
    parser.add_argument("--bf16", action="store_true", help="fine-tune under autocast")
    options = parser.parse_args()
    runs[options.run](options)


if __name__ == "__main__":
    main()
