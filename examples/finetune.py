"""Fine-tune a timm backbone with MCELoss and a classification loss, then fit the metric on it.

    python examples/finetune.py --data PATH
    torchrun --nproc-per-node 2 examples/finetune.py --data PATH

Without --data it runs on synthetic people, whose scores say nothing about real images.
"""

import argparse
import itertools
import os

import numpy as np
import timm
import torch
import torch.distributed as dist
import torch.distributed.nn  # If an optimiser imported it later, the job's threads would never end.
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

import mcekiss_torch as mk

SIZE, MEAN, STD = (128, 64), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LEARNING_RATE, WARM_UP, LABEL_SMOOTHING = 2e-3, 0.1, 0.1
PREPARE = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
AUGMENT = v2.Compose(
    [v2.RandomHorizontalFlip(), v2.RandomCrop(SIZE, padding=5), PREPARE, v2.RandomErasing()]
)


class Embedder(nn.Module):
    """A backbone and a batch-norm neck. It returns embeddings, and a score for each identity."""

    def __init__(self, backbone, identities):
        super().__init__()
        self.backbone, self.neck = backbone, nn.BatchNorm1d(backbone.num_features)
        self.classifier = nn.Linear(backbone.num_features, identities, bias=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        embeddings = self.neck(self.backbone(images.contiguous(memory_format=torch.channels_last)))
        return embeddings, self.classifier(embeddings)


def with_classification(loss):
    def criterion(embeddings, scores, labels):
        guessed = F.cross_entropy(scores.float(), labels, label_smoothing=LABEL_SMOOTHING)
        return guessed + loss(embeddings.float(), labels)

    return criterion


def fine_tune(network, criterion, pixels, ids, steps, device, bf16=False, seed=0):
    """Under torchrun, each process gets its own identities from the sampler."""
    labels = torch.from_numpy(np.unique(ids, return_inverse=True)[1])
    sampler = mk.IdentitySampler(ids, identities=16, images=4, seed=seed)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, steps, pct_start=WARM_UP, cycle_momentum=False
    )
    network.train()
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(sampler)), steps):
        images = torch.stack([AUGMENT(image) for image in pixels[batch]]).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            outputs = network(images)
        optimizer.zero_grad()
        criterion(*outputs, labels[batch].to(device)).backward()
        optimizer.step()
        schedule.step()


def images(data, rows):
    return mk.load_images(data.paths[rows] if data.pixels is None else data.pixels[rows], SIZE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--bf16", action="store_true", help="use autocast")
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    options = parser.parse_args()

    rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    data = mk.load_data(options.data) if options.data else mk.demo_data(64, 2)
    (split,) = mk.make_splits(data)
    pixels, ids = images(data, split.train), data.ids[split.train]
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    backbone = timm.create_model(options.backbone, not options.from_scratch, num_classes=0)
    network = trained = Embedder(backbone, len(set(ids))).to(device)
    if "LOCAL_RANK" in os.environ:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        trained = nn.parallel.DistributedDataParallel(network)

    # Under torchrun the loss is over every process's batch; alone, the option changes nothing.
    loss = mk.MCELoss(distributed=True)
    fine_tune(trained, with_classification(loss), pixels, ids, options.steps, device, options.bf16)
    first = not dist.is_initialized() or dist.get_rank() == 0
    if dist.is_initialized():
        del trained
        dist.destroy_process_group()

    if first:
        print(data.summary(), f"The last batch: {loss.stats}", sep="\n")
        features = mk.Network(network, size=SIZE, mean=MEAN, std=STD)
        print(mk.compare(data, "cosine,mce", features=features, device=device))


if __name__ == "__main__":
    main()
