"""Sharing work between the processes of a `torch.distributed` job. Nothing here runs unasked."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

#: How long the other processes wait while the first one fits.
PATIENCE = timedelta(hours=6)

_host_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@contextmanager
def process_group(backend: str) -> Iterator[None]:
    """Join the job that the environment describes, and leave it with no thread still running."""
    # Imported later, as by torch's compiler, this module would capture the job's group in defaults.
    # The group's threads would then outlive it, and one that wakes during exit aborts the process.
    import torch.distributed.nn  # noqa: F401

    dist.init_process_group(backend, timeout=PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _host_group() -> Any:
    """A group for CPU tensors and long waits, whatever backend and timeout the job has."""
    job = id(dist.group.WORLD)
    if job not in _host_groups:
        _host_groups[job] = dist.new_group(backend="gloo", timeout=PATIENCE)
    return _host_groups[job]


def place(distributed: bool = True) -> tuple[int, int]:
    """This process's rank and the number of processes; (0, 1) outside a job or if not asked."""
    if distributed and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def own_share(rows: int, distributed: bool) -> slice:
    """The consecutive rows that this process works on."""
    rank, world = place(distributed)
    return slice(rows * rank // world, rows * (rank + 1) // world)


def gather_objects[T](value: T, distributed: bool = True) -> list[T]:
    """Every process's value, in rank order."""
    values: list[Any] = [value] * place(distributed)[1]
    if len(values) > 1:
        dist.all_gather_object(values, value, _host_group())
    return values


def add_up(values: Tensor, distributed: bool = True) -> Tensor:
    """Replace a contiguous tensor by its sum over the processes."""
    if place(distributed)[1] > 1:
        on_host = values.cpu()
        dist.all_reduce(on_host, group=_host_group())
        values.copy_(on_host)
    return values


def assemble(pieces: Iterable[tuple[Tensor, Tensor]], blank: Tensor, distributed: bool) -> Tensor:
    """Fill a matrix of zeros with every process's pieces: their row numbers, and their rows."""
    with fail_together(distributed):
        for places, rows in pieces:
            blank[places] = rows.detach().to(blank)
    return add_up(blank, distributed)


@contextmanager
def fail_together(distributed: bool = True) -> Iterator[None]:
    """Raise every process's bad input on all of them, so that none is left waiting."""
    own = None
    try:
        yield
    except (ValueError, OSError) as error:
        if place(distributed)[1] == 1:
            raise
        own = error
    errors = enumerate(gather_objects(own, distributed))
    if causes := [f"on rank {rank}: {error}" for rank, error in errors if error is not None]:
        raise ValueError("; ".join(causes)) from own


def gather_rows(rows: Tensor, distributed: bool = True) -> Tensor:
    """Every process's rows, in rank order; their numbers may differ.

    Gradients reach this process's own rows only, multiplied by the number of processes. When every
    process takes the same loss of the result, DDP's average is then that loss's gradient.
    """
    rank, world = place(distributed)
    if world == 1:
        return rows
    count = torch.tensor([len(rows)], device=rows.device)
    received = [torch.empty_like(count) for _ in range(world)]
    dist.all_gather(received, count)
    counts = torch.cat(received).tolist()
    padded = rows.new_zeros((max(counts), *rows.shape[1:]))
    padded[: len(rows)] = rows.detach()
    shares = [torch.empty_like(padded) for _ in range(world)]
    dist.all_gather(shares, padded)
    shares = [share[:n] for share, n in zip(shares, counts, strict=True)]
    if rows.requires_grad:
        shares[rank] = shares[rank] + world * (rows - rows.detach())
    return torch.cat(shares)


def on_first[T](work: Callable[[], T], distributed: bool = True) -> T:
    """Do the work on rank 0 and give its result, or its error, to every process."""
    rank, world = place(distributed)
    if world == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0, group=_host_group())
    if outcome[1] is not None:
        raise outcome[1]
    result: T = outcome[0]
    return result
