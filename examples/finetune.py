"""Fine-tune a timm backbone with MCELoss, and rank by plain cosine.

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

import mcekiss_torch as mk

SIZE = (128, 64)


def prepare(pixels, device):
    return (pixels.to(device) / 255 - 0.45).div(0.225).contiguous(memory_format=torch.channels_last)


def augment(images):
    """Mirror half of the images, and shift each by up to eight pixels."""
    images = torch.where(torch.rand(len(images), 1, 1, 1).to(images) < 0.5, images.flip(3), images)
    padded, shifts = F.pad(images, (8, 8, 8, 8)), torch.randint(17, (len(images), 2)).tolist()
    crops = [
        x[:, i : i + SIZE[0], j : j + SIZE[1]] for x, (i, j) in zip(padded, shifts, strict=True)
    ]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


def fine_tune(network, loss, pixels, ids, steps, device, bf16=False):
    """Each process gets its own identities from the sampler."""
    labels = torch.from_numpy(np.unique(ids, return_inverse=True)[1])
    sampler = mk.IdentitySampler(ids, identities=16, images=4)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    network.train()
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(sampler)), steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            value = loss(network(augment(prepare(pixels[batch], device))), labels[batch].to(device))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def embed(network, pixels, device, bf16=False):
    network.eval()
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        batches = [network(prepare(batch, device)) for batch in pixels.split(128)]
    return F.normalize(torch.cat(batches).float())


def images(data, rows):
    return mk.load_images(data.paths[rows] if data.pixels is None else data.pixels[rows], SIZE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--bf16", action="store_true", help="use autocast")
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    options = parser.parse_args()

    rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
    data = mk.load_data(options.data) if options.data else mk.demo_data(64, 4)
    (split,) = mk.make_splits(data)
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    backbone = timm.create_model(options.backbone, not options.from_scratch, num_classes=0)
    network = backbone.to(device, memory_format=torch.channels_last)
    if "LOCAL_RANK" in os.environ:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        network = torch.nn.parallel.DistributedDataParallel(backbone)

    # Under torchrun the loss is over every process's batch; alone, the option changes nothing.
    # Softness gets a network going that cannot yet tell anybody apart.
    loss = mk.MCELoss(softness=0.1, xi=5, distributed=True)
    fine_tune(
        network,
        loss,
        images(data, split.train),
        data.ids[split.train],
        options.steps,
        device,
        options.bf16,
    )

    if not dist.is_initialized() or dist.get_rank() == 0:
        sides = (split.query, split.gallery)
        query, gallery = (
            embed(backbone, images(data, rows), device, options.bf16) for rows in sides
        )
        ids, cameras, _ = zip(*map(data.labels, sides), strict=True)
        print(data.summary(), mk.evaluate_features(query, gallery, *ids, *cameras), sep="\n")
    if dist.is_initialized():
        del network
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
