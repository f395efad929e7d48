"""The loss and the metric on Market-1501, with a ResNet-18's features.

`frozen` fits the metric on frozen stripe features, then trains the same head with each loss. Each
loss gets three settings, chosen on held-out training people. `finetune` trains the whole backbone.
"""

import argparse
import itertools
import statistics

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses, miners
from torch import nn

import mcekiss_torch as mk
from examples import finetune
from mcekiss_torch.descriptors.version1 import TimmDescriptor

from .harness import print_header, print_row

BACKBONE, HEAD_STEPS, SEEDS = "resnet18.a1_in1k", 1200, (0, 1, 2)


def mined(loss, miner):
    return lambda x, ids: loss(x, ids, miner(x, ids))


LOSSES = {
    "MCELoss": ("xi", (2, 1, 4), lambda xi: mk.MCELoss(xi=xi)),
    "soft MCELoss": ("softness", (0.1, 0.03, 0.01), lambda s: mk.MCELoss(softness=s, xi=5)),
    "batch-hard triplet": (
        "margin",
        (1.0, 0.3, 0.1),
        lambda m: mined(losses.TripletMarginLoss(m), miners.BatchHardMiner()),
    ),
    "multi-similarity": (
        "beta",
        (20, 50, 100),
        lambda b: mined(losses.MultiSimilarityLoss(beta=b), miners.MultiSimilarityMiner()),
    ),
}


def train_head(x, ids, loss, seed):
    torch.manual_seed(seed)
    head = nn.Sequential(
        nn.Linear(x.shape[1], 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 256)
    ).to(x.device)
    optimizer = torch.optim.Adam(head.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, HEAD_STEPS)
    labels, sampler = (
        torch.tensor(ids.astype(int), device=x.device),
        mk.IdentitySampler(ids, 32, 4, seed=seed),
    )
    for batch in itertools.islice(
        itertools.chain.from_iterable(itertools.repeat(sampler)), HEAD_STEPS
    ):
        optimizer.zero_grad()
        loss(head(x[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return head.eval().requires_grad_(False)


def mean_ap(data, x, query, gallery, metric=None):
    labels = data.ids[query], data.ids[gallery], data.cameras[query], data.cameras[gallery]
    return 100 * mk.evaluate_features(x[query], x[gallery], *labels, metric=metric).mean_ap


def by_cosine_and_metric(data, split, x):
    metric = mk.MCEKISS().fit(x[split.train], data.ids[split.train], data.cameras[split.train])
    return [mean_ap(data, x, split.query, split.gallery, m) for m in (None, metric)]


def frozen(data, split, options):
    x = data.features
    if x is None:
        x = mk.extract(data.paths, TimmDescriptor(f"timm:{BACKBONE}"), options.device)
    x = x.to(options.device)
    print_header("frozen features", "Euclidean mAP", "MCEKISS().fit mAP")
    print_row(BACKBONE, *(f"{value:.1f}" for value in by_cosine_and_metric(data, split, x)))

    x = x - x[split.train].mean(0)
    x = x @ torch.linalg.eigh(x[split.train].T @ x[split.train]).eigenvectors[:, -512:]
    x /= x[split.train].std()
    people = np.random.default_rng(1).permutation(np.unique(data.ids[split.train]))
    held = np.isin(data.ids[split.train], people[:200])
    tune, check = split.train[~held], split.train[held]
    print_header("head's loss", "chosen", "cosine mAP", "per seed", "then MCEKISS().fit, seed 0")
    for name in options.losses:
        option, values, make = LOSSES[name]

        def embedded(rows, value, seed, make=make):
            return F.normalize(train_head(x[rows], data.ids[rows], make(value), seed)(x))

        best = max(values, key=lambda value: mean_ap(data, embedded(tune, value, 0), check, check))
        runs = [embedded(split.train, best, seed) for seed in SEEDS]
        scores = [mean_ap(data, z, split.query, split.gallery) for z in runs]
        each, fitted = (
            ", ".join(f"{s:.1f}" for s in scores),
            by_cosine_and_metric(data, split, runs[0])[1],
        )
        print_row(name, f"{option} {best}", f"{statistics.mean(scores):.1f}", each, f"{fitted:.1f}")


def fine_tuned(data, split, options):
    device, used = torch.device(options.device), np.flatnonzero(~data.junk)
    pixels = finetune.images(data, np.arange(len(data)))
    print_header("backbone's loss", "cosine mAP", "then MCEKISS().fit")
    for name in options.losses:
        _, values, make = LOSSES[name]
        torch.manual_seed(0)
        network = finetune.timm.create_model(BACKBONE, True, num_classes=0).to(
            device, memory_format=torch.channels_last
        )
        training = pixels[split.train], data.ids[split.train]
        finetune.fine_tune(network, make(values[0]), *training, options.steps, device, bf16=True)
        x = torch.zeros(len(data), network.num_features, device=device)
        x[used] = finetune.embed(network, pixels[used], device, bf16=True)
        print_row(name, *(f"{value:.1f}" for value in by_cosine_and_metric(data, split, x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("frozen", "finetune"))
    parser.add_argument(
        "market", help="Market-1501's folder; for `frozen`, also its extracted .npz"
    )
    parser.add_argument("--steps", type=int, default=250, help="of fine-tuning")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    data = mk.load_data(options.market)
    (frozen if options.part == "frozen" else fine_tuned)(data, mk.make_splits(data)[0], options)


if __name__ == "__main__":
    main()
