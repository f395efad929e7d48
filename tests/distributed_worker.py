"""Run by test_distributed.py under torchrun: two processes, each checked against one alone."""

import copy

import pytest
import torch
import torch.distributed as dist
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, IdentitySampler, MCELoss, evaluate_features
from mcekiss_torch.core.processes import gather_objects
from mcekiss_torch.integrations import pml
from tests.conftest import people


def check_loss(rank, loss, alone, labels, cut):
    """Five and three rows by default. The network and any metric must stay equal on both ranks."""
    x, labels = people(2, dtype=torch.float64)[0], torch.tensor(labels)
    own = slice(cut) if rank == 0 else slice(cut, None)
    torch.manual_seed(0)
    reference = nn.Linear(16, 16).double()
    network = DistributedDataParallel(copy.deepcopy(reference))
    ours, theirs = (
        [*network.parameters(), *loss.parameters()],
        [*reference.parameters(), *alone.parameters()],
    )
    optimizer = torch.optim.SGD(ours + theirs, 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        value, expected = loss(network(x[own]), labels[own]), alone(reference(x), labels)
        (value + expected).backward()
        assert expected > 0
        assert_close([p.grad for p in ours], [p.grad for p in theirs])
        optimizer.step()
    assert_close(*gather_objects([p.detach() for p in ours]), rtol=0, atol=0)
    return value, expected


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    spanning, lonely = [0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 1, 1, 2, 3, 4, 5]
    for labels, cut in ((spanning, 5), (lonely, 5), (spanning, 8)):
        assert_close(*check_loss(rank, MCELoss(distributed=True), MCELoss(), labels, cut))
        joint = MCELoss(MCEKISS(16).double(), distributed=True)
        assert_close(*check_loss(rank, joint, MCELoss(MCEKISS(16).double()), labels, cut))
    check_loss(rank, DistributedLossWrapper(pml.MCELoss()), MCELoss(), spanning, 4)

    x, ids, cameras = people()
    alone = MCEKISS().fit(x, ids, cameras)
    for cut in (101, 160):
        own = slice(cut) if rank == 0 else slice(cut, None)
        shared = MCEKISS().fit(x[own], ids[own], cameras[own], distributed=True)
        assert torch.equal(shared(x), alone(x))
    with pytest.raises(ValueError, match="NaN"):
        MCEKISS().fit(x / rank, ids, distributed=True)
    with pytest.raises(ValueError, match="labels on rank 1"):
        MCEKISS().fit(x, ids[rank:], distributed=True)
    if rank == 0:
        assert MCELoss(MCEKISS().fit(x, ids))(x, ids) > 0

    for block_rows in (7, None):
        arguments = x[::2], x[1::2], ids[::2], ids[1::2]
        options = {"metric": alone, "rerank": True, "block_rows": block_rows}
        shared = evaluate_features(*arguments, **options, distributed=True)
        assert shared.summary() == evaluate_features(*arguments, **options).summary()

    first, second = gather_objects(list(IdentitySampler(ids, 4, 2)))
    assert len(first) == len(second) == 10
    assert not any(
        set(ids[a].tolist()) & set(ids[b].tolist()) for a, b in zip(first, second, strict=True)
    )
    dist.destroy_process_group()
    print("rank checked")


if __name__ == "__main__":
    main()
