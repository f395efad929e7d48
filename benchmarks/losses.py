"""MCELoss beside pytorch-metric-learning's losses, on Market-1501 with a ResNet-18.

`head` trains two layers on its frozen features, `alone` trains all of it, and `classified` adds
cross-entropy. Each loss gets three settings, chosen on held-out training people, and then trains on
all the training people. The best two are repeated with a second seed.
"""

import argparse
import itertools
import json
from functools import cached_property
from pathlib import Path

import numpy as np
import timm
import torch
from pytorch_metric_learning import losses, miners
from torch import nn

import mcekiss_torch as mk
from examples import finetune

from .harness import print_header, print_row

BACKBONE, HELD_OUT_PEOPLE, HEAD_WIDTH = "resnet18.a1_in1k", 200, 512
#: The steps of a run in the search, and of one on all the training people.
#: A much shorter search would favour soft settings, which start fast and end lower.
STEPS = {"head": (1200, 1200), "alone": (400, 1000), "classified": (400, 1000)}


def mined(loss, miner):
    return lambda x, ids: loss(x, ids, miner(x, ids))


#: Each loss's option, its three values with the default first, and what makes the loss.
LOSSES = {
    "MCELoss": ("xi", (5, 3, 7), lambda xi: mk.MCELoss(xi=xi)),
    "batch-hard triplet": (
        "margin",
        (0.05, 0.3, 1.0),
        lambda margin: mined(losses.TripletMarginLoss(margin), miners.BatchHardMiner()),
    ),
    "SupCon": ("temperature", (0.1, 0.05, 0.2), losses.SupConLoss),
    "multi-similarity": (
        "beta",
        (50, 20, 8),
        lambda beta: mined(losses.MultiSimilarityLoss(beta=beta), miners.MultiSimilarityMiner()),
    ),
    "Circle": ("gamma", (80, 32, 12), lambda gamma: losses.CircleLoss(gamma=gamma)),
}


class Market:
    def __init__(self, folder, device, bf16):
        self.data, self.device, self.bf16 = mk.load_data(folder), torch.device(device), bf16
        (self.split,) = mk.make_splits(self.data)
        train, ids = self.split.train, self.data.ids[self.split.train]
        people = np.random.default_rng(1).permutation(np.unique(ids))
        held = np.isin(ids, people[:HELD_OUT_PEOPLE])
        #: Training, query and gallery rows.
        self.stages = {
            "search": (train[~held], train[held], train[held]),
            "test": (train, self.split.query, self.split.gallery),
        }

    @cached_property
    def pixels(self):
        return finetune.images(self.data, np.arange(len(self.data)))

    @cached_property
    def frozen(self):
        """The leading principal components of the network's stripes and output."""
        descriptor, train = mk.make_descriptor(f"timm:{BACKBONE}", finetune.SIZE), self.split.train
        x = mk.extract(self.pixels, descriptor, self.device)
        x -= x[train].mean(0)
        x = x @ torch.linalg.eigh(x[train].T @ x[train]).eigenvectors[:, -HEAD_WIDTH:]
        return (x / x[train].std()).to(self.device)

    def mean_ap(self, part, loss, stage, seed=0):
        (train, query, gallery), steps = self.stages[stage], STEPS[part][stage == "test"]
        tested, ids, cameras = np.union1d(query, gallery), self.data.ids, self.data.cameras
        torch.manual_seed(seed)
        if part == "head":
            head = train_head(self.frozen[train], ids[train], loss, steps, seed)
            x = head(self.frozen[tested])
        else:
            criterion = alone(loss) if part == "alone" else finetune.with_classification(loss)
            network = train_backbone(
                self.pixels[train], ids[train], criterion, steps, self.device, self.bf16, seed
            )
            x = embed(network, self.pixels[tested], self.device, self.bf16)
        x = nn.functional.normalize(x)
        sides = (x[np.searchsorted(tested, rows)] for rows in (query, gallery))
        labels = ids[query], ids[gallery], cameras[query], cameras[gallery]
        return 100 * mk.evaluate_features(*sides, *labels).mean_ap


def alone(loss):
    return lambda embeddings, scores, labels: loss(embeddings.float(), labels)


def train_backbone(pixels, ids, criterion, steps, device, bf16, seed=0):
    backbone = timm.create_model(BACKBONE, True, num_classes=0)
    network = finetune.Embedder(backbone, len(set(ids))).to(device)
    finetune.fine_tune(network, criterion, pixels, ids, steps, device, bf16, seed)
    return network.eval()


@torch.no_grad()
def embed(network, pixels, device, bf16):
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        batches = [network(finetune.PREPARE(x.to(device)))[0] for x in pixels.split(64)]
    return torch.cat(batches).float()


def train_head(x, ids, loss, steps, seed):
    layers = nn.Linear(HEAD_WIDTH, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 256)
    head = nn.Sequential(*layers).to(x.device)
    optimizer = torch.optim.Adam(head.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    labels = torch.tensor(ids.astype(int), device=x.device)
    epochs = itertools.repeat(mk.IdentitySampler(ids, 32, 4, seed=seed))
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        optimizer.zero_grad()
        loss(head(x[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return head.eval().requires_grad_(False)


def compare(market, part, names, log):
    def mean_ap(name, value, stage, seed=0):
        run = [part, name, value, stage, seed]
        for line in log.read_text().splitlines() if log and log.exists() else ():
            if json.loads(line)[:-1] == run:
                return json.loads(line)[-1]
        found = market.mean_ap(part, LOSSES[name][2](value), stage, seed)
        if log:
            with log.open("a") as file:
                print(json.dumps([*run, found]), file=file)
        return found

    chosen = {n: max(LOSSES[n][1], key=lambda v, n=n: mean_ap(n, v, "search")) for n in names}
    scores = {name: [mean_ap(name, value, "test")] for name, value in chosen.items()}
    for name in sorted(scores, key=scores.get)[-2:]:
        scores[name].append(mean_ap(name, chosen[name], "test", seed=1))
    print_header(part, "chosen", "mAP by cosine, per seed")
    for name, found in scores.items():
        print_row(name, f"{LOSSES[name][0]} {chosen[name]}", ", ".join(f"{x:.1f}" for x in found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="Market-1501's folder")
    parser.add_argument("--parts", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--log", type=Path, help="keeps each run's score, to resume from")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true", help="train the backbone under autocast")
    options = parser.parse_args()
    market = Market(options.market, options.device, options.bf16)
    for part in options.parts:
        compare(market, part, options.losses, options.log)


if __name__ == "__main__":
    main()
