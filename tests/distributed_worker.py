"""Run by test_distributed.py under torchrun: two processes, each checked against one alone."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_metric_learning.distributed import DistributedLossWrapper
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, IdentitySampler, MCELoss, evaluate_features
from mcekiss_torch.core.processes import _host_group, gather_objects, process_group
from mcekiss_torch.fitting import recipe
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


def check_fit(rank):
    x, ids, cameras = people(width=40)
    alone = MCEKISS().fit(x, ids, cameras, false_accept_rate=0.1)
    for own in (slice(101) if rank == 0 else slice(101, None), slice(160 * (rank == 0))):
        rows = x[own], ids[own], cameras[own]
        shared = MCEKISS().fit(*rows, false_accept_rate=0.1, distributed=True)
        assert_close(shared(x), alone(x), atol=1e-3, rtol=1e-2)
        assert_close(*gather_objects(shared.state_dict()), rtol=0, atol=0)
    # Every identity has rows on both ranks.
    batches = list(zip(*(t[rank::2].split(16) for t in (x, ids, cameras)), strict=True))
    shared = MCEKISS(method="kiss").fit_batches(batches, distributed=True)
    assert_close(shared(x), MCEKISS(method="kiss").fit(x, ids, cameras)(x), atol=0.1, rtol=1e-2)
    with pytest.raises(ValueError, match="NaN"):
        MCEKISS().fit(x / rank, ids, distributed=True)
    with pytest.raises(ValueError, match="on rank 1: " * (rank == 0) + "expected 160 training ids"):
        MCEKISS().fit(x, ids[rank:], distributed=True)
    if rank == 0:
        assert MCELoss(MCEKISS().fit(x, ids))(x, ids) > 0


def check_traffic(rank):
    """Far fewer numbers pass between the ranks than their rows hold."""
    x, ids, _ = people(50, 1000, 24)
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "all_gather", side_effect=AssertionError),
        mock.patch.multiple(recipe, SAMPLE_ROWS=500, KEPT_ROWS=500),
    ):
        metric = MCEKISS(steps=0).fit(x[rank::2], ids[rank::2], distributed=True)
    sent = sum(call.args[0].numel() for call in reduce.call_args_list)
    assert metric.report.rows == 50000 and 0 < sent < x.numel() / 10


def main():
    rank = dist.get_rank()
    spanning, lonely = [0, 0, 1, 1, 2, 2, 3, 3], [0, 0, 1, 1, 2, 3, 4, 5]
    for labels, cut in ((spanning, 5), (lonely, 5), (spanning, 8)):
        assert_close(*check_loss(rank, MCELoss(distributed=True), MCELoss(), labels, cut))
        joint = MCELoss(MCEKISS(16).double(), distributed=True)
        assert_close(*check_loss(rank, joint, MCELoss(MCEKISS(16).double()), labels, cut))
    check_loss(rank, DistributedLossWrapper(pml.MCELoss()), MCELoss(), spanning, 4)

    check_fit(rank)
    check_traffic(rank)

    x, ids, cameras = people()
    alone = MCEKISS().fit(x, ids, cameras)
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


if __name__ == "__main__":
    with process_group("gloo"):
        main()
        groups = [weakref.ref(group) for group in (dist.group.WORLD, _host_group())]
        gc.collect()
    # A group that outlives the job keeps threads, and one that wakes during exit aborts Python.
    assert not any(group() for group in groups)
    print("rank checked")
